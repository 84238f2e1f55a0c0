"""Top-level statements that are meant to give each process something else, such as ``if __name__ != "__main__":``.

After the script's rerun, a worker takes the trainer's variables and log levels, since the main block may have changed
them. What such a statement sets is exempt from that.
"""

import ast
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from safevec._inheritance.logs import all_loggers
from safevec._inheritance.script_analysis import executed, is_guard

_ASK_FOR_THE_PROCESS = ("getpid", "current_process", "parent_process")
_own_log_settings: list[Callable[[], object]] = []
_is_running = False


def per_process_statements(top_level: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements that only workers reach, ask which process runs them, or use the answer."""
    found: list[ast.stmt] = []
    answers: set[str] = set()  # These variables differ by process, as ``PID = os.getpid()`` does.
    for statement in top_level:
        if isinstance(statement, ast.If) and is_guard(statement.test):
            found += statement.orelse
            continue
        nodes = list(executed([statement]))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        asks = any(map(_asks_for_the_process, nodes))
        uses_an_answer = any(name.id in answers for name in names)
        if asks or uses_an_answer:
            found.append(statement)
            answers.update(name.id for name in names if isinstance(name.ctx, ast.Store))
    return found


def _asks_for_the_process(node: ast.AST) -> bool:
    if isinstance(node, ast.Compare):
        return "__name__" in map(ast.unparse, [node.left, *node.comparators])
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_ASK_FOR_THE_PROCESS)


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
    _is_running = True
    try:
        yield
    finally:
        _is_running = False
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
