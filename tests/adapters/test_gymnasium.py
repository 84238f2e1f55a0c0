import contextlib
import functools
import multiprocessing

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import error, spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from safevec import SafeVectorEnv
from tests.envs import Counter, Fault, Gated, Sampler, Scripted
from tests.processes import kill_and_wait, wait_until
from tests.spaces import LOOSE_SPACES, any_spaces
from tests.support import assert_same

MARKER = "safevec.crash"
EVERYTHING = spaces.Dict({**LOOSE_SPACES, "box": spaces.Box(0, 1, (2,))})


@settings(max_examples=15)
@given(any_spaces, any_spaces, st.sampled_from(AutoresetMode), st.integers(1, 4), st.integers(1, 2))
@example(EVERYTHING, EVERYTHING, AutoresetMode.SAME_STEP, 3, 2)
@example(EVERYTHING, spaces.Text(3), AutoresetMode.DISABLED, 3, 2)
def test_results_equal_sync_vector_envs(observation_space, action_space, mode, count, n_workers):
    factories = [functools.partial(Sampler, observation_space, action_space)] * count
    theirs = SyncVectorEnv(factories, autoreset_mode=mode)
    with SafeVectorEnv(factories, autoreset_mode=mode, n_workers=n_workers) as ours:
        assert (ours.observation_space, ours.action_space, ours.metadata) == (
            theirs.observation_space,
            theirs.action_space,
            theirs.metadata,
        )
        ours.action_space.seed(0)
        for seed in (1, [None, *range(count - 1)]):
            assert_same(ours.reset(seed=seed), theirs.reset(seed=seed))
            for _ in range(15):
                actions = ours.action_space.sample()
                expected = theirs.step(actions)
                assert_same(ours.step(actions), expected)
                if mode is AutoresetMode.DISABLED and (done := expected[2] | expected[3]).any():
                    options = {"reset_mask": done}
                    assert_same(ours.reset(options=options), theirs.reset(options=dict(options)))
                    assert "reset_mask" in options


def test_numeric_infos_are_batched_as_gymnasium_does():
    info = {"a": 1, "b": np.float32(0.5), "c": True, "d": 0.25}
    factories = [functools.partial(Scripted, lambda _: (np.zeros(2, np.float32), 0.0, False, False, info))] * 2
    theirs = SyncVectorEnv(factories)
    with SafeVectorEnv(factories) as ours:
        ours.reset(), theirs.reset()
        assert_same(ours.step([0, 0]), theirs.step([0, 0]))


def test_the_keys_of_a_last_steps_info_are_in_async_vector_envs_order():
    theirs = gymnasium.vector.AsyncVectorEnv([pendulum()], autoreset_mode=AutoresetMode.SAME_STEP, context="spawn")
    ours = SafeVectorEnv([pendulum()], autoreset_mode=AutoresetMode.SAME_STEP)
    keys = []
    for envs in (theirs, ours):
        with contextlib.closing(envs):
            envs.reset()
            infos = [envs.step(np.zeros((1, 1), np.float32))[4] for _ in range(3)]
            keys.append(list(infos[-1]))
    assert "final_obs" in keys[0]
    assert keys[1] == keys[0]


def pendulum():
    return lambda: gymnasium.make("Pendulum-v1", max_episode_steps=3)


def pictures():
    return functools.partial(Sampler, spaces.Box(0, 255, (8, 8, 3), np.uint8))


@pytest.mark.parametrize(
    ("factory", "stack"),
    [
        (
            pendulum(),
            [
                wrappers.NormalizeObservation,
                wrappers.NormalizeReward,
                wrappers.ClipAction,
                lambda envs: wrappers.ClipReward(envs, -1, 1),
                lambda envs: wrappers.TransformReward(envs, np.abs),
                lambda envs: wrappers.TransformAction(envs, np.negative),
                lambda envs: wrappers.TransformObservation(envs, np.negative),
                wrappers.DictInfoToList,
            ],
        ),
        (
            pendulum(),
            [
                lambda envs: wrappers.RescaleAction(envs, -1, 1),
                lambda envs: wrappers.RescaleObservation(envs, -1, 1),
                lambda envs: wrappers.DtypeObservation(envs, np.float64),
                wrappers.NumpyToTorch,
            ],
        ),
        (pictures(), [wrappers.GrayscaleObservation, lambda envs: wrappers.ReshapeObservation(envs, (4, 16))]),
        (
            functools.partial(Sampler, EVERYTHING),
            [lambda envs: wrappers.FilterObservation(envs, ["box"]), wrappers.FlattenObservation],
        ),
    ],
)
def test_vector_wrappers_give_the_same_results(factory, stack):
    results = []
    for cls in (SyncVectorEnv, functools.partial(SafeVectorEnv, n_workers=1)):
        envs = functools.reduce(lambda inner, wrap: wrap(inner), stack, cls([factory] * 2))
        envs.action_space.seed(0)
        convert = torch.as_tensor if wrappers.NumpyToTorch in stack else np.asarray
        steps = [envs.reset(seed=0)[:1]] + [envs.step(convert(envs.action_space.sample()))[:4] for _ in range(8)]
        results.append([[np.asarray(part) for part in step] for step in steps])
        envs.close()
    assert_same(*results)


def test_calls_have_gymnasiums_meanings():
    with SafeVectorEnv([lambda: gymnasium.Wrapper(Counter())] * 3, n_workers=2, max_concurrency=1) as envs:
        envs.reset(seed=4)
        envs.set_attr("level", [1, 2, 3])
        assert [env.level for env in envs.get_attr("unwrapped")] == [1, 2, 3]
        envs.set_attr("level", 7)
        assert envs.call("level") == (7, 7, 7) and envs.call("set_level", level=1) == (1, 1, 1)
        assert envs.np_random_seed == (4, 5, 6) and isinstance(envs.np_random[0], np.random.Generator)
        assert [frame.shape for frame in envs.render()] == [(16, 32, 3)] * 3 and envs.render_mode == "rgb_array"
        with pytest.raises(ValueError, match="use `step` directly"):
            envs.call("step", 0)
        with pytest.raises(ValueError, match="Got `2` values for 3"):
            envs.set_attr("level", [1, 2])


def test_max_concurrency_limits_steps_at_once(tmp_path):
    def alone(action):
        (tmp_path / "stepping").mkdir()
        sum(range(100_000))
        (tmp_path / "stepping").rmdir()
        return np.zeros(2), 1, False, False, {}

    with SafeVectorEnv([lambda: Scripted(alone)] * 3, max_concurrency=1) as envs:
        envs.reset()
        assert sum(envs.step([0, 0, 0])[1].sum() for _ in range(20)) == 60


def test_observation_modes():
    factories = [functools.partial(Sampler, spaces.Box(0, high, (2,))) for high in (1, 2)]
    with pytest.raises(RuntimeError, match="observation_mode='different'"):
        SafeVectorEnv(factories, n_workers=1)
    with SafeVectorEnv(factories, observation_mode="different", n_workers=1) as envs:
        assert envs.observation_space.high.tolist() == [[1, 1], [2, 2]]
    given = (spaces.Box(0, 9, (2, 2)), spaces.Box(0, 9, (2,)))
    with SafeVectorEnv(env_fns=factories, observation_mode=given, n_workers=1) as envs:
        assert (envs.observation_space, envs.single_observation_space) == given


def test_misuse_raises_gymnasiums_errors():
    with SafeVectorEnv([Counter]) as envs:
        with pytest.raises(error.ResetNeeded):
            envs.step([0])
        with pytest.raises(error.NoAsyncCallError):
            envs.reset_wait()
        envs.reset_async()
        with pytest.raises(error.AlreadyPendingCallError):
            envs.call("level")
        envs.reset_wait()
        with pytest.raises(TypeError, match="reset_mask"):
            envs.reset(options={"reset_mask": [True]})
        with pytest.raises(ValueError, match="seed of environment 0"):
            envs.reset(seed=[-1])
    with pytest.raises(error.ClosedEnvironmentError):
        envs.reset()


def test_a_late_reply_is_never_taken_for_a_later_calls(tmp_path):
    with SafeVectorEnv([lambda: Gated(tmp_path / "gate")] * 2) as envs:
        envs.reset()
        envs.step_async(np.array([0, 1]))
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.05)
        envs.call_async("steps")
        with pytest.raises(multiprocessing.TimeoutError):
            envs.call_wait(0.05)
        actions = np.array([0, 0])
        envs.step_async(actions)
        actions[:] = 1
        (tmp_path / "gate").touch()
        assert envs.step_wait(60)[0][:, 2].tolist() == [2, 2]
        assert envs.get_attr("actions") == ([0, 0], [1, 0])


def crashing(mode, *faults, **options):
    factory = functools.partial(Counter, *faults, length=3)
    return SafeVectorEnv([factory] * 2, autoreset_mode=mode, spares=0, crash_reward=-1, **options)


def second_env(result):
    observations, rewards, terminated, truncated, info = result
    return observations[1, 1:3].tolist(), rewards[1], terminated[1], truncated[1], MARKER in info


def test_a_crash_in_next_step_mode_shows_the_last_good_observation_then_a_reset():
    with crashing("NextStep", Fault("abort", "step", 2)) as inner:
        envs = wrappers.RecordEpisodeStatistics(inner)
        envs.reset()
        assert [second_env(envs.step([0, 0])) for _ in range(4)] == [
            ([0, 1], 1, False, False, False),
            ([0, 1], -1, False, True, True),
            ([1, 0], 0, False, False, False),
            ([1, 1], 1, False, False, False),
        ]
        assert list(envs.length_queue) == [2, 3]


@pytest.mark.parametrize("idle", [False, True], ids=["in the reset", "while it is due"])
def test_a_crash_around_a_next_step_reset_makes_no_phantom_episode(idle):
    with crashing("NextStep", *([] if idle else [Fault("abort", "reset", 2)])) as inner:
        envs = wrappers.RecordEpisodeStatistics(inner)
        envs.reset()
        for _ in range(3):
            envs.step([0, 0])
        if idle:
            kill_and_wait(inner.pids[1])
        assert second_env(envs.step([0, 0])) == ([1, 0], 0, False, False, False)
        assert list(envs.length_queue) == [3, 3] and len(inner.crashes) == 1


def test_a_crash_in_same_step_mode_has_a_final_observation():
    with crashing("SameStep", Fault("abort", "step", 2)) as envs:
        envs.reset()
        before = envs.step([0, 0])[0]
        result = envs.step([0, 0])
        assert second_env(result)[:4] == ([1, 0], -1, False, True)
        assert (result[4]["final_obs"][1] == before[1]).all()
        assert result[4]["final_info"][MARKER].tolist() == result[4][MARKER].tolist() == [False, True]


def test_a_crash_without_autoreset_waits_for_the_masked_reset():
    with crashing("Disabled", Fault("abort", "step", 2)) as envs:
        envs.reset()
        envs.step([0, 0])
        assert second_env(envs.step([0, 0])) == ([0, 1], -1, False, True, True)
        observations, _ = envs.reset(options={"reset_mask": np.array([False, True])})
        assert observations[:, 1:3].tolist() == [[0, 2], [1, 0]]
        assert envs.get_attr("seeds")[1] == list(envs.crashes[0].new_seeds)


def test_numpy_to_torch_passes_the_marker():
    with crashing("NextStep", Fault("abort", "step")) as inner:
        envs = wrappers.NumpyToTorch(inner)
        envs.reset()
        assert envs.step(torch.zeros(2, dtype=torch.long))[4][MARKER].tolist() == [False, True]


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))],
)
def test_tensors_go_in_and_come_out_by_value(device):
    space = spaces.Dict({"state": spaces.Box(0, 9, (2,)), "name": spaces.Text(3)})

    def step(action):
        state = torch.as_tensor(action, device=device).requires_grad_() * 2
        return {"state": state, "name": "abc"}, state.sum(), False, False, {"state": state.detach()}

    with SafeVectorEnv(
        [lambda: Scripted(step, None, space, spaces.Box(0, 9, (2,)))] * 2, device=device, n_workers=1
    ) as envs:
        assert envs.reset()[0]["state"].device.type == device
        actions = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device, requires_grad=True)
        observations, rewards, terminated, _, info = envs.step(actions)
    assert torch.equal(observations["state"], 2 * actions) and observations["name"] == ("abc", "abc")
    assert (rewards.tolist(), rewards.dtype, terminated.dtype) == ([6, 14], torch.float64, torch.bool)
    assert info["state"][1].tolist() == [6, 8] and (device == "cuda" or not info["state"][1].is_shared())


def test_packed_neighbours_share_no_argument():
    with SafeVectorEnv([Counter] * 2, n_workers=1) as envs:
        envs.reset(options={"levels": []})
        envs.set_attr("level", {})
        first, second = envs.get_attr("unwrapped")  # one reply, so what they share is still shared
        assert first.level is not second.level and first.options["levels"] is not second.options["levels"]


def test_what_an_environment_rebinds_or_shares_is_seen_as_it_is_now():
    shared = np.zeros(1)

    class Odd(Counter):
        observation_space = spaces.Box(0, 9, (4,), ">f8")

        def reset(self, **arguments):
            self.step = lambda action: (np.ones(4), 7.0, False, False, {})
            return super().reset(**arguments)

        def mine(self):
            shared[0] = self.here.index
            return shared

    with SafeVectorEnv([Odd] * 2, n_workers=1) as envs:
        envs.reset()
        assert envs.step([0, 0])[1].tolist() == [7, 7] and np.ravel(envs.call("mine")).tolist() == [0, 1]


def test_under_max_concurrency_a_step_begins_before_its_wait(tmp_path):
    with SafeVectorEnv(
        [lambda: Scripted(lambda _: (tmp_path / "began").touch() or (np.zeros(2), 0, 0, 0, {}))] * 2, max_concurrency=1
    ) as envs:
        envs.reset()

        def began_early():
            (tmp_path / "began").unlink(missing_ok=True)
            envs.step_async([0, 0])
            with contextlib.suppress(AssertionError):  # a busy machine may not have run the worker in time
                wait_until((tmp_path / "began").exists, 1)
            return [(tmp_path / "began").exists(), envs.step_wait()][0]

        wait_until(began_early)


def test_a_subclass_gets_the_arguments_of_close_by_their_names():
    class Noting(SafeVectorEnv):
        def close_extras(self, **arguments):
            self.arguments = arguments
            super().close_extras(**arguments)

    envs = Noting([lambda: gymnasium.make("CartPole-v1")], spares=0)
    envs.close(timeout=30)
    assert envs.closed
    assert envs.arguments == {"timeout": 30, "terminate": False}
