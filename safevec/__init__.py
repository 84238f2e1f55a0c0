"""Fast vector environments that survive crashing simulators."""

# Every name loads on first use: workers import this package too, and must stay free of torch.
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from safevec._adapters.callback import CrashCallback
    from safevec._adapters.gymnasium import SafeVectorEnv
    from safevec._adapters.gymnasium_rollouts import Rollout
    from safevec._adapters.make_vec_env import make_vec_env
    from safevec._adapters.parallel import SafeParallelVecEnv
    from safevec._adapters.pool import EpisodePool
    from safevec._adapters.sb3 import SafeSubprocVecEnv
    from safevec._adapters.single import SafeEnv
    from safevec._errors import SafeVecError
    from safevec._pool.results import Episode, TaskFailure
    from safevec._reports.report import CrashLoopError, CrashReport
    from safevec._reports.stats import EnvStats
    from safevec._training.async_rollouts import with_async_rollouts
    from safevec._training.run_checkpoint import RunCheckpoint
    from safevec._worker.context import EnvContext, env_context

__version__ = "0.1.0"

__all__ = [
    "CrashCallback",
    "CrashLoopError",
    "CrashReport",
    "EnvContext",
    "EnvStats",
    "Episode",
    "EpisodePool",
    "Rollout",
    "RunCheckpoint",
    "SafeEnv",
    "SafeParallelVecEnv",
    "SafeSubprocVecEnv",
    "SafeVecError",
    "SafeVectorEnv",
    "TaskFailure",
    "env_context",
    "make_vec_env",
    "with_async_rollouts",
]
_NEED_SB3 = ("CrashCallback", "RunCheckpoint", "SafeSubprocVecEnv", "make_vec_env", "with_async_rollouts")

_HOMES = {
    "CrashCallback": "_adapters.callback",
    "CrashLoopError": "_reports.report",
    "CrashReport": "_reports.report",
    "EnvContext": "_worker.context",
    "EnvStats": "_reports.stats",
    "Episode": "_pool.results",
    "TaskFailure": "_pool.results",
    "EpisodePool": "_adapters.pool",
    "Rollout": "_adapters.gymnasium_rollouts",
    "RunCheckpoint": "_training.run_checkpoint",
    "SafeEnv": "_adapters.single",
    "SafeParallelVecEnv": "_adapters.parallel",
    "SafeSubprocVecEnv": "_adapters.sb3",
    "SafeVecError": "_errors",
    "SafeVectorEnv": "_adapters.gymnasium",
    "env_context": "_worker.context",
    "make_vec_env": "_adapters.make_vec_env",
    "with_async_rollouts": "_training.async_rollouts",
}

# Pickles of version 1 name the module where each class then lay. These are the ones that have moved.
_FORMER_HOMES = {
    "_doors": (),
    "_doors.callback": ("CrashCallback",),
    "_doors.gymnasium": ("SafeVectorEnv",),
    "_doors.make_vec_env": ("make_vec_env",),
    "_doors.pool": ("EpisodePool",),
    "_doors.sb3": ("SafeSubprocVecEnv",),
    "_worker.episode": ("Episode",),
    "_engine": (),
    "_engine.report": ("CrashLoopError", "CrashReport"),
}


class _FormerHome(ModuleType):
    """Stands in ``sys.modules`` for a module that an old pickle names."""

    def __getattr__(self, name: str) -> object:
        if name not in _FORMER_HOMES[self.__name__.removeprefix("safevec.")]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(sys.modules["safevec"], name)


sys.modules.update({f"safevec.{home}": _FormerHome(f"safevec.{home}") for home in _FORMER_HOMES})

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.
    if "stable_baselines3" not in sys.modules and find_spec("stable_baselines3") is None:
        __all__ = [name for name in __all__ if name not in _NEED_SB3]  # So ``from safevec import *`` still works.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'safevec' has no attribute {name!r}")
        value = getattr(import_module(f"safevec.{_HOMES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
