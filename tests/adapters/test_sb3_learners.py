"""Real learners and wrappers, through real crashes."""

import functools
import math
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO, SAC, HerReplayBuffer
from stable_baselines3.common import env_util
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize, VecVideoRecorder
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from safevec import CrashCallback, CrashLoopError, SafeSubprocVecEnv, make_vec_env
from tests.envs import EVERY, Counter, Crashing, Fault, Goal, Masked, Sampler

pytestmark = pytest.mark.usefixtures("one_torch_thread")
SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0}


def crashing(factory, at=9):
    return SafeSubprocVecEnv([lambda: Crashing(factory(), at)] * 2, spares=0)


def test_ppo_learns_the_very_same_weights_as_with_sb3s_own_classes():
    def weights(venv):
        model = PPO("MlpPolicy", venv, **SMALL).learn(256)
        venv.close()
        return torch.nn.utils.parameters_to_vector(model.policy.parameters())

    expected = weights(env_util.make_vec_env("CartPole-v1", 2, seed=0))
    assert torch.equal(weights(make_vec_env("CartPole-v1", 2, seed=0)), expected)
    stock = env_util.make_vec_env("CartPole-v1", 2, 0, vec_env_cls=SafeSubprocVecEnv, vec_env_kwargs={"n_workers": 1})
    assert torch.equal(weights(stock), expected)


def test_make_vec_env_matches_sb3s_without_torch(tmp_path):
    arguments = {
        "n_envs": 2,
        "seed": 3,
        "start_index": 5,
        "env_kwargs": {"length": 4},
        "wrapper_class": gymnasium.wrappers.TimeLimit,
        "wrapper_kwargs": {"max_episode_steps": 9},
        "monitor_kwargs": {"info_keywords": ("steps",)},
    }
    tables = []
    for make in (env_util.make_vec_env, make_vec_env):
        venv = make(Counter, monitor_dir=str(tmp_path / make.__module__), **arguments)
        venv.reset()
        draws = [venv.step(np.zeros(2, int))[0][:, 3].tolist() for _ in range(9)]
        assert venv.env_is_wrapped(Monitor) == [True, True]
        has_torch = venv.env_method("run", lambda: "torch" in sys.modules)
        venv.close()
        files = sorted(path.name for path in (tmp_path / make.__module__).iterdir())
        tables.append(
            (draws, files, load_results(str(tmp_path / make.__module__))[["r", "l", "steps"]].values.tolist())
        )
    assert tables[0] == tables[1]
    assert len(tables[0][2]) == 4
    assert has_torch == [False, False]


def test_monitor_files_keep_their_rows_even_if_the_rebuild_crashes_too(tmp_path):
    def factory():
        env = Monitor(Counter(Fault("kill", "step", 12, (0,))), str(tmp_path / "run"))
        Counter(Fault("abort", "build", envs=(0,), lives=(1,)))
        return env

    with SafeSubprocVecEnv([factory]) as venv:
        venv.reset()
        for _ in range(17):
            venv.step(np.zeros(1, int))
    results = load_results(str(tmp_path))
    assert len(venv.crashes) == 2 and results["l"].tolist() == [5, 5, 5]
    assert results["index"].tolist() == [0, 1, 2]  # sorted by time, the rows are in the order written


def test_ppo_with_dict_observations_normalising_evaluation_and_the_callback(tmp_path):
    space = spaces.Dict({"image": spaces.Box(0, 255, (1, 36, 36), np.uint8), "state": spaces.Box(-1, 1, (3,))})
    with crashing(lambda: Sampler(space)) as venv, crashing(lambda: Monitor(Sampler(space)), at=3) as judge:
        train, judged = (VecNormalize(VecMonitor(each), norm_obs_keys=["state"]) for each in (venv, judge))
        evaluation = EvalCallback(judged, eval_freq=32, n_eval_episodes=4, verbose=0)
        model = PPO("MultiInputPolicy", train, **SMALL)
        model.set_logger(configure(str(tmp_path), ["tensorboard"]))
        model.learn(128, callback=[evaluation, CrashCallback()])
        model.logger.close()
    assert venv.restarts == [2, 2] and judge.crashes and math.isfinite(evaluation.best_mean_reward)
    events = EventAccumulator(str(tmp_path)).Reload()
    last = {name: events.Scalars(f"safevec/{name}")[-1].value for name in ("crashes", "restarts", "recovery_seconds")}
    assert last == {
        "crashes": 4,
        "restarts": 4,
        "recovery_seconds": pytest.approx(sum(each.recovery_seconds for each in venv.crashes)),
    }


@pytest.mark.parametrize(
    ("inner", "outer", "success_rate"),
    [(Monitor, None, 1.0), (None, VecMonitor, 0.75), (Monitor, VecMonitor, 0.75), (None, None, 0.75)],
)
@pytest.mark.filterwarnings("ignore:.*Monitor")
def test_an_evaluation_counts_a_cut_episodes_success_only_if_it_counts_its_return(tmp_path, inner, outer, success_rate):
    def make():
        env = Counter(Fault("abort", "step", 7, envs=(0,)))
        return inner(env) if inner else env

    with SafeSubprocVecEnv([make], spares=0) as venv:
        judged = outer(venv) if outer else venv
        evaluation = EvalCallback(judged, eval_freq=1, n_eval_episodes=4, log_path=str(tmp_path), verbose=0)
        model = PPO("MlpPolicy", judged, **SMALL)
        model.set_logger(configure(None, []))
        evaluation.init_callback(model)
        evaluation.on_step()
        evaluation.on_step()
    with np.load(tmp_path / "evaluations.npz") as saved:
        assert saved["successes"].shape == saved["results"].shape == (2, 4)
        assert saved["successes"].mean(axis=1).tolist() == [success_rate, 1.0]


def test_sac_with_her():
    with crashing(Goal) as venv:
        buffer = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}
        model = SAC("MultiInputPolicy", venv, learning_starts=20, buffer_size=500, batch_size=8, **buffer)
        model.learn(80)
    assert venv.restarts == [2, 2] and model._n_updates > 0
    assert not (model.replay_buffer.dones * (1 - model.replay_buffer.timeouts)).any()  # no false terminal


def test_maskable_ppo_never_takes_an_illegal_action():
    with SafeSubprocVecEnv([functools.partial(Masked, Fault("segfault", "step", 8, lives=(0, 1)))] * 2) as venv:
        MaskablePPO("MlpPolicy", venv, **SMALL).learn(128)
    assert venv.restarts == [0, 2]


def test_vec_monitor_keywords_and_frame_stacks_survive_a_crash_in_the_very_first_step():
    with SafeSubprocVecEnv(
        [functools.partial(Counter, Fault("abort", "step"), Fault("abort", "step", 3, lives=(1,)))] * 2
    ) as venv:
        stacked = VecFrameStack(VecMonitor(venv, info_keywords=("steps", "is_success")), 2)
        stacked.reset()
        infos = [stacked.step(np.zeros(2, int))[3][1] for _ in range(4)]
    assert math.isnan(infos[0]["episode"]["steps"]) and infos[0]["terminal_observation"].shape == (8,)
    assert (infos[3]["episode"]["steps"], infos[3]["episode"]["is_success"]) == (2, False)


def test_a_video_is_recorded_though_every_renderer_crashes(tmp_path):
    factory = functools.partial(
        Counter, Fault("segfault", "render", 3, (0, 1), (0,)), Fault("segfault", "render", 1, (0, 1), (1,))
    )
    with SafeSubprocVecEnv([factory] * 2) as venv, pytest.warns(UserWarning, match="turned off"):
        recorder = VecVideoRecorder(venv, str(tmp_path), lambda step: step == 0, video_length=6)
        recorder.reset()
        for _ in range(8):
            recorder.step(np.zeros(2, int))
    assert [path.stat().st_size > 0 for path in tmp_path.glob("*.mp4")] == [True]


@pytest.mark.long
def test_evaluation_ends_when_every_episode_crashes():
    fault = Fault("abort", "step", 3, (0,), EVERY)
    with (
        SafeSubprocVecEnv([lambda: Monitor(Counter(fault))], max_consecutive_restarts=2) as venv,
        pytest.raises(CrashLoopError),
    ):
        evaluate_policy(PPO("MlpPolicy", venv, **SMALL), venv)
