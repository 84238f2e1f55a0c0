"""All that a worker gets of the trainer, apart from the factories."""

import types
from collections.abc import Collection

from safevec._inheritance.absl_flags import absl_settings
from safevec._inheritance.gin_bindings import gin_settings
from safevec._inheritance.lost_settings import LostSettings
from safevec._inheritance.modules import checked_modules, module_setting
from safevec._inheritance.registry import encode_registry
from safevec._inheritance.script import plan_script
from safevec._inheritance.settings import log_handlers, standard_settings
from safevec._system.modules import own_modules
from safevec._transport.codec import encode
from safevec._transport.messages import Inheritance


def capture(
    rerun_main: bool | str, inherit: Collection[str | types.ModuleType], same_machine: bool
) -> tuple[Inheritance, LostSettings]:
    inherited, plan, own = checked_modules(inherit), plan_script(rerun_main), own_modules()
    settings = [
        *standard_settings(),
        *absl_settings(),
        *gin_settings(),
        *(module_setting(name, own) for name in inherited),
    ]
    files = own if same_machine else {}
    inheritance = Inheritance(plan.rerun, plan.imports, encode_registry(), encode(settings), files, log_handlers())
    return inheritance, LostSettings(() if rerun_main is False else own, plan.lost, inherited)
