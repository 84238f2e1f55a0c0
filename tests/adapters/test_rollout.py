"""``SafeVectorEnv.rollout`` gives lockstep's data, and no environment waits for another."""

import functools
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from safevec import SafeVecError, SafeVectorEnv
from safevec._transport.layout import Layout
from tests.envs import Echo, Sampler
from tests.kinds.envs import Party
from tests.resuming.envs import Strikes, Walk
from tests.support import assert_same

NESTED = spaces.Dict(picture=spaces.Box(0, 9, (2, 2)), pair=spaces.Tuple([spaces.Discrete(3), spaces.Text(4)]))


class Rewards(Walk):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.array([reward, -reward]), *rest


def at(step, arrays, space):
    layout = Layout(space)
    parts = zip(layout.leaves, layout.split(arrays, ""), strict=True)
    return layout.join([tuple(part[step]) if leaf.shape is None else part[step] for leaf, part in parts])


def random_policy(envs, chosen):
    def policy(observations, index):
        chosen[index] += 1
        return batch_space(envs.single_action_space, len(index[0])).sample()

    return policy


@pytest.mark.parametrize(
    ("factory", "mode", "n_workers"),
    [
        (functools.partial(Sampler, NESTED, spaces.Dict(move=spaces.Box(-1, 1, (2,)))), "SameStep", 2),
        (functools.partial(Sampler, spaces.Box(0, 255, (300, 300, 3), np.uint8)), "NextStep", 3),
        (Party, "NextStep", 2),
        (Rewards, "SameStep", 1),
    ],
)
def test_the_data_is_locksteps_and_step_goes_on_from_there(factory, mode, n_workers):
    with SafeVectorEnv([factory] * 3, n_workers=n_workers, autoreset_mode=mode, spares=0) as envs:
        chosen = np.zeros((15, envs.num_envs), int)
        action = envs.action_space.sample()
        envs.reset(seed=0)
        envs.step(action)
        rollout = pickle.loads(pickle.dumps(envs.rollout(random_policy(envs, chosen), 15)))
        after = envs.step(action)
        assert (chosen == 1).all() and (rollout.terminated | rollout.truncated).any()
        envs.reset(seed=0)
        assert_same(envs.step(action)[0], at(0, rollout.observations, envs.single_observation_space))
        for step in range(15):
            expected = envs.step(at(step, rollout.actions, envs.single_action_space))
            observations = at(step + 1, rollout.observations, envs.single_observation_space)
            outcome = rollout.rewards[step], rollout.terminated[step], rollout.truncated[step]
            assert_same((observations, *outcome, rollout.infos[step]), expected)
        assert_same(envs.step(action), after)


def test_a_slow_or_crashed_environment_holds_up_no_other_and_errors_leave_all_usable(tmp_path):
    def policy(observations, index):
        steps, ids = index
        assert (observations[:, 0] == ids).all()
        if ((steps == 9) & (ids == 1)).any():
            (tmp_path / "gate").touch()
        return np.where(ids == 0, np.select([steps == 0, steps == 3], [Echo.WAIT, Echo.CRASH], 1), 2)

    def failing(error):
        def policy(observations, index):
            if index[0].max() == 2:
                raise error
            return np.ones(len(observations), int)

        return policy

    with SafeVectorEnv([functools.partial(Echo, gate=tmp_path / "gate")] * 2, autoreset_mode="SameStep") as envs:
        with pytest.raises(SafeVecError, match="before the first reset"):
            envs.rollout(policy, 10)
        envs.reset()
        rollout = envs.rollout(policy, 10)
        assert np.argwhere(rollout.truncated).tolist() == [[3, 0]] and rollout.infos[3]["safevec.crash"][0]
        for mistake, error in [
            (failing(KeyboardInterrupt), KeyboardInterrupt),
            (failing(ZeroDivisionError), ZeroDivisionError),
            (lambda observations, index: np.full(len(observations), Echo.BUG), KeyError),
            (lambda observations, index: [1] * 5, SafeVecError),
            (lambda observations, index: envs.reset() and np.ones(len(observations), int), SafeVecError),
        ]:
            with pytest.raises(error):
                envs.rollout(mistake, 10)
            assert envs.rollout(lambda observations, index: index[0] + 5, 3).rewards.tolist() == [
                [5, 5],
                [6, 6],
                [7, 7],
            ]
            assert envs.step([3, 4])[1].tolist() == [3, 4]


@pytest.mark.filterwarnings("ignore:.*Strikes.due")
def test_a_resumed_crash_is_unseen_and_results_are_tensors_on_a_device():
    import torch

    def policy(observations, index):
        return (observations[:, 1] % 3).long()

    runs = []
    for plan in ([], [("step", 9)]):
        factories = [lambda plan=plan: Strikes(Walk(), plan)] * 2
        with SafeVectorEnv(factories, n_workers=1, seed=0, on_crash="resume", device="cpu", spares=0) as envs:
            envs.reset()
            runs.append(envs.rollout(policy, 20))
    assert [report.resumed for report in envs.crashes] == [True]
    for name in ("observations", "actions", "rewards", "terminated", "truncated"):
        assert torch.equal(getattr(runs[0], name), getattr(runs[1], name))
