"""Warns if the trainer changes data that environments from SB3's ``make_vec_env`` would see, as a curriculum does.

That function builds them in the trainer's own process. safevec's builds them in workers, which keep what they started
with. ``workers_changes.py`` watches the other direction.
"""

import sys
import time
import types
from collections.abc import Callable
from functools import cached_property

from safevec._inheritance.lost.volatile import as_dotted, volatile_names
from safevec._inheritance.own_modules import own_modules
from safevec._inheritance.source.needed_modules import needed_modules
from safevec._inheritance.source.syntax import lies_in
from safevec._inheritance.source.users_modules import UsersModules, is_own_module
from safevec._inheritance.values import Fingerprints, fingerprints
from safevec._sharing.data_watch import names_to_show
from safevec._sharing.reach import Reach
from safevec._worker.monitored import MonitoredFactory

_PAUSE_PER_LOOK = 500  # The looks thus take a 500th of the time, however much data there is.
_HEAD_START = 10.0  # Counting from so many seconds ago lets a short run be looked at in every step.


class TrainersChanges:
    """Watches what a factory takes to its worker, and the user's modules that it may import there."""

    def __init__(self, factory: MonitoredFactory, warn: Callable[[str], None]) -> None:
        self._is_own = {"__main__", *own_modules()}.__contains__
        self._reach = Reach(factory)
        self._modules = sorted(filter(is_own_module, needed_modules(self._reach.modules, UsersModules())))
        self._warn = warn
        self._first = self._fingerprints()
        self._next_look = time.monotonic() - _HEAD_START
        self._is_look_owed = False
        self._has_warned = False

    def look_now_and_then(self) -> None:
        """Look if there is time to spare for it. This is cheap enough to be called at every step."""
        self._is_look_owed = True
        if time.monotonic() >= self._next_look:
            self.look()

    def look_if_owed(self) -> None:
        """Look if there has been a step since the last look."""
        if self._is_look_owed:
            self.look()

    def look(self) -> None:
        """Warn, once, if something has changed."""
        self._is_look_owed = False
        if self._has_warned:
            return
        began = time.monotonic()
        now = self._fingerprints()
        self._next_look += _PAUSE_PER_LOOK * (time.monotonic() - began)
        # Texts are compared, since a NaN differs from itself.
        changed = [name for name, first in self._first.items() if str(now.get(name)) != str(first)]
        names = names_to_show(changed) or names_to_show([name for name in now if self._is_a_new_item(name)])
        if names:
            self._has_warned = True
            self._warn(
                f"the trainer has changed {names} since make_vec_env. SB3's function of that name would let "
                "the environments see this, but safevec's runs them in workers, which keep the values from their "
                "start. Send new values with env_method. If you do, or the environments need not see them, pass "
                "vec_env_cls=SafeSubprocVecEnv, which turns this warning off."
            )

    def _is_a_new_item(self, name: str) -> bool:
        """Return whether a dict or a list has gained this value, and is no cache that its module fills."""
        if name in self._first or "[" not in name:
            return False
        return not lies_in(as_dotted(name), self._caches)

    @cached_property
    def _caches(self) -> set[str]:
        return {f"{module}.{name}" for module in self._modules for name in volatile_names(module).caches}

    def _fingerprints(self) -> Fingerprints:
        script = types.ModuleType(sys.modules["__main__"].__name__)  # Under this name, its classes are looked into.
        vars(script).update(self._reach.read())
        found = {name.removeprefix("__main__."): each for name, each in fingerprints(script, self._is_own).items()}
        for name in self._modules:
            if name in sys.modules:
                found.update(fingerprints(sys.modules[name], self._is_own))
        return found
