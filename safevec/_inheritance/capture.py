"""Gathers all that a worker gets of the trainer, apart from the factories."""

import types
from collections.abc import Collection
from typing import NamedTuple

from safevec._inheritance.apply import Inheritance
from safevec._inheritance.carried.absl_flags import absl_settings
from safevec._inheritance.carried.gin_bindings import gin_settings
from safevec._inheritance.carried.main_module import describe_main
from safevec._inheritance.carried.modules import checked_modules, module_setting
from safevec._inheritance.carried.registry import encode_registry, registered_modules
from safevec._inheritance.carried.settings import standard_settings
from safevec._inheritance.factories import PickledFactories
from safevec._inheritance.logs.appending import make_open_texts_append, make_trainers_logs_append
from safevec._inheritance.logs.handlers import known_to_trainer, trainers_handlers
from safevec._inheritance.logs.levels import level_settings, logger_states
from safevec._inheritance.lost.copied_code import warn_of_copied_code
from safevec._inheritance.lost.lost_settings import LostSettings
from safevec._inheritance.lost.process_settings import process_settings
from safevec._inheritance.lost.seeding import SeedCheck
from safevec._inheritance.own_modules import own_modules
from safevec._inheritance.plan import plan_script
from safevec._transport.codec import encode


class Captured(NamedTuple):
    """What was gathered in the trainer."""

    inheritance: Inheritance
    lost_settings: LostSettings  # This finds out which settings the workers still lack.
    seed_check: SeedCheck
    imports: list[str]  # Workers import these beside what their factories need.
    import_order: list[str]


def capture(
    rerun_main: bool | str, inherit: Collection[str | types.ModuleType], factories: PickledFactories, same_machine: bool
) -> Captured:
    """Gather it all, and warn of what the copies of the script's code will lack."""
    inherited = checked_modules(inherit)
    needed = [*factories.imports(), *inherited, *registered_modules()]
    plan = plan_script(rerun_main, needed, factories.copied_classes)
    registry = encode_registry()
    warn_of_copied_code(factories.take_functions(), registry, plan.from_the_rerun)
    make_trainers_logs_append()
    if plan.rerun is not None or plan.helpers:
        make_open_texts_append()
    own = own_modules()
    settings = [*standard_settings(), *level_settings(), *absl_settings(), *gin_settings()]
    settings += [module_setting(name, own) for name in inherited]
    inheritance = Inheritance(
        rerun=plan.rerun,
        imports=plan.imports,
        registry=registry.encoded,
        settings=encode(settings),
        module_files=own if same_machine else {},
        imports_before=plan.imports_before,
        log_handlers=trainers_handlers(same_machine),
        logging_is_configured=plan.configures_logging and plan.rerun is None,
        known_to_trainer=known_to_trainer(),
        helpers=plan.helpers,
        main=describe_main(),
        logger_states=logger_states(),
        process_settings=process_settings() if plan.is_checked else None,
    )
    compared = [] if rerun_main is False else list(own)
    meant_to_be_alike = set() if plan.from_the_rerun is None else plan.from_the_rerun.meant_to_be_alike()
    lost_settings = LostSettings(compared, plan.patched, plan.lost, inherited, meant_to_be_alike)
    imports = [*plan.imports, *plan.needed_with_settings]
    return Captured(inheritance, lost_settings, SeedCheck(plan.is_checked), imports, plan.import_order)
