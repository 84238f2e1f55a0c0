"""Warns if the environments in one worker share data or the global generators, and change them.

Under the stock classes each environment has a process, and so a copy, of its own. Packed ones are not given copies,
since a captured model or data set would then fill the memory that packing is meant to save.
"""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from safevec._inheritance.carried import global_generators
from safevec._inheritance.carried.absl_flags import flags_in_use
from safevec._inheritance.carried.gin_bindings import bindings_in_use
from safevec._inheritance.logs.handlers import all_loggers, key_of
from safevec._inheritance.lost.comparison import Scope
from safevec._inheritance.lost.process_settings import process_settings
from safevec._inheritance.own_modules import own_modules
from safevec._inheritance.values import summary_of
from safevec._sharing.data_watch import Captured, DataWatch, names_to_show
from safevec._sharing.late_modules import LateModules
from safevec._sharing.process_files import watch_files_named_by_process
from safevec._worker.layers import innermost


class Neighbours:
    """Watches a worker's first two environments, the first two of each class, and what the factories do to the process.

    It looks after the first, the second and the last factory, and now and then while the environments run. One that
    cannot be looked into must still run, so an error of a look is passed over.
    """

    def __init__(self, warn_once: Callable[[str, str], None]) -> None:
        self._warn_once = warn_once
        self._envs = range(0)
        self._scope = Scope()
        self._second_factory: DataWatch | None = None
        self._first_env: DataWatch | None = None
        self._by_class: dict[type, list[tuple[int, Any]]] = {}  # Each environment comes with its local index.
        self._other_pairs: dict[tuple[int, int], DataWatch] = {}  # These go by the two local indices.
        self._late_modules: LateModules | None = None
        self._first_surroundings: dict[str, str] = {}
        self._first_metadata: Any = None  # An environment that has none of its own has the dict of ``gymnasium.Env``.
        self._generators: dict[str, Any] = {}  # These are the global generators' states after the build.

    def note_factories(
        self, envs: range, factories: Sequence[Callable[[], Any]], running: Callable[[], int], scope: Scope
    ) -> None:
        """Look at the factories of these environments, before any has run.

        ``running`` gives a local index, and ``scope`` has the values of libraries that the user's code may change.
        """
        self._envs = envs
        self._scope = scope
        if len(envs) > 1:
            self._late_modules = LateModules()
            watch_files_named_by_process(running, self._warn_of_a_file)
            with suppress(Exception):
                self._second_factory = DataWatch(Captured(factories[1]), before_any_build=True)

    def note_built(self, local_index: int, env: Any) -> None:
        """Look at an environment that has just been built."""
        # A later factory's new module may serve its task alone. It is left out before the next look can find it.
        comes_before_a_look = local_index in (1, len(self._envs) - 1)
        if comes_before_a_look and self._late_modules is not None:
            self._late_modules.leave_out(own_modules())
        with suppress(Exception):
            if local_index == 0 and self._second_factory is not None:
                watch = self._second_factory
                self._second_factory = None
                self._warn_of_data(watch.take_changes())
                self._first_metadata = getattr(env, "metadata", None)
                self._first_surroundings = self._surroundings()
                self._first_env = DataWatch(env)
                self._watch_what_the_first_factory_imported(self._first_env)
            elif local_index == 1 and self._first_env is not None:
                self._look_at_surroundings(local_index)
                self._first_env.keep_only_what_is_shared_with(env)
                self._look_at_data()
            elif local_index == len(self._envs) - 1:  # A list of several tasks often has each of them twice in a row.
                self._look_at_surroundings(local_index)
            self._pair_by_class(local_index, env)

    def note_ready(self) -> None:
        """Note that all environments have been built."""
        self._generators = global_generators.save()

    def look(self) -> None:
        """Warn of what has changed while the environments ran."""
        self._look_at_generators()
        self._look_at_data()

    def release(self) -> None:
        """Let go of the environments, so that the files which they hold are closed with them."""
        self._first_env = None
        self._second_factory = None
        self._by_class = {}
        self._other_pairs = {}
        self._late_modules = None

    def _pair_by_class(self, local_index: int, env: Any) -> None:
        """Watch the second environment of a class, since a task may share data that the first two do not have."""
        alike = self._by_class.setdefault(type(innermost(env)), [])
        alike.append((local_index, env))
        if len(alike) == 2 and local_index > 1:
            first_index, first = alike[0]
            watch = DataWatch(env)
            watch.keep_only_what_is_shared_with(first)
            self._other_pairs[first_index, local_index] = watch

    def _watch_what_the_first_factory_imported(self, first_env: DataWatch) -> None:
        """Watch those of the user's modules too, unless the first environment's watch reaches them."""
        if self._late_modules is not None:
            self._late_modules.leave_out(first_env.modules)
            self._late_modules.watch_new_modules()

    def _surroundings(self) -> dict[str, str]:
        """Return all that a later factory may change for the first environment, by what a warning calls it."""
        return {**_state_of_the_process(self._scope), "the dict `metadata`": str(self._first_metadata)}

    def _look_at_surroundings(self, local_index: int) -> None:
        now = self._surroundings()
        changed = [name for name, first in self._first_surroundings.items() if now.get(name) != first]
        for name in changed:
            del self._first_surroundings[name]
        if changed:
            shared = f"{', '.join(changed)}, which a later factory has changed"
            self._warn(shared, "Give each environment its own, as an argument or by its name", (0, local_index))

    def _look_at_generators(self) -> None:
        if global_generators.drawn_from_since(self._generators):
            self._warn("the global random generators, such as np.random, and use them", "Draw from self.np_random")

    def _look_at_data(self) -> None:
        names = [] if self._first_env is None else self._first_env.take_changes()
        if self._late_modules is not None:
            names += self._late_modules.take_changes()
        self._warn_of_data(names)
        for pair, watch in self._other_pairs.items():
            self._warn_of_data(watch.take_changes(), pair)

    def _warn_of_data(self, names: list[str], pair: tuple[int, int] = (0, 1)) -> None:
        if shown := names_to_show(names):
            advice = "Give each environment a copy of its own, as with copy.deepcopy in the factory"
            self._warn(f"data that has changed: {shown}", advice, pair)

    def _warn_of_a_file(self, path: str) -> None:
        self._warn_once(
            "a file with the process id",
            f"environments in one worker have the same process id and name, and so several of them write to {path}, "
            "where they may overwrite each other's data. Put env_context().index in its name, or leave out n_workers.",
        )

    def _warn(self, shared: str, advice: str, pair: tuple[int, int] = (0, 1)) -> None:
        first, second = (self._envs[local_index] for local_index in pair)
        self._warn_once(
            shared,
            f"environments {first} and {second} run in one worker and share {shared}. Their results may therefore "
            f"depend on n_workers. {advice}, or leave out n_workers.",
        )


def _state_of_the_process(scope: Scope) -> dict[str, str]:
    """Return what a process has only once, and a factory may set, by what a warning calls it."""
    found = {"the working directory": os.getcwd(), "sys.stdout": str(id(sys.stdout))}
    found.update({f"the variable {name}": text for name, text in os.environ.items()})
    found.update({f"`{name}`": str(value) for name, value in scope.librarys_values().items()})
    settings = {f"the flag --{name}": value for name, value in flags_in_use().items()}
    for scope_and_name, bindings in bindings_in_use().items():
        configurable = "/".join(filter(None, scope_and_name))
        settings.update({f"the gin binding {configurable}.{name}": value for name, value in bindings.items()})
    found.update({name: summary_of(value, scope.own.__contains__) for name, value in settings.items()})
    found["np.seterr"] = str(np.geterr())
    found.update(process_settings())
    for logger in all_loggers():
        found[f"the level of the logger {logger.name!r}"] = str(logger.level)
        if handlers := [key_of(each) for each in logger.handlers if type(each).__name__ != "NullHandler"]:
            found[f"the handlers of the logger {logger.name!r}"] = str(sorted(handlers))
    return found
