"""Top-level statements that are meant to give each process something else, such as ``if __name__ != "__main__":``.

After the script's rerun, a worker takes the trainer's variables and log levels, since the main block may have changed
them. What such a statement sets is exempt from that.
"""

import ast
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from safevec._inheritance.logs import all_loggers
from safevec._inheritance.script_analysis import called_name, executed, is_guard
from safevec._inheritance.statements import names_bound_by
from safevec._system.imports import prefer_the_search_path

_ASK_FOR_THE_PROCESS = ("getpid", "current_process", "parent_process")
_own_log_settings: list[Callable[[], object]] = []
_is_running = False


@dataclasses.dataclass
class PerProcess:
    """What differs by process in the script or in a module."""

    statements: list[ast.stmt] = dataclasses.field(default_factory=list)
    variables: set[str] = dataclasses.field(default_factory=set)  # These are like ``PID = os.getpid()``.
    functions: set[str] = dataclasses.field(default_factory=set)  # These are like ``def is_worker():``.

    def does_more_than_import(self) -> bool:
        """Return whether any of the statements differs by itself, and not by a module that it imports."""
        return not all(isinstance(each, ast.Import | ast.ImportFrom) for each in self.statements)


def find_per_process(top_level: list[ast.stmt], imported: Mapping[str, PerProcess]) -> PerProcess:
    """Find the statements that only workers reach, ask which process runs them, or use the answer.

    ``imported`` has the same for each of the user's modules that they import.
    """
    own_names = names_bound_by(executed(top_level))
    found = PerProcess(functions=set(_ASK_FOR_THE_PROCESS))
    for module in imported.values():
        found.variables |= module.variables.difference(own_names)
        found.functions |= module.functions
    modules = {_last_part(name) for name, module in imported.items() if module.statements}

    def differs(node: ast.AST) -> bool:
        match node:
            case ast.Compare():
                return any(getattr(side, "id", None) == "__name__" for side in [node.left, *node.comparators])
            case ast.Call():
                return called_name(node) in found.functions
            case ast.Name(id=name) | ast.Attribute(attr=name):
                return name in found.variables
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                return _last_part(name) in modules
        return False

    for statement in top_level:
        if isinstance(statement, ast.If) and is_guard(statement.test):
            found.statements += statement.orelse
        elif any(map(differs, executed([statement]))):
            found.statements.append(statement)
            found.variables.update(names_bound_by(executed([statement])))
        elif isinstance(statement, ast.FunctionDef) and any(map(differs, ast.walk(statement))):
            found.functions.add(statement.name)
    return found


def _last_part(module: str) -> str:
    return module.rpartition(".")[2]


def is_running() -> bool:
    """Return whether a per-process statement is running just now."""
    return _is_running


@contextmanager
def keeping_its_settings(environ: dict[str, str]) -> Iterator[None]:
    """Keep the environment variables and log levels that one per-process statement sets.

    ``environ`` has the variables that are put back after each ordinary statement. It is updated here, or else the next
    one would undo this one's changes.
    """
    global _is_running
    earlier = _log_settings()
    search_path = list(sys.path)
    was_running = _is_running  # The statement that imports this one's module may be per-process too.
    _is_running = True
    try:
        yield
    finally:
        _is_running = was_running
    if sys.path != search_path:  # It may be there to give workers another module of the same name.
        prefer_the_search_path()
    for name in list(environ):
        if name in os.environ:
            environ[name] = os.environ[name]
        else:
            del environ[name]
    for setter, level in _log_settings().items():
        if level != earlier.get(setter, 0):  # A new logger starts at NOTSET, which is 0.
            _own_log_settings.append(partial(setter, level))


def restore_log_levels() -> None:
    """Set again the levels that per-process statements have set."""
    for setting in _own_log_settings:
        setting()


def _log_settings() -> dict[Callable[[int], object], int]:
    """Return each log level, by the function that sets it."""
    logging = sys.modules.get("logging")
    if logging is None:
        return {}
    levels = {logger.setLevel: logger.level for logger in all_loggers(logging)}
    return {**levels, logging.disable: logging.root.manager.disable}
