"""``with_async_rollouts`` fills the buffer as lockstep would have, for the same actions."""

import copy
import functools
import pickle
import time
import warnings

import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan, VecFrameStack, VecMonitor, VecNormalize

from safevec import CrashCallback, SafeSubprocVecEnv, SafeVecError, with_async_rollouts
from tests.envs import Counter, Goal, Masked
from tests.support import assert_same
from tests.training.envs import Pictures, WaitsForTheOther, cartpole, pendulum

pytestmark = pytest.mark.usefixtures("one_torch_thread")
FIELDS = ("observations", "actions", "rewards", "episode_starts", "values", "log_probs", "advantages", "action_masks")


def algorithm_named(name):
    return {"PPO": PPO, "A2C": A2C}.get(name) or getattr(pytest.importorskip("sb3_contrib"), name)


class Notes(BaseCallback):
    """Keeps what a callback sees at each step, and the buffer as it is before the update."""

    def _on_rollout_start(self):
        self.steps = []

    def _on_step(self):
        episodes = [info.get("episode", {}).get("l") for info in self.locals["infos"]]
        self.steps.append((self.num_timesteps, self.locals["n_steps"], self.locals["dones"].tolist(), episodes))
        return True

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        self.buffer = {name: copy.deepcopy(getattr(buffer, name)) for name in FIELDS if hasattr(buffer, name)}


def repeating(model, actions):
    """Have a lockstep model take these actions, in order."""
    remaining = iter(torch.as_tensor(actions))

    def forward(observations, **masks):
        chosen = next(remaining)
        chosen = chosen.flatten().long() if hasattr(model.action_space, "n") else chosen
        values, log_probs, _ = model.policy.evaluate_actions(observations, chosen, **masks)
        return chosen, values, log_probs

    model.policy.forward = forward
    return model


def frozen(venv):
    venv = VecNormalize(VecMonitor(venv), training=False)
    for statistics in venv.obs_rms.values() if isinstance(venv.obs_rms, dict) else [venv.obs_rms]:
        statistics.mean += 0.5
    return venv


@pytest.mark.parametrize(
    ("name", "policy", "factory", "wrap", "settings"),
    [
        (
            "PPO",
            "MlpPolicy",
            pendulum,
            lambda venv: VecFrameStack(frozen(venv), 3),
            {"use_sde": True, "sde_sample_freq": 4},
        ),
        ("A2C", "CnnPolicy", Pictures, lambda venv: VecMonitor(VecFrameStack(venv, 2)), {}),
        ("MaskablePPO", "MlpPolicy", Masked, VecMonitor, {}),
        ("TRPO", "MultiInputPolicy", Goal, lambda venv: frozen(VecFrameStack(venv, 2)), {}),
    ],
)
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch")
def test_the_buffer_and_the_callbacks_get_what_lockstep_gives(name, policy, factory, wrap, settings, tmp_path):
    algorithm = algorithm_named(name)
    ours = Notes()
    theirs = Notes()
    with SafeSubprocVecEnv([factory] * 3, n_workers=2, spares=0) as venv:
        model = with_async_rollouts(algorithm)(policy, wrap(venv), n_steps=24, seed=0, **settings).learn(72, ours)
        lockstep = algorithm(policy, wrap(venv), n_steps=24, seed=0, **settings)
        lockstep.train = lambda: None
        repeating(lockstep, ours.buffer["actions"]).learn(72, theirs)
    assert ours.steps == theirs.steps and any(any(dones) for _, _, dones, _ in ours.steps)
    assert_same(ours.buffer.pop("observations"), theirs.buffer.pop("observations"))
    for field, values in ours.buffer.items():
        np.testing.assert_allclose(values, theirs.buffer[field], rtol=1e-4, atol=1e-4, err_msg=field)
    model.save(tmp_path / "model")
    assert type(algorithm.load(tmp_path / "model")) is algorithm


def test_statistics_are_frozen_in_a_rollout_and_then_are_what_lockstep_gives():
    class Checks(Notes):
        def _on_rollout_start(self):
            self.steps = []
            self.frozen = copy.deepcopy(self.training_env)
            self.raw = [self.training_env.get_original_obs()]

        def _on_step(self):
            self.raw.append(self.training_env.get_original_obs())
            return True

    with SafeSubprocVecEnv([cartpole] * 2, n_workers=2, spares=0) as venv:
        notes = Checks()
        model = with_async_rollouts(PPO)("MlpPolicy", VecNormalize(venv), n_steps=32, seed=0).learn(64, notes)
        ours = copy.deepcopy(model.env)
        lockstep = PPO("MlpPolicy", VecNormalize(DummyVecEnv([cartpole] * 2)), n_steps=32, seed=0)
        lockstep.train = lambda: None
        repeating(lockstep, notes.buffer["actions"]).learn(64)
        for name in ("obs_rms", "ret_rms"):
            assert_same(vars(getattr(ours, name)), vars(getattr(lockstep.env, name)))
        model.learn(64, notes, reset_num_timesteps=False)
    assert_same(notes.buffer["observations"], notes.frozen.normalize_obs(np.array(notes.raw[:-1])))


def test_statistics_keep_a_callbacks_change_and_the_steps_before_an_early_stop():
    class Meddles(BaseCallback):
        def _on_step(self):
            if self.n_calls == 10:
                self.training_env.ret_rms = RunningMeanStd()
            return self.n_calls < 30

    with SafeSubprocVecEnv([cartpole] * 2, n_workers=1, spares=0) as venv:
        model = with_async_rollouts(PPO)("MlpPolicy", VecNormalize(venv), n_steps=32).learn(64, Meddles())
    assert round(model.env.ret_rms.count) == 2 * 20
    assert round(model.env.obs_rms.count) == 2 * 31  # The reset counts too.


def test_without_copies_a_quick_environment_does_not_overwrite_its_first_observation(tmp_path):
    notes = Notes()
    with SafeSubprocVecEnv([functools.partial(WaitsForTheOther, tmp_path / "gate")] * 2, copy=False, spares=0) as venv:
        with_async_rollouts(PPO)("MlpPolicy", venv, n_steps=8, batch_size=8).learn(16, notes)
    assert notes.buffer["observations"][:, 1, 2].tolist() == list(range(8))


def test_a_callback_that_changes_the_observations_is_refused():
    class Halves(BaseCallback):
        def _on_step(self):
            self.locals["new_obs"] *= 0.5
            return True

    with SafeSubprocVecEnv([cartpole], spares=0) as venv, pytest.raises(SafeVecError, match="has changed new_obs"):
        with_async_rollouts(PPO)("MlpPolicy", venv).learn(1, Halves())


class CountsRollouts(with_async_rollouts(PPO)):
    rollouts = 0

    def collect_rollouts(self, *arguments, **settings):
        self.rollouts += 1
        return super().collect_rollouts(*arguments, **settings)


def test_the_class_can_be_pickled_and_derived_from():
    for algorithm in (with_async_rollouts(PPO), CountsRollouts):
        assert pickle.loads(pickle.dumps(algorithm)) is algorithm
    with SafeSubprocVecEnv([cartpole], spares=0) as venv:
        assert CountsRollouts("MlpPolicy", venv, n_steps=8, batch_size=8).learn(16).rollouts == 2


def test_masks_are_fetched_while_another_environment_is_busy(tmp_path):
    class WithMasks(WaitsForTheOther):
        def action_masks(self):
            return np.ones(2, bool)

    with SafeSubprocVecEnv([functools.partial(WithMasks, tmp_path / "gate")] * 2, spares=0) as venv:
        algorithm = with_async_rollouts(algorithm_named("MaskablePPO"))
        assert algorithm("MlpPolicy", venv, n_steps=8, batch_size=8).learn(16).num_timesteps == 16


def test_what_cannot_work_is_refused_with_the_reason():
    with pytest.raises(SafeVecError, match="DQN is not an on-policy"):
        with_async_rollouts(DQN)
    with pytest.raises(SafeVecError, match="RecurrentPPO collects its rollouts in a way of its own"):
        with_async_rollouts(algorithm_named("RecurrentPPO"))
    decorated = functools.wraps(PPO.collect_rollouts)(lambda *arguments: PPO.collect_rollouts(*arguments))
    with pytest.raises(SafeVecError, match=r"derive your class from with_async_rollouts\(PPO\)"):
        with_async_rollouts(type("Timed", (PPO,), {"collect_rollouts": decorated}))
    with pytest.raises(SafeVecError, match="needs a SafeSubprocVecEnv, not a DummyVecEnv"):
        with_async_rollouts(PPO)("MlpPolicy", cartpole()).learn(1)
    with SafeSubprocVecEnv([cartpole], spares=0) as venv, pytest.raises(SafeVecError, match="with VecCheckNan"):
        with_async_rollouts(PPO)("MlpPolicy", VecCheckNan(venv)).learn(1)


@pytest.mark.long
def test_the_crash_callback_names_this_fix_once_and_only_where_it_helps():
    class Uneven(Counter):
        def reset(self, **arguments):
            time.sleep(0.1)  # This is the simulator's slow reset.
            return super().reset(**arguments)

    factories = [functools.partial(Uneven, length=length) for length in (5, 7, 9, 11)]
    with SafeSubprocVecEnv(factories) as venv:
        for algorithm, expected in [(PPO, 1), (with_async_rollouts(PPO), 0)]:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                algorithm("MlpPolicy", venv, n_steps=64, n_epochs=1).learn(1024, CrashCallback())
            assert sum("with_async_rollouts" in str(each.message) for each in caught) == expected
            assert not any("gain little" in str(each.message) for each in caught)


@pytest.mark.long
def test_the_crash_callback_says_where_one_environment_is_always_the_slowest():
    class Slow(Counter):
        def step(self, action):
            time.sleep(0.03)  # This is the simulator's slow step.
            return super().step(action)

    with SafeSubprocVecEnv([Counter, Counter, Slow, Counter]) as venv, pytest.warns(match="gain little.*environment 2"):
        PPO("MlpPolicy", venv, n_steps=64, n_epochs=1).learn(1024, CrashCallback())
