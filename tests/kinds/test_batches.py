"""Factories that return a whole vector of environments."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from safevec import SafeSubprocVecEnv, SafeVectorEnv, env_context
from tests.envs import Sampler, Scripted
from tests.kinds.envs import Informative, batch_of, counters, pool_of
from tests.processes import kill_and_wait
from tests.support import assert_same, long, recipe

SPACE = spaces.Dict({"frame": spaces.Box(0, 255, (3, 2), np.uint8), "text": spaces.Text(4)})


ENVS = {
    "numbers": functools.partial(Informative, spaces.Box(0, 1, (2,))),
    "objects": functools.partial(Sampler, SPACE, spaces.Dict({"move": spaces.Box(-1, 1, (2,))})),
}


@pytest.mark.parametrize(
    ("inner", "outer", "env"),
    [
        ("NextStep", "NextStep", "numbers"),
        ("NextStep", "NextStep", "objects"),
        ("SameStep", "SameStep", "numbers"),
        ("NextStep", "SameStep", "objects"),
        ("Disabled", "SameStep", "numbers"),
        ("Disabled", "Disabled", "numbers"),
        long("sb3", "SameStep", "numbers"),
    ],
)
def test_batches_equal_their_environments_in_one_vector(inner, outer, env):
    factories = [functools.partial(batch_of, ENVS[env], rows, inner) for rows in (3, 1, 4)]
    theirs, ends = batch_of(ENVS[env], 8, outer), 0
    with SafeVectorEnv(factories, autoreset_mode=outer, n_workers=1 if inner == "sb3" else 2) as envs:
        assert_same(envs.reset(seed=4), theirs.reset(seed=4))
        for _ in range(40):
            actions = theirs.action_space.sample()
            assert_same(result := envs.step(actions), theirs.step(actions))
            ends += (done := result[2] | result[3]).sum()
            if outer == "Disabled" and done.any():
                assert_same(envs.reset(options={"reset_mask": done}), theirs.reset(options={"reset_mask": done}))
    assert ends > 20


def test_an_sb3_vector_of_batches_equals_one_of_their_environments():
    theirs = batch_of(ENVS["numbers"], 5, "sb3")
    factories = [functools.partial(batch_of, ENVS["numbers"], *each) for each in [(2, "NextStep"), (3, "SameStep")]]
    with SafeSubprocVecEnv(factories) as venv:
        assert venv.seed(4) == theirs.seed(4)
        assert_same(venv.reset(), theirs.reset())
        for _ in range(30):
            for ours, other in zip(venv.step(np.ones(5, int)), theirs.step(np.ones(5, int)), strict=True):
                np.testing.assert_equal(ours, other)
            assert venv.reset_infos == theirs.reset_infos
        assert venv.get_attr("num_envs") == [2, 2, 3, 3, 3]


@pytest.mark.long
def test_a_tensor_in_a_batchs_infos_is_split_by_row():
    class WithTensor(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            import torch

            *results, infos = self.env.step(actions)
            return *results, {**infos, "force": torch.arange(6.0).reshape(3, 2), "contacts": torch.tensor([4, 5, 6])}

    with SafeSubprocVecEnv([lambda: WithTensor(counters(mode="SameStep"))]) as venv:
        venv.reset()
        infos = venv.step(np.ones(3, int))[3]
    assert [info["force"].tolist() for info in infos] == [[0, 1], [2, 3], [4, 5]]
    assert [info["contacts"] for info in infos] == [4, 5, 6]


@pytest.mark.parametrize(
    ("factory", "outer"),
    [
        (functools.partial(counters, mode="SameStep"), "NextStep"),
        (functools.partial(counters, mode="Disabled"), "NextStep"),
        (functools.partial(gymnasium.make_vec, "CartPole-v1", 2), "SameStep"),  # it ignores a reset_mask
    ],
)
def test_a_mode_that_cannot_be_kept_exactly_is_refused(factory, outer):
    with pytest.raises(ValueError, match=r"cannot be turned into .* exactly\. Use SafeVectorEnv"):
        SafeVectorEnv([factory], autoreset_mode=outer)


@pytest.mark.simulators
@pytest.mark.filterwarnings("ignore:EnvPool seeds", "error:the batches")
def test_envpool_gives_its_own_numbers_in_both_classes():
    factories = [lambda: pool_of(100 * env_context().index)] * 2
    twins, actions = [pool_of(0), pool_of(100)], np.ones(8, np.int32)
    with SafeVectorEnv(factories, n_workers=1) as envs, SafeSubprocVecEnv(factories, n_workers=1) as venv:
        history = [envs.reset()[0]]
        assert_same(history[0], np.concatenate([twin.reset()[0] for twin in twins]))
        for _ in range(40):
            result, theirs = envs.step(actions), [twin.step(actions[:4]) for twin in twins]
            for ours, *parts in zip(result[:4], *theirs, strict=False):
                np.testing.assert_array_equal(ours, np.concatenate(parts))
            assert_same(result[4]["elapsed_step"], np.concatenate([each[4]["elapsed_step"] for each in theirs]))
            assert result[4]["env_id"].tolist() == list(range(8))
            history.append(result[0])
        seen = [venv.reset()[5]]
        while len(seen) < 40:
            observations, _, dones, infos = venv.step(actions)
            seen += [infos[5].get("terminal_observation")] * int(dones[5]) + [observations[5]]
        np.testing.assert_array_equal(seen[:40], np.array(history)[:40, 5])


@pytest.mark.simulators
def test_batches_that_are_copies_of_each_other_get_a_warning():
    with SafeVectorEnv([functools.partial(pool_of, 1)] * 2, n_workers=1) as envs, pytest.warns(match="very same"):
        envs.reset()
    with SafeVectorEnv([recipe("multi-agent.md", "EnvPool")["make_pool"]] * 2, n_workers=1) as envs:
        assert len(np.unique(envs.reset()[0], axis=0)) == envs.num_envs


@pytest.mark.filterwarnings("error:the batches")
def test_batches_that_always_start_alike_get_none():
    still = functools.partial(Scripted, None, lambda: (np.ones(2, np.float32), {}))
    with SafeVectorEnv([functools.partial(batch_of, still, 2, "NextStep")] * 2, n_workers=1) as envs:
        assert envs.reset()[0].all()


def test_a_partial_reset_hides_no_crash_from_the_other_rows():
    with SafeVectorEnv([functools.partial(counters, mode="Disabled")], autoreset_mode="Disabled", spares=0) as envs:
        envs.reset()
        envs.step([0] * 3)
        before, _, done, *_ = envs.step([0] * 3)
        kill_and_wait(envs.pids[0])
        observations, _ = envs.reset(options={"reset_mask": done})
        assert observations[0, 1:3].tolist() == [1, 0] and (observations[1:] == before[1:]).all()
        assert envs.step([0] * 3)[4]["safevec.crash"].all()
        assert envs.reset()[0][:, 1:3].tolist() == [[1, 0]] * 3 and not envs.step([0] * 3)[3].any()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_recycled_batch_shows_its_real_step_as_the_last(mode):
    with SafeVectorEnv(
        [functools.partial(counters, mode=mode)], autoreset_mode=mode, recycle_after=1, spares=0
    ) as envs:
        (pid, *_), _ = envs.pids, envs.reset()
        for _ in range(4):
            observations, _, terminated, truncated, info = envs.step([0] * 3)
        last = np.stack(info["final_obs"]) if mode == "SameStep" else observations
        assert last[:, 2].tolist() == ([2, 1, 4] if mode == "SameStep" else [1, 0, 4])
        assert terminated.tolist() == [mode == "SameStep", False, True] and (terminated ^ truncated).all()
        assert envs.step([0] * 3)[0][:, 2].tolist() == [mode == "SameStep"] * 3
        assert envs.pids[0] != pid and not envs.crashes
