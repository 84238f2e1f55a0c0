"""``safevec demo``: PPO learns CartPole while its workers segfault."""

import argparse
import logging
import sys
from typing import Any

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

from safevec import make_vec_env
from safevec._cli.demo_env import Segfaults

_STEPS_BETWEEN_SEGFAULTS = 12_000
_LEARNED = 195  # random actions score about 22, and 500 is the most


class _ToCurrentStderr(logging.Handler):
    """The progress bar replaces ``sys.stderr``, to keep what is written above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"\n{record.getMessage()}", file=sys.stderr)


def train(steps: int, seed: int, faults: bool, progress_bar: bool = False) -> tuple[float, int]:
    """The mean return of 20 evaluation episodes, and the number of crashes in training."""
    torch.set_num_threads(1)  # more only slow a network this small
    wrapping: dict[str, Any] = {}
    if faults:
        wrapping = {"wrapper_class": Segfaults, "wrapper_kwargs": {"interval": _STEPS_BETWEEN_SEGFAULTS, "seed": seed}}
    venv: Any = make_vec_env("CartPole-v1", n_envs=8, seed=seed, **wrapping)
    with venv:
        model = PPO("MlpPolicy", venv, n_steps=128, batch_size=256, learning_rate=1e-3, seed=seed, device="cpu")
        model.learn(steps, progress_bar=progress_bar)
    judge: Any = make_vec_env("CartPole-v1", n_envs=4, seed=seed + 1000, vec_env_kwargs={"n_workers": 1})
    with judge:
        score: Any = evaluate_policy(model, judge, n_eval_episodes=20)[0]
    return float(score), len(venv.crashes)


def run(arguments: argparse.Namespace) -> int:
    faults = not arguments.no_faults
    print("Training PPO on 8 CartPoles" + (", whose workers really segfault now and then." if faults else "."))
    logging.getLogger("safevec").addHandler(_ToCurrentStderr())
    score, crashes = train(arguments.steps, arguments.seed, faults, progress_bar=True)
    print(f"\nCrashes survived: {crashes}. Mean return: {score:.0f} of 500 (random actions score about 22).")
    if score < _LEARNED:
        print("That is not clearly learned. Try more --steps.")
    return int(score < _LEARNED)
