"""The trainer's half of ``state_dict`` and ``load_state_dict``.

A state holds only what JSON could, so that a default ``torch.load`` opens it. A load retires every worker, and their
successors resume the saved episodes as they would after a crash.
"""

import base64
import io
import json
import pickle
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import gymnasium
import numpy as np

from safevec._errors import BadValueError
from safevec._replay.journal import NotRepeatableError
from safevec._replay.recording import Loaded, Recording
from safevec._replay.resumer import Resumer
from safevec._supervisor.history import Kept, Seeds
from safevec._supervisor.supervisor import Supervisor
from safevec._transport.codec import encode
from safevec._transport.layout import Layout, leaf_space
from safevec._transport.messages import Autoreset
from safevec._transport.requests import slot_of
from safevec._transport.table import Table

FORMAT_VERSION = 2
_FORMAT = "safevec state"
_BOUNDS = ("n", "start", "nvec", "low", "high")  # With its shape and dtype, these tell one space from another.


class _Saved(NamedTuple):
    """One environment in a state. The names of the fields belong to the format."""

    recording: tuple[Any, ...] | None
    why_not: str | None
    results: bytes
    wrapper_state: bytes | None
    replays: list[tuple[Any, bytes]]  # These are the settings, with their keys.
    seeds: tuple[int, int | None]
    new_seeds: int
    was_cut: bool
    episodes: int
    episodes_of_life: int
    snapshot: bytes | None = None


class Checkpoint(NamedTuple):
    """A state that has been read and found to fit."""

    envs: list[_Saved]
    hash_seed: str | None


class Checkpoints:
    """Saves and loads states. ``spaces`` are those of one row's observation and action."""

    def __init__(
        self,
        supervisor: Supervisor,
        resumer: Resumer,
        table: Table,
        autoreset: Autoreset,
        env_names: list[str],
        spaces: tuple[gymnasium.Space, gymnasium.Space],
    ) -> None:
        self._supervisor = supervisor
        self._history = supervisor.history
        self._reporter = supervisor.reporter
        self._counters = supervisor.requests.steps
        self._recoveries = resumer.recoveries
        self._table = table
        self._autoreset = autoreset
        self._env_names = env_names
        self._spaces = spaces

    def _describe(self) -> dict[str, Any]:
        """Return what must be the same at a load. Spaces print differently from one Gymnasium version to the next."""
        plan = self._table.plan
        return {
            "number of environments": len(plan.rows),
            "environments": self._env_names,
            "rows": list(plan.rows),
            "autoreset mode": self._autoreset.value,
            "observations": _shapes(plan.observations, "observations"),
            "actions": _shapes(plan.actions, "actions"),
            "observation bounds": _bounds(self._spaces[0]),
            "action bounds": _bounds(self._spaces[1]),
        }

    # Saving

    def save(self, snapshots: Sequence[bytes | None], with_learner: list[int] | None) -> dict[str, Any]:
        """Return the state of every environment. Nothing may be in flight."""
        saved = [self._save_one(env, snapshot) for env, snapshot in enumerate(snapshots)]
        if unsaved := [(env, each.why_not) for env, each in enumerate(saved) if each.why_not and not each.was_cut]:
            env, why_not = unsaved[0]
            others = f", and so will those of {len(unsaved) - 1} more environments" if len(unsaved) > 1 else ""
            self._reporter.warn(
                f"the episode of environment {env} cannot be saved, since {why_not}. After a load it will be "
                f"truncated{others}."
            )
        described = self._describe()
        content = zlib.compress(pickle.dumps([each._asdict() for each in saved], 5), 1)
        return {
            "format": _FORMAT,
            "version": FORMAT_VERSION,
            "of": described,
            "with_learner": with_learner,
            "hash_seed": self._supervisor.blueprint.hash_seed,
            "checksum": _checksum(described, content),
            "content": base64.b64encode(content).decode(),
        }

    def _save_one(self, env: int, snapshot: bytes | None) -> _Saved:
        recovery = self._recoveries[env]
        history = self._history.envs[env]
        recording = None
        why_not = None
        try:
            recording = recovery.recording().plain()
        except NotRepeatableError as error:
            why_not = str(error)
        return _Saved(
            recording=recording,
            why_not=why_not,
            results=encode(self._latest_results(env)),
            wrapper_state=history.kept.wrapper_state,
            replays=list(history.kept.settings.items()),
            seeds=(history.seeds.base, history.seeds.current),
            new_seeds=history.seeds.replaced,
            was_cut=recovery.was_cut(),
            episodes=history.kept.episode_count,
            episodes_of_life=self._history.episodes_towards_recycling(env),
            snapshot=snapshot,
        )

    def _latest_results(self, env: int) -> list[tuple[Any, float, int, dict[str, Any]]]:
        table = self._table
        envs = np.array([env])
        result_rows = table.result_rows_of(envs, slot_of(self._counters.answered[envs])).tolist()
        return [
            (table.observation(row), table.rewards.item(row), table.flags.item(row), table.info(row))
            for row in result_rows
        ]

    # Loading

    def read(self, state: Any) -> Checkpoint:
        """Check and decode a state. If this raises an error, nothing has changed."""
        if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
            raise BadValueError(f"load_state_dict takes what safevec's state_dict() gave, not {state!r:.80}.")
        try:
            self._require_fit(state)
            content = base64.b64decode(state["content"])
            if state["version"] >= 2 and state["checksum"] != _checksum(state["of"], content):
                raise ValueError("its content does not belong to it")
            envs = [_Saved(**each) for each in _PlainUnpickler(io.BytesIO(zlib.decompress(content))).load()]
            if len(envs) != len(self._recoveries) or not set(state["with_learner"] or ()) <= set(range(len(envs))):
                raise ValueError("its content is of other environments")
        except BadValueError:
            raise
        except (KeyError, TypeError, ValueError, EOFError, zlib.error, pickle.UnpicklingError) as error:
            raise BadValueError(f"this state is cut short or damaged ({error!r}). Load an earlier one.") from None
        return Checkpoint(envs, state.get("hash_seed"))

    def _require_fit(self, state: Mapping[str, Any]) -> None:
        if state["version"] > FORMAT_VERSION:
            raise BadValueError(
                f"this state has format version {state['version']}, and this safevec reads up to version "
                f"{FORMAT_VERSION}. Upgrade safevec."
            )
        for name, own in self._describe().items():
            if state["version"] == 1 and name.endswith("bounds"):
                continue
            if state["of"][name] != own:
                raise BadValueError(
                    f"this state is of other environments: it has the {name} {state['of'][name]!r:.200}, and these "
                    f"have {own!r:.200}. Create them as they were when it was saved; n_workers may differ."
                )

    def load(self, checkpoint: Checkpoint, ticket: int) -> None:
        """Put a checkpoint where the next processes are built from. Signals must be held."""
        if checkpoint.hash_seed is not None:
            self._supervisor.use_hash_seed(checkpoint.hash_seed)
        for env, saved in enumerate(checkpoint.envs):
            base_seed, current_seed = saved.seeds
            kept = Kept(
                settings=dict(saved.replays),
                wrapper_state=self._history.envs[env].kept.wrapper_state,  # This names this run's ``Monitor`` files.
                episode_count=saved.episodes,
                was_loaded=True,
            )
            self._history.load(env, Seeds(base_seed, current_seed, saved.new_seeds), kept, saved.episodes_of_life)
            loaded = Loaded(saved.results, saved.wrapper_state, saved.snapshot)
            recording = None if saved.recording is None else Recording(*saved.recording)
            self._recoveries[env].on_load(loaded, recording, saved.why_not, saved.was_cut, ticket)


class _PlainUnpickler(pickle.Unpickler):
    """Reads the outer pickle of a state, which names no class."""

    def find_class(self, module: str, name: str) -> NoReturn:
        """Refuse, since such content is not ours."""
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def _checksum(described: Any, content: bytes) -> int:
    return zlib.crc32(content, zlib.crc32(json.dumps(described, sort_keys=True).encode()))


def _shapes(layout: Layout, name: str) -> list[str]:
    return [f"{leaf.name(name)} {leaf.shape} {leaf.dtype.name}" for leaf in layout.leaves]


def _bounds(space: gymnasium.Space) -> list[str]:
    parts = [leaf_space(space, leaf) for leaf in Layout(space).leaves if leaf.shape is not None]
    return [f"{name}={_summary(getattr(part, name))}" for part in parts for name in _BOUNDS if hasattr(part, name)]


def _summary(bound: Any) -> str:
    numbers = np.asarray(bound, np.float64).reshape(-1)
    if len(np.unique(numbers)) == 1:
        return f"{numbers[0]:g}"
    return f"{len(numbers)} numbers with checksum {zlib.crc32(numbers.astype('<f8').tobytes())}"
