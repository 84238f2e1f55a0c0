"""``safevec demo``: PPO learns CartPole while its workers segfault, and then while the learner does."""

import argparse
import functools
import logging
import subprocess
import sys
import tempfile
from typing import Any

import psutil
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy

from safevec import RunCheckpoint, make_vec_env
from safevec._cli.demo_env import Segfaults
from safevec._reports.exit_codes import name_of_exit

_STEPS_BETWEEN_SEGFAULTS = 12_000
_STEPS_OF_THE_SHORT_RUN = 6_000
_LEARNED = 195  # Random actions score about 22, and 500 is the most.


class _ToCurrentStderr(logging.Handler):
    """The progress bar replaces ``sys.stderr``, to keep what is written above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print the record."""
        print(f"\n{record.getMessage()}", file=sys.stderr)


def _learn(
    steps: int, seed: int, interval: int | None, progress_bar: bool = False, callbacks: Any = None, **options: Any
) -> tuple[PPO, int]:
    """Return a trained model and the number of crashes. A worker segfaults about once in ``interval`` steps."""
    torch.set_num_threads(1)  # More would only slow a network this small.
    wrapping: dict[str, Any] = {}
    if interval is not None:
        wrapping = {"wrapper_class": Segfaults, "wrapper_kwargs": {"interval": interval, "seed": seed}}
    venv: Any = make_vec_env("CartPole-v1", n_envs=8, seed=seed, vec_env_kwargs=options, **wrapping)
    with venv:
        model = PPO("MlpPolicy", venv, n_steps=128, batch_size=256, learning_rate=1e-3, seed=seed, device="cpu")
        model.learn(steps, callbacks, progress_bar=progress_bar)
    return model, len(venv.crashes)


def train(steps: int, seed: int, faults: bool, progress_bar: bool = False) -> tuple[float, int]:
    """Train, and return the mean return of 20 evaluation episodes, and the number of crashes in training."""
    model, crashes = _learn(steps, seed, _STEPS_BETWEEN_SEGFAULTS if faults else None, progress_bar)
    judge: Any = make_vec_env("CartPole-v1", n_envs=4, seed=seed + 1000, vec_env_kwargs={"n_workers": 1})
    with judge:
        score: Any = evaluate_policy(model, judge, n_eval_episodes=20)[0]
    return float(score), crashes


def undo_crashes(steps: int, seed: int) -> tuple[bool, int]:
    """Return whether a run through resumed crashes ends with a calm one's weights, and how many there were."""
    faulty, crashes = _learn(steps, seed, _STEPS_BETWEEN_SEGFAULTS // 10, on_crash="resume")
    return _has_calm_weights(faulty, steps, seed), crashes


@functools.cache
def _calm_model(steps: int, seed: int) -> PPO:
    return _learn(steps, seed, None, n_workers=1)[0]


def _has_calm_weights(model: PPO, steps: int, seed: int) -> bool:
    return all(map(torch.equal, model.policy.parameters(), _calm_model(steps, seed).policy.parameters()))


class _KillsTheLearner(BaseCallback):
    """Ends its own process, with no chance to clean up, once ``steps`` are reached."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self._steps = steps

    def _on_step(self) -> bool:
        if self.num_timesteps >= self._steps:
            psutil.Process().kill()
        return True


def _learn_until_killed(steps: int, seed: int, folder: str) -> None:
    callbacks = [RunCheckpoint(folder, every_steps=1000), _KillsTheLearner(steps * 3 // 5)]
    _learn(steps, seed, None, callbacks=callbacks, n_workers=1)


def outlive_the_learner(steps: int, seed: int) -> bool:
    """Return whether a run whose learner is killed, and which is started again, ends with a calm one's weights."""
    with tempfile.TemporaryDirectory() as folder:
        code = f"import sys, {__name__} as demo; demo._learn_until_killed({steps}, {seed}, sys.argv[1])"
        killed = subprocess.run([sys.executable, "-c", code, folder], check=False)
        print(f"The learner's process has ended by {name_of_exit(killed.returncode)}. Starting the same run again.")
        model, _ = _learn(steps, seed, None, callbacks=RunCheckpoint(folder), n_workers=1)
    return _has_calm_weights(model, steps, seed)


def _verdict(same: bool) -> str:
    return f"The weights are {'the same, bit for bit' if same else 'NOT the same'}."


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if the policy has learned, and no fault has changed the weights."""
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
        steps = min(arguments.steps, _STEPS_OF_THE_SHORT_RUN)
        undone, crashes = undo_crashes(steps, arguments.seed)
        print(f"Segfaults undone: {crashes}. {_verdict(undone)}")
        print("\nNow the same short run with RunCheckpoint. This time the learner itself is killed.", flush=True)
        logger.setLevel(logging.WARNING)
        outlived = outlive_the_learner(steps, arguments.seed)
        print(_verdict(outlived))
        same = undone and outlived
    return int(score < _LEARNED or not same)
