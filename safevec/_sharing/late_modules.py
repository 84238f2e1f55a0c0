"""Finds changes in the user's modules that a factory, a ``reset`` or a ``step`` imports.

An import inside a function leaves no trace in the environment, so a ``DataWatch`` of the environment may miss them.
"""

import sys
from collections.abc import Iterable

from safevec._inheritance.own_modules import own_modules
from safevec._sharing.data_watch import Captured, DataWatch


class LateModules:
    """Watches each of the user's modules that is imported after this is made, from the first look that finds it."""

    def __init__(self) -> None:
        self._known = set(own_modules())
        self._watches: list[DataWatch] = []

    def leave_out(self, modules: Iterable[str]) -> None:
        """Start no watch for these modules."""
        self._known.update(modules)

    def take_changes(self) -> list[str]:
        """Return the names of the values that have changed, and watch the modules that are new."""
        names = [name for watch in self._watches for name in watch.take_changes()]
        self.watch_new_modules()
        return names

    def watch_new_modules(self) -> None:
        """Start to watch the modules that have been imported since the last look."""
        for module in sorted(own_modules()):
            if module not in self._known:
                self._known.add(module)
                watch = DataWatch(Captured(sys.modules[module]))
                self._watches.append(watch)
                self.leave_out(watch.modules)
