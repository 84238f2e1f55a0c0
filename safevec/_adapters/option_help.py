"""Shows the options: to a type checker and an editor by the types here, and to ``help()`` by ``with_options``."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from types import ModuleType
from typing import Any, Literal, TypedDict, TypeVar

from safevec._options import Options, Variables

_Class = TypeVar("_Class", bound=type)


class CommonOptions(TypedDict, total=False):
    """Without those that some class takes as a parameter of its own."""

    seed: int | None
    name: str | None
    on_crash: Literal["truncate", "resume"]
    on_nan: Literal["warn", "crash", "ignore"]
    max_consecutive_restarts: int
    restart_on: type | Collection[type] | Callable[[BaseException], bool]
    restart_seed: Callable[[int, int], int | None] | None
    crash_reward: float
    replay_methods: Collection[str]
    crash_log: str | os.PathLike | None
    recordings: str | os.PathLike | None
    step_timeout: float | None
    start_timeout: float | None
    close_timeout: float | None
    recycle_after: int | None
    max_memory: int | None
    spares: int | Literal["auto"]
    start_concurrency: int | None
    base_port: int
    ports_per_env: int
    env_vars: Variables | Callable[[int], Variables] | None
    rerun_main: bool | Literal["auto"]
    inherit: Collection[str | ModuleType]
    backend: Literal["local", "ray"]
    resources: Mapping[str, float] | None


class GymnasiumOptions(CommonOptions, total=False):
    n_workers: int | Literal["auto"] | None


class PoolOptions(CommonOptions, total=False):
    copy: bool


class AllOptions(GymnasiumOptions, PoolOptions, total=False):
    pass


_MEANINGS = {
    "n_workers": 'None for a process for each environment; a number or "auto" packs them.',
    "seed": "of the first reset, plus the index, if that gives none.",
    "rerun_main": "whether workers run your script again.",
    "inherit": "modules whose plain data is copied to the workers.",
    "copy": "False gives views of shared memory, valid until the second step after.",
    "max_consecutive_restarts": "crashes in a row of one environment, before CrashLoopError.",
    "restart_on": "more exceptions that are crashes: types, or a predicate.",
    "crash_reward": "of the step that shows a crash.",
    "restart_seed": "from (index, restarts) to the seed after a crash.",
    "replay_methods": "methods whose latest call is repeated after a restart.",
    "step_timeout": "seconds for one call of one environment.",
    "start_timeout": "seconds for a worker's start, a build or a replay.",
    "close_timeout": "seconds for the environments' own close.",
    "start_concurrency": "how many workers may build at once.",
    "base_port": "where the leases of env_context().port start.",
    "ports_per_env": "how many ports in a row each environment gets.",
    "env_vars": "environment variables, or a function from a worker's index to them.",
    "recycle_after": "episodes after which a worker is replaced.",
    "max_memory": "bytes above which a worker is replaced.",
    "spares": "idle processes that make a restart quick.",
    "crash_log": "a JSON Lines file for the reports.",
    "backend": '"ray" spreads the workers over a cluster.',
    "resources": "on Ray, what each worker needs.",
    "on_crash": '"resume" plays the episode again, so that the learner sees nothing.',
    "recordings": "a folder for files that `safevec reproduce` takes.",
    "on_nan": "what a NaN in an observation or a reward does.",
    "name": 'such as "eval", for reports, logs and warnings.',
}


def with_options(cls: _Class) -> _Class:
    """Spells out ``**options`` in the constructor's signature and the docstring."""
    constructor: Any = vars(cls)["__init__"]
    signature = inspect.signature(constructor)
    *own, _ = signature.parameters.values()
    options = [field for field in fields(Options) if field.name not in signature.parameters]
    more = [inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default) for each in options]
    constructor.__signature__ = signature.replace(parameters=[*own, *more])
    lines = [f":param {each.name}: {_MEANINGS[each.name]}" for each in options]
    text = inspect.cleandoc(cls.__doc__ or "")
    cls.__doc__ = "\n".join([text, *[""] * (":param" not in text), *lines])
    return cls
