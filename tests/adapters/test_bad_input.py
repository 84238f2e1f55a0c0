import functools
import threading
import traceback
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from safevec import SafeSubprocVecEnv, SafeVecError, SafeVectorEnv
from tests.envs import Counter, Fault, Scripted

GOOD = np.zeros(2, np.float32)
NESTED = spaces.Dict({"arm": spaces.Tuple([spaces.Box(0, 9, (2,), np.uint8)])})


@pytest.fixture(scope="module")
def venv():
    with SafeSubprocVecEnv([Scripted] * 2, n_workers=1) as venv:
        yield venv


def step_returning(venv, result):
    venv.reset()
    venv.set_attr("on_step", lambda action: result(), indices=1)
    return venv.step(np.zeros(2, int))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: (np.zeros(3), 0, False, False, {}), r"observation has shape \(3,\), but its space has shape \(2,\)"),
        (lambda: (1.0, 0, True, False, {}), r"observation has shape \(\)"),
        (lambda: (None, 0, False, False, {}), "observation is None"),
        (lambda: (GOOD, None, False, False, {}), "the reward is None"),
        (lambda: (GOOD, "1", False, False, {}), "the reward is '1'"),
        (lambda: (GOOD, np.ones(2), False, False, {}), r"the reward has shape \(2,\)"),
        (lambda: (GOOD, 0, np.zeros(2, bool), False, {}), r"terminated has shape \(2,\)"),
        (lambda: (GOOD, 0, False, False, [1]), "info is of type list"),
        (lambda: (GOOD, 0, False, {}), "step returned 4 values.*split `done`"),
        (lambda: None, "step returned None"),
        (
            lambda: (GOOD, 0, False, False, {"a": {"lock": threading.Lock()}}),
            r"info\['a'\]\['lock'\] cannot be pickled",
        ),
        (lambda: (GOOD, 0, True, False, {"lock": threading.Lock()}), r"info\['lock'\] cannot be pickled"),
    ],
)
def test_a_bad_step_names_the_environment_and_the_cause(venv, result, message):
    with pytest.raises(SafeVecError, match=f"environment 1: {message}"):
        step_returning(venv, result)
    assert not venv.crashes and venv.reset().shape == (2, 2)


def test_harmless_variations_are_accepted_without_a_word(venv):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        observations, rewards, dones, _ = step_returning(venv, lambda: [[[0.1, 2]], np.ones(1, np.float16), 0, 0, None])
    assert observations[1].tolist() == [np.float32(0.1), 2] and (rewards[1], dones[1]) == (1, False)


def test_a_vector_keeps_its_values_however_it_lies_in_memory():
    forms = [lambda: np.float32([2, 0, 1])[::-2], lambda: np.array([1, 2], ">f4"), lambda: np.int32([1, 2])]
    factories = [lambda form=form: Scripted(lambda action: (form(), 0, False, False, {})) for form in forms]
    with SafeSubprocVecEnv(factories) as venv:
        venv.reset()
        assert venv.step([0] * 3)[0].tolist() == [[1, 2]] * 3


def test_a_lossy_cast_warns_once_and_a_nested_mistake_names_its_key():
    factory = functools.partial(Scripted, lambda _: ({"arm": ([0.5, 1],)}, 0, False, False, {}), None, NESTED)
    with SafeSubprocVecEnv([factory] * 2) as venv:
        venv.reset()
        with pytest.warns(UserWarning, match=r"observation\['arm'\]\[0\] holds 0.5.*uint8") as caught:
            venv.step(np.zeros(2, int)), venv.step(np.zeros(2, int))
        assert len(caught) == 1
        for observation, message in [
            ({"leg": 1}, "has the key 'arm'"),
            ({"arm": ()}, "Tuple of 1"),
            ({"arm": [1]}, r"\['arm'\]\[0\] has shape"),
        ]:
            with pytest.raises(ValueError, match=f"environment 1: observation.*{message}"):
                step_returning(venv, lambda observation=observation: (observation, 0, False, False, {}))


@pytest.mark.parametrize(
    ("env_fns", "message"),
    [
        (lambda: [], "env_fns is empty"),
        (lambda: Counter, r"must be a list of factories"),
        (lambda: [Counter, Counter()], "environment 1: got an environment in place of a factory.*lambda"),
        (lambda: ["CartPole-v1"], "got 'CartPole-v1' in place of a factory"),
        (
            lambda: [Counter, functools.partial(Counter, threading.Lock())],
            "environment 1: its factory cannot be pickled.*lambda",
        ),
        (lambda: [lambda env=Scripted(): env] * 2, "the same object"),  # noqa: B008
        (lambda: [lambda: None], "environment 0 returned NoneType.*return env"),
        (lambda: [gymnasium.Env], "environment 0: its observation_space is None"),
        (lambda: [Counter, Scripted], "environment 1 has the observation_space"),
    ],
)
def test_bad_factories(env_fns, message):
    with pytest.raises(SafeVecError, match=message):
        SafeSubprocVecEnv(env_fns(), n_workers=1)


def test_the_old_api_is_named_even_under_wrappers():
    old = functools.partial(Scripted, lambda _: (GOOD, 0, False, {}))
    with SafeVectorEnv([lambda: gymnasium.wrappers.TimeLimit(old(), 9)]) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="environment 0: step returned 4 values"):
            envs.step([0])
    with (
        SafeVectorEnv([lambda: Scripted(reset=lambda: GOOD)]) as envs,
        pytest.raises(ValueError, match=r"\(observation, info\)"),
    ):
        envs.reset()


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (np.zeros(3, int), "got 3 for 2 environments"),
        (0, "a single int"),
        (np.zeros((2, 5)), r"action has shape \(5,\)"),
    ],
)
def test_bad_actions_are_refused_before_any_step(venv, actions, message):
    venv.reset()
    with pytest.raises(SafeVecError, match=message):
        venv.step(actions)
    assert not venv.waiting


def test_values_that_cannot_cross(venv):
    with pytest.raises(TypeError, match="passed to 'lock' cannot be pickled"):
        venv.set_attr("lock", threading.Lock())
    venv.set_attr("make", lambda: threading.Lock())
    with pytest.raises(TypeError, match="environment 0: the value of 'make' cannot be pickled"):
        venv.env_method("make")


def test_calls_out_of_order():
    actions = np.zeros(1, int)
    with SafeSubprocVecEnv([Counter]) as venv:
        with pytest.raises(RuntimeError, match="before the first reset"):
            venv.step(actions)
        venv.reset()
        with pytest.raises(RuntimeError, match="Call step_async"):
            venv.step_wait()
        venv.step_async(actions)
        for call in (lambda: venv.step_async(actions), lambda: venv.get_attr("level")):
            with pytest.raises(RuntimeError, match="Call step_wait"):
                call()
        assert venv.step_wait()[0][0, 2] == 1
    for call in (venv.reset, venv.step_wait, venv.get_images, lambda: venv.step(actions)):
        with pytest.raises(SafeVecError, match="it is closed"):
            call()


def test_an_environments_own_exception_arrives_with_its_type_and_traceback():
    with pytest.raises(KeyError, match="missing"):
        SafeSubprocVecEnv([lambda: Counter(Fault("bug", "build"))] * 2)
    with SafeSubprocVecEnv([lambda: Counter(Fault("bug", "step"))] * 3, n_workers=2) as venv:
        venv.reset()
        pids = venv.pids
        with pytest.raises(KeyError) as caught:
            venv.step(np.zeros(3, int))
        text = "".join(traceback.format_exception(caught.value))
        assert "in environment 1" in text and 'envs.py", line' in text and "in visit" in text
        venv.reset()
        assert venv.step(np.zeros(3, int))[0][:, 2].tolist() == [1, 1, 1] and venv.pids == pids


def test_an_exception_that_pickles_badly_keeps_its_type(venv):
    class Awkward(Exception):
        def __init__(self, code, place):
            super().__init__(f"code {code} at {place}")
            self.code, self.lock = code, threading.Lock()

    def fail():
        raise Awkward(7, "dock")

    with pytest.raises(Awkward, match="code 7 at dock") as caught:
        step_returning(venv, fail)
    assert caught.value.code == 7
