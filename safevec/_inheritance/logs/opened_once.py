"""Keeps a worker from emptying the trainer's log, by code that is meant to open it only once.

After a fork, such code would not run again, or would find the trainer's handler and do nothing. A worker has no such
handler, so there it opens the file anew. Code that opens a log each time is left alone, since it means to empty it.
"""

import dis
import sys
import traceback
import weakref
from collections.abc import Collection
from functools import wraps
from types import CodeType
from typing import Any

from safevec._inheritance.logs.twins import is_in_a_top_level
from safevec._inheritance.rerun.confinement import is_rerunning
from safevec._inheritance.source.syntax import package_of


def spare_trainers_logs(logging: Any, open_logs: Collection[str]) -> None:
    """Have a ``FileHandler`` that is meant to be made only once append to these files, even with the mode ``"w"``."""
    if not open_logs:
        return
    real_init = logging.FileHandler.__init__
    real_open = logging.FileHandler._open
    made_once: weakref.WeakSet[Any] = weakref.WeakSet()  # One with ``delay=True`` opens its file only later.

    @wraps(real_init)
    def note_and_init(handler: Any, *args: Any, **kwargs: Any) -> None:
        if is_in_a_top_level() or _has_looked_for_a_handler():
            made_once.add(handler)
        real_init(handler, *args, **kwargs)

    def open_without_emptying(handler: Any) -> Any:
        is_spared = handler in made_once and handler.baseFilename in open_logs
        if not is_spared or is_rerunning():  # A rerun's files are protected already.
            return real_open(handler)
        mode = handler.mode.replace("w", "a")
        return open(handler.baseFilename, mode, encoding=handler.encoding, errors=handler.errors)

    logging.FileHandler.__init__ = note_and_init
    logging.FileHandler._open = open_without_emptying


def _has_looked_for_a_handler() -> bool:
    """Return whether the calling code is like ``if not log.handlers``, and takes no handler away."""
    callers = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        package = package_of(str(frame.f_globals.get("__name__")))
        if package == "logging" and frame.f_code.co_name == "basicConfig":
            return not frame.f_locals.get("force")
        if package not in ("logging", "safevec"):
            callers.append(frame.f_code)
    return any(map(_reads_handlers, callers)) and not any(map(_removes_handlers, callers))


def _reads_handlers(code: CodeType) -> bool:
    return "handlers" in code.co_names or "hasHandlers" in code.co_names


def _removes_handlers(code: CodeType) -> bool:
    if not _reads_handlers(code):
        return False
    assigned = [each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"]
    return "handlers" in assigned or not {"removeHandler", "clear", "pop"}.isdisjoint(code.co_names)
