"""Gives a worker's loggers the levels and the switches that the trainer's have."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from safevec._inheritance.carried.settings import Setting
from safevec._inheritance.logs.handlers import all_loggers
from safevec._system.imports import before_import, when_imported
from safevec.stored import _stored

LoggerState = tuple[int, bool, bool]  # This is a logger's level, whether it propagates, and whether it is disabled.
LoggerStates = Mapping[str, LoggerState]  # These go by the logger's name.
_AS_MADE = (0, True, False)


def logger_states() -> LoggerStates:
    """Return the state of each logger in this process."""
    return {logger.name: (logger.level, logger.propagate, logger.disabled) for logger in all_loggers()}


def level_settings() -> Iterator[Setting]:
    """In the trainer, yield the settings for its loggers' states and for the names of its levels."""
    if (logging := sys.modules.get("logging")) is not None:
        yield partial(when_imported, "logging", partial(_set_levels, logger_states(), logging.root.manager.disable))
        yield partial(when_imported, "logging", partial(_name_levels, dict(logging._levelToName)))


@_stored
def _name_levels(names: dict[int, str], logging: Any) -> None:
    for level, name in names.items():
        logging.addLevelName(level, name)


@_stored
def _set_levels(trainers: LoggerStates, disabled_up_to: int, logging: Any) -> None:
    for logger in all_loggers():
        _take_state(logger, trainers)
    # Other loggers get their states when they are made, since a library may want to make its logger of a class of its
    # own.
    waiting = {name for name, state in trainers.items() if state != _AS_MADE}

    def finish(logger: Any) -> Any:
        with_ancestors = [name for name in waiting if f"{logger.name}.".startswith(f"{name}.")]
        waiting.difference_update(with_ancestors)
        for name in with_ancestors:
            _take_state(logging.getLogger(name), trainers)
        return logger

    for logger in all_loggers():
        finish(logger)
    manager = logging.root.manager
    manager.getLogger = lambda name: finish(type(manager).getLogger(manager, name))
    logging.disable(disabled_up_to)


def _take_state(logger: Any, trainers: LoggerStates) -> None:
    """Give a logger the trainer's state.

    If the trainer's logger is as it was made, this one keeps its level, which may be meant for workers alone.
    """
    if logger.name not in trainers:
        return
    level, propagates, is_disabled = trainers[logger.name]
    logger.propagate = propagates
    if trainers[logger.name] != _AS_MADE:
        logger.setLevel(level)
        logger.disabled = is_disabled


def keep_states_through_imports(modules: Iterable[str], trainers: LoggerStates) -> None:
    """Undo what these modules do to loggers when a factory imports them, as through an entry point.

    The trainer has imported them too, and the script may have chosen another level afterwards.
    """

    def before(module: str) -> None:
        when_imported(module, partial(after, logger_states()))

    def after(earlier: LoggerStates, _module: object) -> None:
        for name, state in logger_states().items():
            if state != earlier.get(name, _AS_MADE):
                _take_state(sys.modules["logging"].getLogger(name), trainers)

    for module in modules:
        before_import(module, partial(before, module))
