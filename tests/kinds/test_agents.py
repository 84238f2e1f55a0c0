"""PettingZoo's ``ParallelEnv``, with agents as rows and by name."""

import functools

import numpy as np
import pytest
import torch

from safevec import EpisodePool, SafeEnv, SafeParallelVecEnv, SafeSubprocVecEnv, SafeVecError, SafeVectorEnv
from tests.envs import Counter
from tests.kinds.envs import Party, mpe, turn_based, zombies
from tests.kinds.plain import compare_by_name, compare_rows
from tests.processes import kill_and_wait
from tests.support import long

TWIN = functools.partial(Party, placed=False)


@pytest.mark.parametrize(("factory", "steps", "leave"), [(TWIN, 14, True), (mpe, 14, False), long(zombies, 330, True)])
def test_rows_equal_a_plain_loop(factory, steps, leave):
    absences, ends = compare_rows(SafeSubprocVecEnv([factory] * 3, n_workers=2), factory, 3, steps)
    assert ends >= 3 and bool(absences) == leave


@pytest.mark.parametrize("same_step", [False, True])
@pytest.mark.parametrize("factory", [functools.partial(TWIN, mixed=True), mpe], ids=["party", "mpe"])
def test_by_name_equals_a_plain_loop(factory, same_step):
    absences, ends = compare_by_name(factory, 3, 15, same_step, n_workers=2)
    assert ends >= 6 and bool(absences) == (factory is not mpe)


def test_rows_equal_supersuits():
    import supersuit

    theirs = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(mpe()), 2, base_class="gymnasium")
    with SafeVectorEnv([mpe] * 2, autoreset_mode="SameStep", n_workers=1) as envs:
        assert envs.num_envs == theirs.num_envs == 6
        np.testing.assert_array_equal(envs.reset(seed=5)[0], theirs.reset(seed=5)[0])
        for _ in range(14):
            actions = envs.action_space.sample()
            for ours, other in zip(envs.step(actions)[:4], theirs.step(actions)[:4], strict=True):
                np.testing.assert_array_equal(ours.astype(other.dtype), other)


def test_a_call_runs_once_for_each_environment_and_answers_for_each_row():
    with SafeSubprocVecEnv([Party] * 2, seed=10) as venv:
        assert venv.env_method("next_level") == [1] * 6 and venv.env_method("next_level", indices=[4, 5]) == [2, 2]
        assert venv.get_attr("level") == [1, 1, 1, 2, 2, 2] and not venv.has_attr("nothing")
        assert len(venv.pids) == 6 and len(set(venv.pids[:3])) == 1 and venv.restarts == [0] * 6
        venv.reset()
        assert [counter.seeds for counter in venv.get_attr("counter", [0, 3])] == [[10], [11]]
        assert venv.step([1, 2, 3, 4, 0, 1])[1].tolist() == [1, 2, 0.5, 4, 0, 0.5]  # a list crosses by pickle


def test_masks_ids_and_values_take_whole_environments():
    with SafeVectorEnv([Party] * 3, n_workers=1, batch_size=3) as envs:
        envs.reset()
        observations, rewards, *_, info = envs.step(np.array([4, 3, 2]), env_ids=[6, 7, 8])
        assert (observations[:, 0].tolist(), rewards.tolist()) == ([2] * 3, [4, 3, 0.5])
        assert info["env_id"].tolist() == [6, 7, 8]
        assert envs.reset(options={"reset_mask": np.arange(9) < 3})[0][::3, 2].tolist() == [0, 0, 1]
        envs.set_attr("level", [1] * 3 + [2] * 6)
        assert envs.get_attr("level") == (1,) * 3 + (2,) * 6
        for misuse, words in [
            (lambda: envs.step(np.zeros(2, int), env_ids=[1, 2]), "all rows of an environment together"),
            (lambda: envs.reset(options={"reset_mask": np.arange(9) < 2}), "Mask all or none"),
            (lambda: envs.set_attr("level", list(range(9))), "both belong to environment 0"),
        ]:
            with pytest.raises(ValueError, match=words):
                misuse()
        envs.async_reset()
        for _ in range(9):
            observations, *_, info = envs.recv()
            assert (info["env_id"] - 3 * observations[0, 0]).tolist() == [0, 1, 2]
            envs.send(np.zeros(3, int), info["env_id"])


def test_by_name_has_spaces_state_tensors_and_calls():
    with SafeParallelVecEnv([functools.partial(Party, mixed=True)] * 2, n_workers=1, device="cpu") as envs:
        assert (envs.num_envs, envs.possible_agents) == (2, ["stays", "early", "late"])
        assert (envs.single_action_space("late").n, envs.observation_space("late").shape) == (9, (2, 6))
        observations, infos = envs.reset(seed=0)
        assert list(observations) == envs.possible_agents and infos["late"]["safevec.absent"].all()
        with pytest.raises(ValueError, match="lacks agent 'early'"):
            envs.step({"stays": [0, 0]})
        with pytest.raises(ValueError, match="has 'ghost'"):
            envs.step({"ghost": [0, 0]})
        observations, rewards, terminated, _, infos = envs.step({"stays": torch.tensor([1, 2]), "early": [3, 4]})
        assert (rewards["early"].tolist(), terminated["early"].dtype) == ([3, 4], torch.bool)
        assert torch.equal(envs.state(), observations["stays"][:, :4]) and infos["late"]["steps"].tolist() == [1, 1]
        assert not [key for key in infos if "safevec" in key]
        envs.set_attr("level", [5, 6])
        assert envs.call("next_level") == (6, 7)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_by_name_a_crash_truncates_only_the_living(mode):
    with SafeParallelVecEnv([functools.partial(Party, length=9)] * 2, mode, crash_reward=-1, spares=0) as envs:
        actions = dict.fromkeys(envs.possible_agents, np.full(2, 3))
        envs.reset()
        for _ in range(3):
            before = envs.step(actions)[0]
        kill_and_wait(envs.pids[1])
        observations, rewards, terminated, truncated, infos = envs.step(actions)
        assert [own.tolist() for own in rewards.values()] == [[3, -1], [0, 0], [3, -1]]
        assert [own.tolist() for own in truncated.values()] == [[False, True], [False, False], [False, True]]
        assert not any(map(np.any, terminated.values())) and infos["safevec.crash"].tolist() == [False, True]
        last = infos["final_obs"][1]["stays"] if mode == "SameStep" else observations["stays"][1]
        assert (last == before["stays"][1]).all() and envs.alive["stays"].tolist() == [True, mode == "SameStep"]
        assert envs.step(actions)[0]["stays"][1, 1:3].tolist() == [1, mode == "SameStep"]


def test_by_name_a_crash_step_repeats_no_agents_earlier_outcome():
    class Won(Party):
        def step(self, actions):
            *results, infos = super().step(actions)
            if not self.agents:
                infos["stays"] |= {"won": True, "score": {"goals": 3}, "episode": {"r": 9.0}}
            return *results, infos

    with SafeParallelVecEnv([Won], spares=0) as envs:
        actions = dict.fromkeys(envs.possible_agents, np.ones(1, int))
        envs.reset()
        outcomes = [envs.step(actions)[4]["stays"].get("won") for _ in range(6)]  # A second episode has then begun.
        assert outcomes[3].tolist() == [True]
        kill_and_wait(envs.pids[0])
        info = envs.step(actions)[4]["stays"]
    assert info["won"].tolist() == [False]
    assert info["score"]["goals"].tolist() == [0]
    assert "episode" not in info


def collect_from_a_party():
    with EpisodePool(Party, lambda observation: 0, 1) as pool:
        pool.collect(1)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: SafeVectorEnv([functools.partial(Party, mixed=True)]), "'late' has the .* Use SafeParallelVecEnv"),
        (lambda: SafeSubprocVecEnv([turn_based]), "pettingzoo.utils.turn_based_aec_to_parallel"),
        (lambda: SafeParallelVecEnv([Counter]), "needs a PettingZoo ParallelEnv"),
        (lambda: SafeVectorEnv([Party, Counter], n_workers=1), "the same kind"),
        (lambda: SafeVectorEnv([Party] * 2, n_workers=1, batch_size=2), "a multiple"),
        (lambda: SafeEnv(Party), "or to SafeParallelVecEnv"),
        (collect_from_a_party, "where one gymnasium.Env is needed"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_fix(make, words):
    with pytest.raises(SafeVecError, match=words):
        make()


def test_the_conversion_that_is_advised_for_turn_based_games_works():
    def converted():
        from pettingzoo.classic import tictactoe_v3
        from pettingzoo.utils import turn_based_aec_to_parallel

        return turn_based_aec_to_parallel(tictactoe_v3.env())

    with SafeSubprocVecEnv([converted]) as venv:
        venv.reset()
        for square in (0, 3, 1, 4, 2):  # The first player fills a line.
            _, rewards, dones, _ = venv.step(np.array([square, square]))
    assert rewards.tolist() == [1, -1]
    assert dones.all()
