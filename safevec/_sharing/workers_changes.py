"""Warns if an environment changes data that SB3's ``make_vec_env`` would let it share with the others and the trainer.

Here each worker has a copy. So all environments would take the same number from a counter, and draw the same numbers
from a generator. ``trainers_changes.py`` watches the other direction.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from safevec._replay.state import snapshot
from safevec._sharing.data_watch import Captured, DataWatch, names_to_show
from safevec._sharing.late_modules import LateModules
from safevec._sharing.reach import Reach
from safevec._system.imports import when_imported
from safevec._worker.layers import layers_of
from safevec._worker.monitored import MonitoredFactory


class WorkersChanges:
    """Watches one environment. It is made just before the build. An error of a look is passed over."""

    def __init__(self, factory: MonitoredFactory, warn_once: Callable[[str, str], None]) -> None:
        self._warn_once = warn_once
        self._watches: dict[int, DataWatch] = {}  # These go by the id of the factory or the class.
        self._late_modules = LateModules()
        self._watch(factory)
        with suppress(Exception):
            reach = Reach(factory)
            for cls in reach.env_classes:
                self._watch(cls)
            for module, name in reach.entry_points:
                when_imported(module, partial(self._watch_in_module, name))

    def note_built(self, env: Any) -> None:
        """Warn of what the build has changed, and watch the classes that only the build has shown."""
        for layer in layers_of(env):
            self._watch(type(layer))
        with suppress(Exception):
            self.look()

    def _watch_in_module(self, name: str, module: ModuleType) -> None:
        self._watch(getattr(module, name, None))

    def _watch(self, holder: Any) -> None:
        if id(holder) not in self._watches and not snapshot.is_stock(holder):
            with suppress(Exception):
                watch = DataWatch(Captured(holder))
                self._watches[id(holder)] = watch
                self._late_modules.leave_out(watch.modules)

    def pass_over_changes(self) -> None:
        """Stop watching what a call has just changed, since a call is the right way to send a new value."""
        self._take_changes()

    def _take_changes(self) -> list[str]:
        names = [name for watch in self._watches.values() for name in watch.take_changes()]
        return names + self._late_modules.take_changes()

    def look(self) -> None:
        """Warn of what has changed since the last look."""
        names = names_to_show(self._take_changes())
        if names:
            self._warn_once(
                "data that DummyVecEnv shares",
                f"environment 0 has changed {names}. SB3's make_vec_env would let the trainer and the other "
                "environments see this, but safevec's runs them in workers, each with a copy of its own. Read an "
                "environment with get_attr, take a rank from env_context().index, and draw from self.np_random. If "
                "nothing else reads this data, pass vec_env_cls=SafeSubprocVecEnv, which turns this warning off.",
            )
