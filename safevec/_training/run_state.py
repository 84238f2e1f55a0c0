"""All that an SB3 run consists of, and the order in which it is brought back.

That takes two stages. The learner comes back when ``learn`` begins, since SB3's loop reads its count of steps. All else
waits until the first rollout is about to start, which is the moment at which it was saved. By then the other callbacks
have done whatever they do at the start of training, such as setting a counter to zero, and that is overwritten.
"""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.vec_env import VecEnv

from safevec._errors import BadValueError
from safevec._training.attributes import Attributes, Saved
from safevec._training.environments import SavedEnvironments
from safevec._training.learner import SavedLearner
from safevec._warnings import warn

_CONTENT = "run.pickle"
_NOT_A_CALLBACKS_OWN = ("locals", "globals", "verbose")

# These are the moments at which a checkpoint is taken. The words belong to the format.
BETWEEN_UPDATES = "between updates"
AT_THE_END = "at the end"
AT_AN_EARLY_STOP = "at an early stop"


def callbacks_in(callback: BaseCallback) -> Iterator[BaseCallback]:
    """Yield a callback, and all that it holds."""
    yield callback
    for name, value in vars(callback).items():
        for held in value if isinstance(value, list | tuple) else [value]:
            if isinstance(held, BaseCallback) and (name.startswith("callback") or held.parent is callback):
                yield from callbacks_in(held)


class Surroundings:
    """The environments and the user's callbacks. This is made once all callbacks have seen training start."""

    def __init__(self, training: SavedEnvironments, model: Any, root: BaseCallback) -> None:
        self._callbacks: dict[str, Attributes] = {}
        self._envs = {"the training environment": training}
        seen = [model.env.unwrapped]
        for callback in filter(_is_users, callbacks_in(root)):
            title = type(callback).__name__
            while title in self._callbacks:
                title += "'"
            self._callbacks[title] = Attributes(callback, title, _NOT_A_CALLBACKS_OWN)
            for name, value in vars(callback).items():
                if isinstance(value, VecEnv) and value.unwrapped not in seen:
                    seen.append(value.unwrapped)
                    self._envs[f"{title}.{name}"] = SavedEnvironments(value, f"{title}.{name}")

    def save(self) -> Saved:
        """Return the state of each, by its title."""
        return {
            "callbacks": {title: each.save() for title, each in self._callbacks.items()},
            "envs": {title: each.save() for title, each in self._envs.items()},
        }

    def restore(self, saved: Saved) -> tuple[list[str], list[str]]:
        """Put the states back. Return the names of what could not be, and of what the script has changed."""
        lost = []
        changed = []
        their_titles = self._match(saved["callbacks"])
        for title, envs in self._envs.items():
            owner, dot, name = title.partition(".")
            their_title = f"{their_titles.get(owner)}.{name}" if dot else title
            if their_title in saved["envs"]:
                try:
                    lost += envs.restore(saved["envs"][their_title])
                except BadValueError:  # An evaluation environment may have been exchanged for another.
                    if title == "the training environment":
                        raise
                    changed.append(title)
        for title, attributes in self._callbacks.items():
            if title in their_titles:
                own = saved["callbacks"][their_titles[title]]
                changed += attributes.full_names(attributes.changed_by_script(own))
                lost += attributes.restore(own)
        return lost, changed

    def _match(self, saved: dict[str, Saved]) -> dict[str, str]:
        """Pair each callback with a saved one of its class. Those whose parameters differ least are paired first."""
        pairs = [
            (len(attributes.changed_by_script(own)), title != theirs, title, theirs)
            for title, attributes in self._callbacks.items()
            for theirs, own in saved.items()
            if title.rstrip("'") == theirs.rstrip("'")
        ]
        matched: dict[str, str] = {}
        for _, _, title, theirs in sorted(pairs):
            if title not in matched and theirs not in matched.values():
                matched[title] = theirs
        return matched


def _is_users(callback: BaseCallback) -> bool:
    is_ours = type(callback).__module__.partition(".")[0] == "safevec"
    return not is_ours and not isinstance(callback, ProgressBarCallback) and type(callback).__name__ != "CallbackList"


class RunState:
    """Saves and restores one call of ``learn``."""

    def __init__(self, model: Any, root: BaseCallback) -> None:
        self._model = model
        self._root = root
        self._learner = SavedLearner(model)
        self._training = SavedEnvironments(model.env, "the training environment")
        self._surroundings: Surroundings | None = None
        self._waiting: Saved | None = None  # The second stage has yet to restore this.
        self._lost: list[str] = []

    def describe(self) -> dict[str, str]:
        """Return what must be the same for a checkpoint to be of this run."""
        return {**self._learner.describe(), **self._training.describe()}

    def require_fit(self, path: Path, theirs: dict[str, str]) -> None:
        """Raise an error if a checkpoint is of another run."""
        for name, own in self.describe().items():
            if theirs.get(name, own) != own:
                raise BadValueError(
                    f"{path} is of another run: it has the {name} {theirs[name]}, and this run has {own}. "
                    "Give this run another folder. The checkpoint is left as it is."
                )

    def write(self, archive: zipfile.ZipFile, moment: str) -> None:
        """Fill a checkpoint."""
        assert self._surroundings is not None
        saved = {"moment": moment, "learner": self._learner.write(archive), **self._surroundings.save()}
        archive.writestr(_CONTENT, pickle.dumps(saved, 5))

    def begin_restoring(self, path: Path) -> None:
        """Do the first stage."""
        with zipfile.ZipFile(path) as archive:
            saved = pickle.loads(archive.read(_CONTENT))
            self._lost = self._learner.read(archive, saved["learner"])
        self._waiting = saved

    def finish_starting(self, is_in_rollout: bool) -> None:
        """Do the second stage, if a checkpoint was loaded. Only the first call does anything."""
        if self._surroundings is not None:
            return
        self._surroundings = Surroundings(self._training, self._model, self._root)
        saved = self._waiting
        self._waiting = None
        if saved is None:
            return
        lost, changed = self._surroundings.restore(saved)
        self._learner.restore_attributes(saved["learner"])
        can_go_on = self._training.is_ours and saved["envs"]["the training environment"]["state"] is not None
        if is_in_rollout and not (can_go_on and saved["moment"] != AT_AN_EARLY_STOP):
            _start_episodes_anew(self._model)
            why = "the run had been stopped in mid-rollout" if can_go_on else "that takes a SafeSubprocVecEnv"
            lost.append(f"the episodes that were under way, which start anew ({why})")
        self._learner.restore_random_state(saved["learner"], had_drawn_noise=saved["moment"] == BETWEEN_UPDATES)
        _warn(self._lost + lost, self._learner.changed_by_script(saved["learner"]) + changed)


def _start_episodes_anew(model: Any) -> None:
    model._last_obs = model.env.reset()
    model._last_episode_starts = np.ones(model.n_envs, bool)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        model._last_original_obs = normalizer.get_original_obs()
    if hasattr(getattr(model, "replay_buffer", None), "truncate_last_trajectory"):
        model.replay_buffer.truncate_last_trajectory()  # HER must not take the new episodes for the rest of the old.


def _warn(lost: list[str], changed: list[str]) -> None:
    if changed:
        warn(f"the script has changed {', '.join(changed)} since the checkpoint. The run goes on with the new values.")
    if lost:
        warn(
            "the run goes on, but perhaps not exactly as it would have. This could not be brought back: "
            f"{'; '.join(dict.fromkeys(lost))}."
        )
