"""Makes a fresh process resemble the trainer, before any factory runs."""

import importlib
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from safevec._inheritance.carried import global_generators
from safevec._inheritance.carried.main_module import TrainersMain, answer_for_the_script
from safevec._inheritance.carried.registry import install_registry, registered_modules
from safevec._inheritance.logs.forwarding import Forwarder
from safevec._inheritance.logs.handlers import Handlers, Known
from safevec._inheritance.logs.levels import LoggerState, keep_states_through_imports
from safevec._inheritance.lost.late_imports import watch_late_imports
from safevec._inheritance.own_modules import is_own
from safevec._inheritance.rerun import helper_rerun, own_settings
from safevec._inheritance.rerun.confinement import RerunContext, WarnOnce, is_rerunning
from safevec._inheritance.rerun.native_writers import announce_native_writes
from safevec._inheritance.rerun.top_level import keeping_surroundings, run_top_level, run_whole
from safevec._inheritance.source.statements import TopLevel
from safevec._inheritance.source.syntax import package_of
from safevec._system.imports import before_import, find_in_files, surrounding_imports, when_imported
from safevec._system.memory.shared_file import SharedFile
from safevec._transport.codec import decode
from safevec._transport.messages import Factories, Setup


class Inheritance(NamedTuple):
    """What a worker gets of the trainer, as the trainer was at construction."""

    rerun: TopLevel | dict[str, str] | None  # A dict tells ``multiprocess`` how to run the whole script.
    imports: list[str]  # The script imports these only for their effect.
    registry: bytes
    settings: bytes  # This is an encoded list of functions.
    module_files: dict[str, str]
    imports_before: dict[str, list[str]]  # For a learner's package, this has what the script imported before it.
    log_handlers: Handlers
    logging_is_configured: bool = False  # The script's top level has called ``basicConfig``, and does not run again.
    known_to_trainer: Known = Known()
    helpers: Mapping[str, TopLevel] = {}  # The script imports these modules of the user's, and no environment does.
    main: TrainersMain = TrainersMain()
    logger_states: Mapping[str, LoggerState] = {}
    process_settings: Mapping[str, str] | None = None  # Without these, a worker compares none of its own.

    def plain(self) -> dict[str, Any]:
        """Return what a recording keeps."""
        plain = self._replace(log_handlers={})._asdict()
        if isinstance(self.rerun, TopLevel):
            plain["rerun"] = self.rerun.plain()
        plain["helpers"] = {name: top_level.plain() for name, top_level in self.helpers.items()}
        for name in ("logging_is_configured", "known_to_trainer", "main", "logger_states", "process_settings"):
            del plain[name]  # A replay has no trainer to take its records and warnings.
        return plain

    @classmethod
    def read(cls, plain: Any) -> "Inheritance":
        """Undo ``plain``. A recording of version 1 has a tuple."""
        if not isinstance(plain, dict):
            first_fields = dict(zip(cls._fields, plain, strict=False))
            plain = {**first_fields, "imports_before": {}, "log_handlers": {}}
        found = cls(**plain)
        script = TopLevel.read(found.rerun) if isinstance(found.rerun, tuple) else found.rerun
        helpers = {name: TopLevel.read(top_level) for name, top_level in found.helpers.items()}
        return found._replace(rerun=script, helpers=helpers)


def set_up(setup: Setup, post: Callable[[Any], None], warn_once: WarnOnce) -> None:
    """Do all that a spare can do too. ``post`` sends the trainer a log record."""
    inheritance: Inheritance = setup.inheritance
    # Importing a module registers once more the ids that came along from the trainer.
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
    if setup.seed is not None:
        global_generators.seed_now_and_torch_later(setup.seed)  # This is first, so that any seeding of the user's wins.
    if setup.run_began is not None:
        announce_native_writes()
    find_in_files(inheritance.module_files)
    is_first_worker = setup.run_began is None
    context = RerunContext(inheritance.known_to_trainer.pid, is_first_worker, warn_once)
    helper_rerun.begin(inheritance.helpers, context)
    forward = partial(Forwarder, trainers=inheritance.log_handlers, known=inheritance.known_to_trainer, post=post)
    when_imported("logging", lambda logging: forward(logging).install(inheritance.logging_is_configured))
    if inheritance.rerun is None:  # Isaac Gym, for one, refuses to load after torch.
        for learner, earlier in inheritance.imports_before.items():
            before_import(learner, partial(_import_each, earlier))
    with _sparing_files(setup, warn_once):
        _apply_settings(inheritance)
    if isinstance(inheritance.rerun, TopLevel):
        run_top_level(inheritance.rerun, context)
    elif inheritance.rerun is not None:
        run_whole(inheritance.rerun)
    for name in setup.early_imports:
        with suppress(Exception):  # If the build needs this module, it will meet the same error, and report it.
            _import_for_the_factories(name, setup, warn_once)


def load_factories(
    factories: Factories, arrays: SharedFile | list[bytes], setup: Setup, warn_once: WarnOnce
) -> list[Callable[[], Any]]:
    """Import what the factories need, in the script's order, and unpickle them.

    Their large arrays stay in a file that all workers share, until a worker writes to one. A recording has them as a
    list.
    """
    inheritance: Inheritance = setup.inheritance
    for name in factories.imports:
        _import_for_the_factories(name, setup, warn_once)
    helper_rerun.end()
    if isinstance(arrays, list):
        buffers: list[Any] = list(map(bytearray, arrays))
    elif factories.arrays:
        memory = memoryview(arrays.map_private(max(span.stop for span in factories.arrays)))
        buffers = [memory[span] for span in factories.arrays]
    else:
        buffers = []
    with _sparing_files(setup, warn_once):
        script_objects = install_registry(inheritance.registry)
        answer_for_the_script(script_objects, inheritance.main, warn_once)
        loaded = pickle.loads(factories.pickled, buffers=buffers)
        _apply_settings(inheritance)
    imported_later = _what_a_factory_may_import_again(inheritance)
    keep_states_through_imports(imported_later, inheritance.logger_states)
    if inheritance.process_settings is not None:  # The trainer sends none if its settings are not to be compared.
        watch_late_imports(imported_later, warn_once)
    return loaded


def _what_a_factory_may_import_again(inheritance: Inheritance) -> set[str]:
    """Return the user's modules and the packages of entry points, if the trainer has imported them."""
    packages = map(package_of, registered_modules())
    return {*inheritance.module_files, *packages} & inheritance.known_to_trainer.modules


def sparing_files_in_imports(setup: Setup, warn_once: WarnOnce) -> AbstractContextManager[None]:
    """At a restart, protect files from the user's modules that a factory imports, as through an entry point."""
    if setup.run_began is None:
        return nullcontext()
    return surrounding_imports(lambda path: _sparing_files(setup, warn_once) if is_own(path) else nullcontext())


def _import_for_the_factories(name: str, setup: Setup, warn_once: WarnOnce) -> None:
    inheritance: Inheritance = setup.inheritance
    # A module that is imported for its effect may have run the script's preparations, which are done. A helper's own
    # statements see to that.
    if name in inheritance.imports and name not in inheritance.helpers:
        with _sparing_files(setup, warn_once, always=True), keeping_surroundings(dict(os.environ)):
            importlib.import_module(name)
    else:
        with _sparing_files(setup, warn_once):
            importlib.import_module(name)


def _import_each(names: Iterable[str]) -> None:
    for name in names:
        with suppress(Exception):  # If the build needs this module, it will meet the same error, and report it.
            importlib.import_module(name)


def _apply_settings(inheritance: Inheritance) -> None:
    """This is done before the imports, which may read the settings, and after them, since they may change some."""
    for setting in decode(inheritance.settings)[0]:
        setting()
    own_settings.restore_log_levels()


def _sparing_files(setup: Setup, warn_once: WarnOnce, always: bool = False) -> AbstractContextManager[None]:
    """In the middle of training, a module's top level must not clear a folder as it did at the start."""
    is_first_worker = setup.run_began is None
    if is_first_worker and not always:
        return nullcontext()
    from safevec._inheritance.rerun.file_guard import protecting_files

    return protecting_files(warn_once, is_first_worker, is_rerunning)


def for_another_time(inheritance: Inheritance, python: str) -> Inheritance:
    """Return a recording's inheritance without what is gone since, or was compiled for another Python."""
    script = inheritance.rerun
    is_other_python = python != sys.implementation.cache_tag
    is_gone = isinstance(script, dict) and not os.path.exists(script.get("init_main_from_path", "."))
    if is_gone or (isinstance(script, TopLevel) and is_other_python):
        script = None
    files = {name: path for name, path in inheritance.module_files.items() if os.path.exists(path)}
    return inheritance._replace(
        rerun=script, module_files=files, helpers={} if is_other_python else inheritance.helpers
    )
