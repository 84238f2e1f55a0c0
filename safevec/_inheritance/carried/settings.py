"""Settings that are carried unasked. Each is captured in the trainer, as a function that applies it in a worker."""

import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from safevec._inheritance.carried.logs import all_loggers
from safevec._system.imports import when_imported
from safevec._transport.codec import decode, encode
from safevec.stored import _stored

Setting = Callable[[], object]
_LoggersState = tuple[int, bool, bool]  # This is its level, whether it propagates, and whether it is disabled.
_AS_MADE = (0, True, False)


def standard_settings() -> Iterator[Setting]:
    """Yield numpy's error handling, multiprocessing's start method, and the settings of ``logging``."""
    with suppress(Exception):  # If its function cannot be pickled, numpy's "call" mode could only fail.
        yield partial(_set_numpy_errors, np.geterr(), encode(np.geterrcall()))
    if (method := multiprocessing.get_start_method(allow_none=True)) is not None:
        yield partial(_set_start_method, method)
    if (logging := sys.modules.get("logging")) is not None:
        levels = {own.name: (own.level, own.propagate, own.disabled) for own in all_loggers(logging)}
        yield partial(when_imported, "logging", partial(_set_levels, levels, logging.root.manager.disable))
        yield partial(when_imported, "logging", partial(_name_levels, dict(logging._levelToName)))
        if getattr(warnings.showwarning, "__module__", None) == "logging":
            yield partial(logging.captureWarnings, True)


@_stored
def _set_numpy_errors(modes: Any, function: bytes) -> None:
    np.seterr(**modes)
    np.seterrcall(decode(function)[0])


@_stored
def _set_start_method(method: str) -> None:
    multiprocessing.set_start_method(method, force=True)


@_stored
def _name_levels(names: dict[int, str], logging: Any) -> None:
    for level, name in names.items():
        logging.addLevelName(level, name)


@_stored
def _set_levels(levels: dict[str, _LoggersState], disabled_up_to: int, logging: Any) -> None:
    # An import may have turned off what the trainer has turned on again. A level that it has set stays, since that may
    # be meant for workers alone.
    for own in all_loggers(logging):
        if levels.get(own.name) == _AS_MADE:
            own.propagate = True
    waiting = {name: state for name, state in levels.items() if state != _AS_MADE}

    def apply(own: Any) -> Any:
        for name in [name for name in waiting if f"{own.name}.".startswith(f"{name}.")]:  # This includes its ancestors.
            state = waiting.pop(name, None)
            each = logging.getLogger(name)
            if state is not None:
                each.setLevel(state[0])
                each.propagate, each.disabled = state[1:]
        return own

    # Other loggers get their levels when they are made, since a library may want to make its logger of a class of its
    # own.
    for own in all_loggers(logging):
        apply(own)
    manager = logging.root.manager
    manager.getLogger = lambda name: apply(type(manager).getLogger(manager, name))
    logging.disable(disabled_up_to)
