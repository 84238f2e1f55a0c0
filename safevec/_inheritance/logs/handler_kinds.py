"""Tells how a handler writes its records, which decides whether several processes may each run one like it."""

import io
import sys
from typing import Any

from safevec._inheritance.own_modules import is_own


def opens_a_plain_file(handler: Any) -> bool:
    """Return whether this is a ``FileHandler`` that opens its file as Python's does, and not, say, with gzip."""
    opens_as_usual = getattr(type(handler), "_open", None) is sys.modules["logging"].FileHandler._open
    return opens_as_usual and hasattr(handler, "baseFilename")


def is_standard_stream(file: Any) -> bool:
    """Return whether this is the process's stdout or its stderr, or stands in place of one."""
    return any(file is each for each in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))


def is_console(handler: Any) -> bool:
    """Return whether this is Python's own handler for the real stdout or stderr."""
    return type(handler) is sys.modules["logging"].StreamHandler and handler.stream in (sys.__stdout__, sys.__stderr__)


def can_be_shared(handler: Any) -> bool:
    """Return whether it writes to the real console, or appends to a file. Windows' appends can overwrite each other."""
    if is_a_buffer(handler):
        return handler.target is None or can_be_shared(handler.target)
    return is_console(handler) or (_appends(handler) and sys.platform != "win32")


def _appends(handler: Any) -> bool:
    """Return whether it only adds to a file's end. ``appending.py`` sees to that for a log that is open already."""
    if opens_a_plain_file(handler):
        return (handler.mode == "a" or handler.stream is not None) and not hasattr(handler, "doRollover")
    return appends_to_its_files(handler) or opens_its_file_for_each_record(handler)


def is_a_buffer(handler: Any) -> bool:
    """Return whether this is a ``MemoryHandler``, which holds records back from its target until it is flushed."""
    handlers = sys.modules.get("logging.handlers")
    return handlers is not None and isinstance(handler, handlers.MemoryHandler)


def files_of(handler: Any) -> list[Any]:
    """Return the file objects among a handler's attributes."""
    return [part for part in getattr(handler, "__dict__", {}).values() if isinstance(part, io.IOBase)]


def appends_to_its_files(handler: Any) -> bool:
    """Return whether this is no ``FileHandler``, and holds only text files that were opened with ``"a"``."""
    if isinstance(handler, sys.modules["logging"].FileHandler):
        return False
    files = files_of(handler)
    if any(map(is_standard_stream, files)):  # A file in place of ``sys.stdout`` may be the trainer's alone.
        return False
    return bool(files) and all(getattr(file, "mode", None) in ("a", "at", "a+") for file in files)


def opens_its_file_for_each_record(handler: Any) -> bool:
    """Return whether this is of a class of the user's whose ``emit`` calls ``open``, as to add a line of JSON."""
    emit = getattr(type(handler).emit, "__code__", None)
    is_pythons_writer = isinstance(handler, sys.modules["logging"].StreamHandler)
    return emit is not None and is_own(emit.co_filename) and "open" in emit.co_names and not is_pythons_writer


def may_keep_records(handler: Any) -> bool:
    """Return whether a handler may keep its records in memory, where an environment can read them.

    One of the user's classes may, unless it holds or opens a file, or is built on a handler that sends or writes.
    """
    logging = sys.modules["logging"]
    if isinstance(handler, logging.StreamHandler):
        return isinstance(handler.stream, io.StringIO)
    if opens_its_file_for_each_record(handler):
        return False
    bases = [base for base in type(handler).__mro__ if base not in logging.Handler.__mro__]
    only_buffers = all(base.__name__ == "BufferingHandler" or _is_users_class(base) for base in bases)
    return only_buffers and all(isinstance(file, io.StringIO) for file in files_of(handler))


def _is_users_class(cls: type) -> bool:
    path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return path is not None and is_own(path)
