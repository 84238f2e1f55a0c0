"""Saves and restores one of a run's vector environments, with SB3's wrappers around it."""

from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv

from safevec._adapters import sb3_wrappers
from safevec._adapters.sb3 import SafeSubprocVecEnv
from safevec._adapters.single import SafeEnv
from safevec._replay import outputs
from safevec._replay.state.plain_data import Checksums
from safevec._replay.state.restoring import Restorer
from safevec._replay.state.snapshot import GENERATOR
from safevec._replay.state.tracker import Tracker
from safevec._training.attributes import Attributes, Saved
from safevec._worker.layers import all_layers

_NOT_A_WRAPPERS_OWN = (
    *("observation_space", "action_space", "class_attributes", "metadata", "reset_infos"),
    *("results_writer", "t_start"),  # These two of ``VecMonitor``'s come back with its file.
)


class SavedEnvironments:
    """``title`` is what a warning calls the vector environment."""

    def __init__(self, venv: Any, title: str) -> None:
        self._title = title
        self._base = venv.unwrapped
        self._wrappers = sb3_wrappers.wrappers_of(venv)
        self.is_ours = isinstance(self._base, SafeSubprocVecEnv)
        # A callback may have changed a setting such as ``training``, and a wrapper that we do not know has its own
        # state.
        self._attributes = [
            Attributes(wrapper, type(wrapper).__name__, {*_NOT_A_WRAPPERS_OWN, *sb3_wrappers.known_state_of(wrapper)})
            for wrapper in self._wrappers
        ]
        self._local = list(map(_saver_of, self._base.envs)) if isinstance(self._base, DummyVecEnv) else []

    def describe(self) -> dict[str, str]:
        """Return what must be the same for a checkpoint to be of this run."""
        base = self._base
        described = {
            "number of environments": str(base.num_envs),
            "wrappers": ", ".join(type(wrapper).__name__ for wrapper in self._wrappers) or "(none)",
        }
        if self.is_ours:
            described["environment"] = ", ".join(dict.fromkeys(each.name for each in base._engine.descriptions))
        return {
            **described,
            "observation shapes": _shapes(base.observation_space),
            "actions": _shapes(base.action_space),
        }

    def save(self) -> Saved:
        """Return the state. An evaluation environment that has not been reset yet has none of its own."""
        has_state = self.is_ours and not self._base._steps.never_reset()
        return {
            "state": self._base.state_dict() if has_state else None,
            "local": [each.save() for each in self._local],
            "next_seeds": self._base._seeds,
            "wrappers": sb3_wrappers.states_of(self._wrappers),
            "wrapper_attributes": [each.save() for each in self._attributes],
        }

    def restore(self, saved: Saved) -> list[str]:
        """Put the state back. Return the names of what could not be."""
        lost = []
        if self.is_ours and saved["state"] is not None:
            self._base.load_state_dict(saved["state"])
        for local, own in zip(self._local, saved["local"], strict=False):
            lost += local.restore(own)
        if not (self.is_ours or self._local) or len(self._local) != len(saved["local"]):
            lost.append(f"{self._title} (a {type(self._base).__name__}), with the rows of any Monitor inside it")
        self._base._seeds = saved["next_seeds"]
        if not sb3_wrappers.restore_states(self._wrappers, saved["wrappers"]):
            return [*lost, f"the wrappers of {self._title}, which are others now"]
        for attributes, own in zip(self._attributes, saved["wrapper_attributes"], strict=True):
            lost += attributes.restore(own)
        return lost


def _shapes(space: Any) -> str:
    """Describe a space in words that do not change from one version of Gymnasium to the next."""
    if hasattr(space, "items"):
        return "{" + ", ".join(f"{key}: {_shapes(part)}" for key, part in space.items()) + "}"
    return f"{type(space).__name__}({getattr(space, 'n', getattr(space, 'nvec', space.shape))})"


def _saver_of(env: Any) -> "_SavedSafeEnv | _SavedPlainEnv":
    """Return what saves one environment of a ``DummyVecEnv``."""
    return _SavedSafeEnv(env) if isinstance(env.unwrapped, SafeEnv) else _SavedPlainEnv(env)


def _saved_files(env: Any) -> Saved:
    """Return the ``Monitor`` files. The other parts stay empty where a kind of environment has no use for them."""
    return {"files": outputs.read_files_of(all_layers(env)), "entries": [], "lost": [], "state": None}


class _SavedSafeEnv:
    """Saves a ``SafeEnv``, which has a state of its own, and the ``Monitor`` around it."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._safe_env = env.unwrapped

    def save(self) -> Saved:
        """Return the state. An environment that has not been reset yet has none."""
        has_state = not self._safe_env._engine.steps.never_reset()
        return {**_saved_files(self._env), "state": self._safe_env.state_dict() if has_state else None}

    def restore(self, saved: Saved) -> list[str]:
        """Put the state back. Return the names of what could not be."""
        if saved["state"] is not None:
            self._safe_env.load_state_dict(saved["state"])
        outputs.restore_files_of(all_layers(self._env), saved["files"])
        return saved["lost"]


class _SavedPlainEnv:
    """Saves an environment that runs in the trainer.

    It gets back what outlives a reset, which is all that an evaluation needs.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._tracker = Tracker(env, Checksums())
        self._tracker.set_baseline(self._tracker.look_with_code(thoroughly=True))

    def save(self) -> Saved:
        """Return the ``Monitor`` files, and how the environment differs from what the script made."""
        values = self._tracker.look(thoroughly=True)
        changes = self._tracker.changes(values)
        lost = self._tracker.lost_by_a_checkpoint(changes, values)
        return {**_saved_files(self._env), "entries": list(map(tuple, changes.entries)), "lost": lost}

    def restore(self, saved: Saved) -> list[str]:
        """Put the state back. Return the names of what could not be."""
        restorer = Restorer(self._tracker, ports=(), restarts=0)
        was_used = any(role != GENERATOR for _, role, _, _ in saved["entries"])
        if was_used:
            with outputs.recording_no_video(self._env):
                self._env.reset()  # Whatever the first reset sets up, such as a connection, must be its own.
        restorer.put(saved["entries"])
        outputs.restore_files_of(all_layers(self._env), saved["files"])
        return [*saved["lost"], *restorer.not_carried]
