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
_STEPS_OF_THE_SHORT_RUN = 6_000
_LEARNED = 195  # random actions score about 22, and 500 is the most


class _ToCurrentStderr(logging.Handler):
    """The progress bar replaces ``sys.stderr``, to keep what is written above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"\n{record.getMessage()}", file=sys.stderr)


def _learn(steps: int, seed: int, interval: int | None, progress_bar: bool = False, **options: Any) -> tuple[PPO, int]:
    """And the number of crashes. A worker segfaults about once in ``interval`` steps."""
    torch.set_num_threads(1)  # more only slow a network this small
    wrapping: dict[str, Any] = {}
    if interval is not None:
        wrapping = {"wrapper_class": Segfaults, "wrapper_kwargs": {"interval": interval, "seed": seed}}
    venv: Any = make_vec_env("CartPole-v1", n_envs=8, seed=seed, vec_env_kwargs=options, **wrapping)
    with venv:
        model = PPO("MlpPolicy", venv, n_steps=128, batch_size=256, learning_rate=1e-3, seed=seed, device="cpu")
        model.learn(steps, progress_bar=progress_bar)
    return model, len(venv.crashes)


def train(steps: int, seed: int, faults: bool, progress_bar: bool = False) -> tuple[float, int]:
    """The mean return of 20 evaluation episodes, and the number of crashes in training."""
    model, crashes = _learn(steps, seed, _STEPS_BETWEEN_SEGFAULTS if faults else None, progress_bar)
    judge: Any = make_vec_env("CartPole-v1", n_envs=4, seed=seed + 1000, vec_env_kwargs={"n_workers": 1})
    with judge:
        score: Any = evaluate_policy(model, judge, n_eval_episodes=20)[0]
    return float(score), crashes


def undo_crashes(steps: int, seed: int) -> tuple[bool, int]:
    """Whether a run through resumed crashes ends with the weights of one with none, and the number of crashes."""
    faulty, crashes = _learn(steps, seed, _STEPS_BETWEEN_SEGFAULTS // 10, on_crash="resume")
    clean, _ = _learn(steps, seed, None, n_workers=1)
    return all(map(torch.equal, faulty.policy.parameters(), clean.policy.parameters())), crashes


def run(arguments: argparse.Namespace) -> int:
    faults = not arguments.no_faults
    same = True
    logger = logging.getLogger("safevec")
    print("Training PPO on 8 CartPoles" + (", whose workers really segfault now and then." if faults else "."))
    logger.addHandler(_ToCurrentStderr())
    score, crashes = train(arguments.steps, arguments.seed, faults, progress_bar=True)
    print(f"\nCrashes survived: {crashes}. Mean return: {score:.0f} of 500 (random actions score about 22).")
    if score < _LEARNED:
        print("That is not clearly learned. Try more --steps.")
    if faults:
        print("\nEach of those cost an episode. Now a short run with on_crash='resume', beside one with no fault.")
        logger.setLevel(logging.ERROR)
        same, crashes = undo_crashes(min(arguments.steps, _STEPS_OF_THE_SHORT_RUN), arguments.seed)
        print(f"Segfaults undone: {crashes}. The weights are {'the same, bit for bit' if same else 'NOT the same'}.")
    return int(score < _LEARNED or not same)
