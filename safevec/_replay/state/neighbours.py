"""Warns if environments in one worker hold the same data, and change it.

Under the stock classes each environment has a process, and so a copy, of its own. Packed ones are not given copies,
since a captured model or data set would then fill the memory that packing is meant to save.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import gymnasium

from safevec._inheritance.own_modules import own_modules
from safevec._inheritance.values import CACHE_NAME
from safevec._replay.recording import Path
from safevec._replay.state.plain_data import Checksums
from safevec._replay.state.snapshot import DATA, GENERATOR, Values
from safevec._replay.state.tracker import Tracker, may_be_shared
from safevec._worker.loop import Serve

_MOST_SHOWN = 5


class Neighbours:
    """Watches what a worker's first environment shares with the second.

    It looks when the second has been built, and after 1, 2, 4, 8 steps and so on, which costs a long run nothing.
    """

    def __init__(self, envs: range, warn_once: Callable[[str, str], None]) -> None:
        self._envs = envs
        self._warn_once = warn_once
        self._first: Tracker | None = None
        self._first_values: Values = {}
        self._checksums: dict[Path, int] = {}  # Each shared value had this before the second environment was built.
        self._steps = 0
        self._next_look = 1

    def note_built(self, local_index: int, env: Any) -> None:
        """Look at an environment that has just been built."""
        with suppress(Exception):  # An environment that cannot be looked into must still run.
            if local_index == 0 and len(self._envs) > 1:
                self._first = Tracker(env, Checksums())
                self._first_values = self._first.look()
                self._first.set_baseline(self._first_values)
            elif local_index == 1:
                self._checksums = _shared(self._first_values, Tracker(env, Checksums()).look())
                self._first_values = {}
                self._look()

    def watching(self, step: Serve) -> Serve:
        """Return a function that serves steps as this one does, and looks now and then."""

        def step_and_look(request: int, local_indices: Sequence[int]) -> None:
            step(request, local_indices)
            self._steps += 1
            if self._steps == self._next_look:
                self._next_look *= 2
                with suppress(Exception):
                    self._look()

        return step_and_look if self._checksums else step

    def _look(self) -> None:
        if self._first is None or not self._checksums:
            return
        values = self._first.look()
        changed = [path for path, old in self._checksums.items() if path in values and values[path].checksum != old]
        names = [name for name in map(self._first.name_of, changed) if not CACHE_NAME.search(name)]
        if names:
            self._checksums = {}
            self._warn_once(
                "neighbours",
                f"environments {self._envs[0]} and {self._envs[1]} run in one worker and share data that has changed: "
                f"{', '.join(names[:_MOST_SHOWN])}. Their results may therefore depend on n_workers. Give each "
                "environment a copy of its own, as with copy.deepcopy in the factory, or leave out n_workers.",
            )


def _shared(first: Values, second: Values) -> dict[Path, int]:
    """Return the checksums of the first environment's data that the second can reach too."""
    seconds_ids = {id(found.value) for found in second.values() if may_be_shared(found)}
    users_modules = {"__main__", "__mp_main__", *own_modules()}
    checksums = {}
    for path, found in first.items():
        way = [first[path[:length]].value for length in range(2, len(path) + 1)]
        if found.role not in (DATA, GENERATOR) or seconds_ids.isdisjoint(map(id, way)):
            continue
        if any(isinstance(each, gymnasium.Space) for each in way):  # Seeding a shared space changes no result.
            continue
        homes = {_module_at(key, value) for key, value in zip(path[1:], way, strict=True)} - {None}
        # A class or a module often holds a dict as a cache, or a value that is made on first use.
        may_be_filled_later = found.value is None or found.value is False or isinstance(found.value, dict)
        if not homes or (homes <= users_modules and not may_be_filled_later):
            checksums[path] = found.checksum
    return checksums


def _module_at(key: Any, value: Any) -> str | None:
    """Return the name of the module that one step of a path leads into, if it leaves the environment's own data."""
    if key == "__globals__":
        return value.get("__name__")
    return value.__module__ if key in ("__class__", "__base__") else None
