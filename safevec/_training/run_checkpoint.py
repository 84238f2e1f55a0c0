"""``RunCheckpoint``, which decides when a run is loaded and saved."""

import logging
import math
import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common import callbacks
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from safevec._errors import BadValueError, MisuseError
from safevec._options import PAUSE, whole_number
from safevec._public import public
from safevec._system.host import PROGRESS_FILE
from safevec._training.run_folder import RunFolder
from safevec._training.run_state import AT_AN_EARLY_STOP, AT_THE_END, BETWEEN_UPDATES, RunState, callbacks_in
from safevec._training.stop_signals import StopSignals
from safevec._warnings import warn

_logger = logging.getLogger("safevec")
_folders: dict[Path, RunFolder] = {}  # This process has used these.


class _Hooks(BaseCallback):
    """Tells a run of the moments of one call of ``learn``."""

    def __init__(self, run: "_Run | None" = None) -> None:
        super().__init__()
        self._run = run

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    def _on_training_start(self) -> None:
        self._run = None  # This is a later call, with the same list of callbacks.

    def _on_rollout_start(self) -> None:
        if self._run is not None:
            self._run.before_rollout()

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if self._run is not None:
            self._run.is_in_rollout = False

    def _on_training_end(self) -> None:
        if self._run is not None:
            self._run.at_end()


@public
class RunCheckpoint(_Hooks):
    """Saves a whole SB3 run in a folder. When the same script starts again, ``learn`` goes on from there.

    On SIGTERM or SIGUSR1, it saves before the next rollout, and exits with 128 plus the signal's number. A checkpoint
    holds pickles, so use only a folder that you trust.

    :param folder: is where the checkpoints are kept. Each run needs its own.
    :param every_seconds: is the time from one save to the next, or None to go by steps alone.
    :param every_steps: is the number of timesteps from one save to the next. Whichever interval ends first counts.
    """

    def __init__(
        self, folder: str | os.PathLike, every_seconds: float | None = 600, every_steps: int | None = None
    ) -> None:
        super().__init__()
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise BadValueError(f"folder must be a path, such as 'run', not {folder!r}.")
        self.folder = Path(folder).expanduser().resolve()
        self.every_seconds = PAUSE.check("every_seconds", every_seconds)
        self.every_steps = whole_number(1, None).check("every_steps", every_steps)

    def _on_training_start(self) -> None:
        root = self.locals["callback"]
        if self.parent is not None:
            raise MisuseError(
                f"RunCheckpoint cannot be called by an {type(self.parent).__name__}, which would call it in the middle "
                "of a rollout. Put it beside that one: learn(..., callback=[other, RunCheckpoint(...)])."
            )
        run = _Run(self, root, self.locals["total_timesteps"])
        if isinstance(root, CallbackList):
            # Saving must come before what other callbacks do at a rollout's start, or a load would have it done twice.
            self._run = None
            first = _Hooks(run)
            first.init_callback(self.model)
            others = [each for each in root.callbacks if type(each) is not _Hooks or each._run is not None]
            root.callbacks = [first, *others]  # The hooks of an earlier ``learn`` with this list are dropped.
        else:
            self._run = run


class _Run:
    """One call of ``learn``. Making it takes the folder, and begins to load its checkpoint."""

    def __init__(self, settings: RunCheckpoint, root: BaseCallback, total: int) -> None:
        self._model = settings.model
        self._root = root
        self._total = total
        self._every_seconds = math.inf if settings.every_seconds is None else settings.every_seconds
        self._every_steps = settings.every_steps or math.inf
        self._state = RunState(self._model, root)
        self._was_finished = False
        self.is_in_rollout = False
        self._folder = _folders.setdefault(settings.folder, RunFolder(settings.folder))
        self._folder.lock()
        try:
            self._load()
        except BaseException:
            self._folder.unlock()
            raise
        self._folder.learn_calls += 1
        self._saved_at = time.monotonic()
        self._saved_steps = self._model.num_timesteps
        self._signals = StopSignals(self._model)

    def _load(self) -> None:
        found = self._folder.latest()
        if found is None:
            return
        path, about = found
        self._state.require_fit(path, about["of"])
        if self._folder.learn_calls:
            if about["moment"] == BETWEEN_UPDATES and about["steps"] > self._model.num_timesteps:
                warn(
                    f"{path} has an unfinished run at step {about['steps']:,}, but only a process's first learn loads "
                    "a checkpoint. This call will replace it. To go on from it, stop now and start a new process."
                )
            return
        self._state.begin_restoring(path)
        steps = self._model.num_timesteps
        has_stopped = about["moment"] == AT_AN_EARLY_STOP and self._total <= about["total"]
        self._was_finished = has_stopped or steps >= self._total
        if self._was_finished:
            _logger.warning(f"safevec: the run in {self._folder.path} has finished, after {steps:,} steps")
            # This makes SB3 skip its loop. ``at_end`` then restores the true count.
            self._model.num_timesteps = max(steps, self._total)
        else:
            _logger.warning(f"safevec: going on from step {steps:,} of {self._total:,}, saved in {path}")
        if about["learn_call"] > 1:
            warn(
                f"{path} was saved in the script's call number {about['learn_call']} of learn, and is loaded in the "
                "first. The later calls will train in full again. To go on exactly, call learn once for each folder."
            )

    def before_rollout(self) -> None:
        """Finish the load, or save if it is time to. The model has just been updated, and no step is in flight."""
        self._state.finish_starting(is_in_rollout=True)
        steps = self._model.num_timesteps - self._saved_steps
        is_due = steps >= self._every_steps or time.monotonic() - self._saved_at >= self._every_seconds
        received = self._signals.received
        if steps and (is_due or received):
            self._save(BETWEEN_UPDATES)
        if received:
            self._folder.unlock()
            self._signals.exit(received)
        self.is_in_rollout = True

    def at_end(self) -> None:
        """Save the finished run, and give back the folder and the signals."""
        self._state.finish_starting(is_in_rollout=False)
        if not self._was_finished:
            self._save_at_end()
        self._folder.unlock()
        self._signals.release()
        if self._signals.received:
            self._signals.exit(self._signals.received)

    def _save_at_end(self) -> None:
        if not self.is_in_rollout:
            self._save(AT_THE_END)
        elif any(map(_has_met_its_goal, callbacks_in(self._root))):
            self._save(AT_AN_EARLY_STOP)
        else:
            _logger.warning(
                "safevec: a callback has stopped training in the middle of a rollout, where it cannot be saved. The "
                "next start goes on from the latest checkpoint."
            )

    def _save(self, moment: str) -> None:
        about = {
            "of": self._state.describe(),
            "steps": self._model.num_timesteps,
            "total": self._total,
            "moment": moment,
            "learn_call": self._folder.learn_calls,
        }
        try:
            self._folder.write(about, partial(self._state.write, moment=moment))
        except OSError as error:
            warn(
                f"no checkpoint could be written in {self._folder.path} ({error}). The earlier ones are kept, and "
                "the next start goes on from the latest of them."
            )
        else:
            with suppress(KeyError, OSError):  # ``safevec run`` learns from this file that the script gets on.
                Path(os.environ[PROGRESS_FILE]).touch()
        self._saved_at = time.monotonic()
        self._saved_steps = self._model.num_timesteps


def _has_met_its_goal(callback: BaseCallback) -> bool:
    """Return whether this is one of SB3's own stopping rules, and was in force at the last step."""
    if isinstance(callback, callbacks.StopTrainingOnMaxEpisodes):
        return callback.n_episodes >= callback._total_max_episodes
    rules = (callbacks.StopTrainingOnRewardThreshold, callbacks.StopTrainingOnNoModelImprovement)
    return isinstance(callback, rules) and callback.num_timesteps == callback.model.num_timesteps
