"""Makes a fresh process resemble the trainer, before any factory runs."""

import importlib
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from safevec._system.imports import find_in_files, when_imported
from safevec._transport.codec import decode
from safevec._transport.messages import ScriptPart, Setup
from safevec._worker import script
from safevec._worker.logs import forward_logs
from safevec._worker.parent import Parent
from safevec._worker.registry import install_registry
from safevec._worker.seeding import seed_globals_and_later_torch


def set_up(setup: Setup, parent: Parent) -> None:
    inheritance = setup.inheritance
    # Importing a module registers once more the ids that came along from the trainer.
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
    if setup.run_began is not None:
        from safevec._worker.copies import keep_copies

        keep_copies(setup.run_began, parent.warn_once)
    if setup.seed is not None:
        seed_globals_and_later_torch(setup.seed)  # first, so that any seeding of the user's wins
    find_in_files(inheritance.module_files)
    when_imported("logging", partial(forward_logs, trainers=inheritance.log_handlers, send=parent.send))
    with sparing_files(setup):
        apply_settings(setup)
    if isinstance(inheritance.rerun, ScriptPart):
        script.run_part(inheritance.rerun, parent.warn_once)
    elif inheritance.rerun is not None:
        script.run_whole(inheritance.rerun)
    with sparing_files(setup, always=bool(inheritance.imports)):
        for name in inheritance.imports:
            importlib.import_module(name)
        for name in setup.early_imports:
            with suppress(Exception):  # the build will meet the same error, and report it
                importlib.import_module(name)
        install_registry(*decode(inheritance.registry)[0])


def apply_settings(setup: Setup) -> None:
    """Once before the imports, which may read them, and once after, since those may have set their own."""
    for setting in decode(setup.inheritance.settings)[0]:
        setting()


def sparing_files(setup: Setup, always: bool = False) -> AbstractContextManager[None]:
    """In the middle of training, a module's top level must not clear a folder as it did at the start."""
    if setup.run_began is None and not always:
        return nullcontext()
    from safevec._system.file_guard import protecting_files

    return protecting_files()
