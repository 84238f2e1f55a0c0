"""A training script that survives its own death. Kill it at any moment, start it again, and it goes on exactly.

python examples/preempted.py          # After a kill, run the same command.
safevec run examples/preempted.py     # This starts it again by itself after a crash.
"""

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecNormalize

from safevec import RunCheckpoint, make_vec_env

if __name__ == "__main__":
    torch.set_num_threads(1)
    venv = VecNormalize(make_vec_env("CartPole-v1", n_envs=4, seed=0, monitor_dir="preempted/episodes"))
    judge = VecNormalize(make_vec_env("CartPole-v1", n_envs=1, seed=100), training=False)
    evaluation = EvalCallback(judge, eval_freq=1000, log_path="preempted")
    model = PPO("MlpPolicy", venv, n_steps=256, seed=0, device="cpu")
    model.learn(20_000, callback=[evaluation, RunCheckpoint("preempted/run", every_seconds=2)])
    model.save("preempted/model")
    print(f"mean return {evaluation.last_mean_reward:.0f}")
