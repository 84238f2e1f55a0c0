"""A run that is stopped and started again ends as one that was never stopped."""

import functools
import shutil
import signal
import warnings
import zipfile

import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common import logger, monitor, noise
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from safevec import RunCheckpoint, SafeSubprocVecEnv, SafeVecError, make_vec_env, with_async_rollouts
from safevec._training import run_checkpoint
from tests.envs import Goal, Masked
from tests.support import ROOT, assert_same, long
from tests.training.envs import Pictures, cartpole, pendulum

pytestmark = [pytest.mark.usefixtures("one_torch_thread"), pytest.mark.filterwarnings("ignore:Training and eval env")]
ON_POLICY = {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
OFF_POLICY = {"learning_starts": 70, "batch_size": 8, "buffer_size": 80, "train_freq": 4}
TOTAL = 160


class Died(Exception):
    pass


class Curriculum(BaseCallback):
    """Does what users' callbacks do: it counts, draws, and changes the model and the environments."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen
        self.generator = np.random.default_rng(0)

    def _on_training_start(self):
        self.rollouts = 0

    def _on_rollout_start(self):
        self.rollouts += 1
        self.model.gamma *= 0.999
        self.seen.append((self.rollouts, self.generator.random(), np.random.random()))
        if self.rollouts == 2:
            next(self.model.policy.parameters()).requires_grad_(False)
            getattr(self.model, "actor", self.model.policy).optimizer.param_groups[0]["eps"] = 0.1
            if (normalizer := self.model.get_vec_normalize_env()) is not None:
                normalizer.norm_reward = False
        if self.training_env.has_attr("next_level"):
            self.training_env.env_method("next_level")

    def _on_step(self):
        return True


def dying_at(step):
    class Dies(BaseCallback):
        def _on_step(self):
            if self.num_timesteps >= step:
                raise Died
            return True

    return Dies()


def as_a_new_process():
    for folder in run_checkpoint._folders.values():
        folder.unlock()
    run_checkpoint._folders.clear()


@pytest.fixture(autouse=True)
def signals_are_put_back():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)
    as_a_new_process()


def contrib(name):
    return lambda *args, **kwargs: getattr(pytest.importorskip("sb3_contrib"), name)(*args, **kwargs)


def correlated_noise():
    return noise.OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))


def stacked(venv):
    return VecFrameStack(VecNormalize(venv), 2)


# Each has an environment, its vector wrappers, and a function that makes the model.
SETUPS = {
    "PPO": (cartpole, stacked, functools.partial(PPO, "MlpPolicy", learning_rate=lambda left: left / 100, **ON_POLICY)),
    "PPO with sde": (pendulum, VecNormalize, functools.partial(PPO, "MlpPolicy", use_sde=True, **ON_POLICY)),
    "A2C on images": (Pictures, lambda venv: VecFrameStack(venv, 2), functools.partial(A2C, "CnnPolicy")),
    "SAC": (pendulum, VecNormalize, functools.partial(SAC, "MlpPolicy", use_sde=True, **OFF_POLICY)),
    "TD3": (
        pendulum,
        lambda venv: VecNormalize(VecFrameStack(venv, 2)),
        lambda *a, **k: TD3("MlpPolicy", *a, action_noise=correlated_noise(), **OFF_POLICY, **k),
    ),
    "DQN": (cartpole, lambda venv: venv, functools.partial(DQN, "MlpPolicy", target_update_interval=30, **OFF_POLICY)),
    "HER": (
        Goal,
        lambda venv: venv,
        functools.partial(SAC, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, **OFF_POLICY),
    ),
    "MaskablePPO": (Masked, VecNormalize, functools.partial(contrib("MaskablePPO"), "MlpPolicy", **ON_POLICY)),
    "RecurrentPPO": (cartpole, VecNormalize, functools.partial(contrib("RecurrentPPO"), "MlpLstmPolicy", **ON_POLICY)),
}


def train(folder, name, *extra, total=TOTAL, saves=True, evaluates_on=None, vec_env_cls=None, **changes):
    """Do what a user's script does. Return all that must be the same in the end."""
    as_a_new_process()
    factory, wrap, make_model = SETUPS[name]
    options = {"vec_env_cls": vec_env_cls} if vec_env_cls else {"vec_env_kwargs": {"n_workers": 1, "spares": 0}}
    venv = wrap(make_vec_env(factory, 2, seed=0, monitor_dir=str(folder), **options))
    seen = []
    callbacks = [Curriculum(seen), *extra]
    if evaluates_on is not None:
        judge = wrap(VecMonitor(evaluates_on([factory]), str(folder / "eval" / "judge")))
        judge.seed(5)
        callbacks.append(EvalCallback(judge, n_eval_episodes=2, eval_freq=20, log_path=folder, verbose=0))
    log = logger.configure(str(folder), ["csv"])
    try:
        model = make_model(venv, **{"seed": 1, "device": "cpu", "policy_kwargs": {"net_arch": [8]}, **changes})
        model.set_logger(log)
        model.learn(total, [*callbacks, *([RunCheckpoint(folder / "run", every_steps=30)] if saves else [])])
    finally:
        log.close()
        venv.close()
        if evaluates_on is not None:
            judge.close()
    result = {
        "weights": [each.detach().numpy() for each in model.policy.parameters()],
        "steps": model.num_timesteps,
        "seen": seen,
        "rows": sorted(monitor.load_results(str(folder))[["r", "l"]].values.tolist()),
        "logged rows": len((folder / "progress.csv").read_text().splitlines()),
    }
    if evaluates_on is not None:
        result["evaluations"] = np.load(folder / "evaluations.npz")["results"]
        result["their rows"] = monitor.load_results(str(folder / "eval"))["r"].tolist()
    return result


def stop_at(step, folder, name, **settings):
    with pytest.raises(Died):
        train(folder, name, dying_at(step), **settings)


@pytest.mark.parametrize(
    ("name", "evaluates_on"),
    [
        ("PPO", functools.partial(SafeSubprocVecEnv, spares=0)),
        ("SAC", DummyVecEnv),
        *(long(name, None) for name in ("PPO with sde", "TD3", "DQN", "HER", "MaskablePPO", "RecurrentPPO")),
        long("A2C on images", DummyVecEnv),
    ],
)
def test_a_run_that_is_stopped_twice_ends_as_one_without_the_callback(name, evaluates_on, tmp_path):
    expected = train(tmp_path / "calm", name, saves=False, evaluates_on=evaluates_on)
    with warnings.catch_warnings(record=True) as caught:
        for step in (50, 140):
            stop_at(step, tmp_path, name, evaluates_on=evaluates_on)
        assert_same(train(tmp_path, name, evaluates_on=evaluates_on), expected)
    assert [str(each.message) for each in caught if each.category is UserWarning and "safevec" in each.filename] == []
    assert len(list((tmp_path / "run").glob("*.zip"))) == 2


@pytest.mark.filterwarnings("ignore:the run goes on")
def test_a_new_callback_does_not_get_the_history_of_another_of_its_class(tmp_path):
    class Counts(BaseCallback):
        def __init__(self, name):
            super().__init__()
            self.name = name

        def _on_step(self):
            return True

    train(tmp_path, "PPO", Counts("old"), vec_env_cls=DummyVecEnv, total=32)
    callbacks = Counts("new"), Counts("old")
    train(tmp_path, "PPO", *callbacks, vec_env_cls=DummyVecEnv, total=64)
    assert [each.n_calls for each in callbacks] == [16, 32]


def test_a_finished_run_trains_no_further_unless_its_total_is_raised(tmp_path):
    finished = train(tmp_path, "PPO with sde", total=64)
    assert_same(train(tmp_path, "PPO with sde", dying_at(0), total=64), finished)
    assert_same(train(tmp_path, "PPO with sde"), train(tmp_path / "calm", "PPO with sde", saves=False))


def test_a_run_that_has_met_its_goal_counts_as_finished(tmp_path):
    finished = train(tmp_path, "DQN", StopTrainingOnMaxEpisodes(3), vec_env_cls=DummyVecEnv)
    assert finished["steps"] < TOTAL
    assert_same(train(tmp_path, "DQN", dying_at(0), vec_env_cls=DummyVecEnv), finished)


def test_with_another_vector_class_the_learner_goes_on_and_what_is_lost_is_named_once(tmp_path):
    class Writes(BaseCallback):
        def _on_step(self):
            self.lines = (line for line in "ab")
            self.network = torch.nn.Identity()
            return True

    with pytest.raises(Died):
        train(tmp_path, "HER", Writes(), dying_at(100), vec_env_cls=DummyVecEnv)
    with pytest.warns(match=r"Writes\.lines; Writes\.network; the episodes that were under way") as caught:
        result = train(tmp_path, "HER", Writes(), vec_env_cls=DummyVecEnv)
    assert len([each for each in caught if each.category is UserWarning and "safevec" in each.filename]) == 1
    assert [rollout for rollout, _, _ in result["seen"]] == list(range(1, 21)) and len(result["rows"]) >= 24


@pytest.mark.filterwarnings("ignore:the run goes on")
@pytest.mark.parametrize("size", [40, 400])
def test_changed_hyperparameters_win_and_the_buffer_keeps_its_latest_rows(size, tmp_path):
    class Looks(BaseCallback):
        def _on_rollout_start(self):
            buffer = self.model.replay_buffer
            order = np.roll(np.arange(buffer.size()), -buffer.pos)
            looks.append((self.num_timesteps, self.model.tau, buffer.observations[order].copy()))

        def _on_step(self):
            return True

    looks = []
    train(tmp_path, "DQN", Looks(), vec_env_cls=DummyVecEnv, total=104)
    shutil.move(tmp_path / "run" / "checkpoint-000004.zip", tmp_path / "last")
    steps, _, saved = looks[-1]
    looks = []
    with pytest.warns(match="has changed buffer_size, tau since"):
        train(tmp_path, "DQN", Looks(), vec_env_cls=DummyVecEnv, buffer_size=size, tau=0.5)
    assert looks[0][:2] == (steps, 0.5)
    assert_same(looks[0][2], saved[-min(size // 2, len(saved)) + 1 :])


@pytest.mark.filterwarnings("ignore:the run goes on")
def test_a_damaged_checkpoint_is_passed_over_and_one_of_another_run_is_refused(tmp_path):
    dummy = functools.partial(train, tmp_path, vec_env_cls=DummyVecEnv)
    dummy("PPO", total=64)
    older, newer = sorted((tmp_path / "run").glob("*.zip"))
    for name, changes, words in [
        ("DQN", {}, "the algorithm PPO, and this run has DQN"),
        ("PPO", {"policy_kwargs": {"net_arch": [9]}}, r"Linear\(8x8, 8\).* this run has .*Linear\(9x8, 9\)"),
    ]:
        with pytest.raises(SafeVecError, match=words):
            dummy(name, **changes)
    assert sorted((tmp_path / "run").glob("*.zip")) == [older, newer]
    content = bytearray(newer.read_bytes())
    content[len(content) // 2] ^= 1
    newer.write_bytes(content)
    with pytest.warns(match="is damaged"):
        assert len(dummy("PPO", total=64)["seen"]) == 2
    assert older.exists()
    assert newer.with_suffix(".damaged").exists()
    with zipfile.ZipFile(tmp_path / "run" / "checkpoint-000099.zip", "w") as archive:
        archive.writestr("about.json", '{"format": "safevec run", "version": 2}')
    with pytest.raises(SafeVecError, match="Upgrade safevec"):
        dummy("PPO")


@pytest.mark.linux
def test_a_full_disk_loses_nothing(tmp_path):
    class FillsTheDisk(BaseCallback):
        def _on_step(self):
            if self.num_timesteps == 40:
                (tmp_path / "run" / "unfinished.tmp").symlink_to("/dev/full")
            return True

    with pytest.warns(match="no checkpoint could be written .*No space left"):
        train(tmp_path, "PPO", FillsTheDisk(), vec_env_cls=DummyVecEnv, total=96)
    assert [path.name for path in sorted((tmp_path / "run").glob("*.zip"))] == [
        f"checkpoint-00000{n}.zip" for n in "12"
    ]


def test_only_the_first_learn_loads_and_two_trainers_cannot_share_a_folder(tmp_path):
    model = PPO("MlpPolicy", DummyVecEnv([cartpole]), **ON_POLICY)
    callbacks = [RunCheckpoint(tmp_path)]
    model.learn(32, callbacks)
    model.learn(32, callbacks, reset_num_timesteps=False)
    assert (model.num_timesteps, model._n_updates) == (64, 4)
    model.learn(16, callbacks)
    assert (model.num_timesteps, model._n_updates, len(callbacks)) == (16, 5, 1)
    other_trainer = run_checkpoint.RunFolder(tmp_path)
    other_trainer.lock()
    with pytest.raises(SafeVecError, match="another trainer is using"):
        model.learn(16, callbacks)
    other_trainer.unlock()


@pytest.mark.posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_schedulers_signal_saves_calls_the_users_handler_and_exits(name, tmp_path):
    number = getattr(signal, name)
    heard = []
    before = signal.signal(number, lambda *_: heard.append(len(list(tmp_path.glob("*.zip")))))
    model = PPO("MlpPolicy", DummyVecEnv([cartpole]), **ON_POLICY)

    class Signals(BaseCallback):
        def _on_step(self):
            signal.raise_signal(number)
            return True

    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            model.learn(160, [Signals(), RunCheckpoint(tmp_path)])
        assert (heard, model.num_timesteps) == ([1], 16)
        with pytest.raises(Died):
            model.learn(160, [RunCheckpoint(tmp_path), dying_at(0)])
        signal.raise_signal(number)  # No learner is left to save anything, so this must not be held back.
        assert heard == [1, 1]
    finally:
        signal.signal(number, before)


def test_a_run_with_async_rollouts_goes_on(tmp_path, monkeypatch):
    monkeypatch.setitem(
        SETUPS, "own pace", (cartpole, stacked, functools.partial(with_async_rollouts(PPO), "MlpPolicy", **ON_POLICY))
    )
    stop_at(100, tmp_path, "own pace")
    result = train(tmp_path, "own pace")
    assert [rollout for rollout, _, _ in result["seen"]] == [1, 2, 3, 4, 5]
    assert TOTAL - 30 < sum(length for _, length in result["rows"]) <= TOTAL


@pytest.mark.skipif(np.__version__ < "2", reason="the sample's arrays were pickled by numpy 2")
def test_a_checkpoint_of_version_1_goes_on(tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(ROOT / "tests" / "released" / "run-v1.zip", tmp_path / "run" / "checkpoint-000001.zip")
    with make_vec_env("CartPole-v1", 2, seed=0, vec_env_kwargs={"n_workers": 1}) as venv:
        model = DQN("MlpPolicy", venv, seed=1, policy_kwargs={"net_arch": [8]}, **OFF_POLICY)
        model.learn(88, RunCheckpoint(tmp_path / "run"))
    with zipfile.ZipFile(tmp_path / "run" / "checkpoint-000001.zip") as archive, archive.open("networks.pt") as file:
        saved = torch.load(file)["states"]["policy"]
    assert (model.num_timesteps, model._n_updates, model.replay_buffer.full) == (88, 3, True)
    assert torch.equal(model.q_net_target.q_net[0].weight, saved["q_net_target.q_net.0.weight"])
