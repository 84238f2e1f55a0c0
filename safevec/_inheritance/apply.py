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

from safevec._inheritance import global_generators, per_process, rerun
from safevec._inheritance.log_forwarding import Forwarder
from safevec._inheritance.logs import Handlers, Known
from safevec._inheritance.registry import install_registry
from safevec._inheritance.rerun import TopLevel, WarnOnce
from safevec._system.imports import before_import, find_in_files, when_imported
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
    unsafe_helpers: Mapping[str, str] = {}  # For each module that is not imported for its settings, this names them.

    def plain(self) -> dict[str, Any]:
        """Return what a recording keeps.

        The values of the script's variables are left out, since they may be secrets.
        """
        script = self.rerun._replace(trainers_values={}).plain() if isinstance(self.rerun, TopLevel) else self.rerun
        plain = {**self._replace(log_handlers={})._asdict(), "rerun": script}
        for name in ("logging_is_configured", "known_to_trainer", "unsafe_helpers"):
            del plain[name]  # A replay has no trainer to take its records and warnings.
        return plain

    @classmethod
    def read(cls, plain: Any) -> "Inheritance":
        """Undo ``plain``. A recording of version 1 has a tuple."""
        found = cls(**plain) if isinstance(plain, dict) else cls._make([*plain, {}, {}, False, Known(), {}])
        return found._replace(rerun=TopLevel.read(found.rerun)) if isinstance(found.rerun, tuple) else found


def set_up(setup: Setup, post: Callable[[Any], None], warn_once: WarnOnce) -> None:
    """Do all that a spare can do too. ``post`` sends the trainer a log record."""
    inheritance: Inheritance = setup.inheritance
    # Importing a module registers once more the ids that came along from the trainer.
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
    if setup.seed is not None:
        global_generators.seed_now_and_torch_later(setup.seed)  # This is first, so that any seeding of the user's wins.
    find_in_files(inheritance.module_files)
    forward = partial(Forwarder, trainers=inheritance.log_handlers, known=inheritance.known_to_trainer, post=post)
    when_imported("logging", lambda logging: forward(logging).install(inheritance.logging_is_configured))
    if inheritance.rerun is None:  # Isaac Gym, for one, refuses to load after torch.
        for learner, earlier in inheritance.imports_before.items():
            before_import(learner, partial(_import_each, earlier))
    with _sparing_files(setup, warn_once):
        _apply_settings(inheritance)
    if isinstance(inheritance.rerun, TopLevel):
        rerun.run_top_level(inheritance.rerun, inheritance.known_to_trainer.pid, warn_once)
    elif inheritance.rerun is not None:
        rerun.run_whole(inheritance.rerun)
    with _sparing_files(setup, warn_once):
        _import_each(setup.early_imports)


def load_factories(
    factories: Factories, arrays: SharedFile | list[bytes], setup: Setup, warn_once: WarnOnce
) -> list[Callable[[], Any]]:
    """Import what the factories need, in the script's order, and unpickle them.

    Their large arrays stay in a file that all workers share, until a worker writes to one. A recording has them as a
    list.
    """
    inheritance: Inheritance = setup.inheritance
    for name in factories.imports:
        if name in inheritance.imports:  # Such a module may have run the script's preparations, which are done.
            with _sparing_files(setup, warn_once, always=True), rerun.keeping_surroundings(dict(os.environ)):
                importlib.import_module(name)
        else:
            with _sparing_files(setup, warn_once):
                importlib.import_module(name)
    if isinstance(arrays, list):
        buffers: list[Any] = list(map(bytearray, arrays))
    elif factories.arrays:
        memory = memoryview(arrays.map_private(max(span.stop for span in factories.arrays)))
        buffers = [memory[span] for span in factories.arrays]
    else:
        buffers = []
    with _sparing_files(setup, warn_once):
        install_registry(inheritance.registry)
        loaded = pickle.loads(factories.pickled, buffers=buffers)
        _apply_settings(inheritance)
    return loaded


def warn_of_missing_helpers(inheritance: Inheritance, warn_once: WarnOnce) -> None:
    """After the build, name the settings of the unsafe helper modules that no environment has imported."""
    if lines := [text for name, text in inheritance.unsafe_helpers.items() if name not in sys.modules]:
        warn_once(
            "helper modules",
            "workers do not see these settings of the trainer's:\n  " + "\n  ".join(lines) + "\nThey do not import "
            "such a module, since its top level also does things that may be harmful to repeat. Make the settings "
            "inside the environment's factory. If they need not see any of it, pass rerun_main=False.",
        )


def _import_each(names: Iterable[str]) -> None:
    for name in names:
        with suppress(Exception):  # If the build needs this module, it will meet the same error, and report it.
            importlib.import_module(name)


def _apply_settings(inheritance: Inheritance) -> None:
    """This is done before the imports, which may read the settings, and after them, since they may change some."""
    for setting in decode(inheritance.settings)[0]:
        setting()
    per_process.restore_log_levels()


def _sparing_files(setup: Setup, warn_once: WarnOnce, always: bool = False) -> AbstractContextManager[None]:
    """In the middle of training, a module's top level must not clear a folder as it did at the start."""
    if setup.run_began is None and not always:
        return nullcontext()
    from safevec._inheritance.file_guard import protecting_files

    return protecting_files(warn_once)


def for_another_time(inheritance: Inheritance, python: str) -> Inheritance:
    """Return a recording's inheritance without what is gone since, or was compiled for another Python."""
    script = inheritance.rerun
    if (isinstance(script, TopLevel) and python != sys.implementation.cache_tag) or (
        isinstance(script, dict) and not os.path.exists(script.get("init_main_from_path", "."))
    ):
        script = None
    files = {name: path for name, path in inheritance.module_files.items() if os.path.exists(path)}
    return inheritance._replace(rerun=script, module_files=files)
