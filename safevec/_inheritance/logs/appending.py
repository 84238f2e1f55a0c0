"""Makes a log that was opened with ``"w"`` write at its file's end, and not over another process's lines.

Such a file may have more writers than the trainer. A process that an environment forks has no way to the trainer, and
writes there itself. So does a worker whose environment has added a handler for it, or whose rerun has put that file in
place of ``sys.stdout``, or has opened it for a tee or a table of results.
"""

import gc
import io
import os
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from safevec._inheritance.logs.handler_kinds import appends_to_its_files, files_of, opens_a_plain_file
from safevec._inheritance.logs.handlers import all_handlers
from safevec._inheritance.rerun.open_files import before_the_next_seek


def make_trainers_logs_append() -> None:
    """Make the files of this process's handlers append, and any file that stands for its stdout or its stderr."""
    for handler in all_handlers():
        make_handler_append(handler)
        flush_appended_files(handler)  # A table's heading must come before the workers' rows.
    for stream in (sys.stdout, sys.stderr):
        if type(stream) is io.TextIOWrapper and "a" not in getattr(stream, "mode", "a"):
            _append_until_a_seek(stream)


def make_open_texts_append() -> None:
    """Make each text file that is being written at its end append, until its next ``seek``.

    That changes nothing for a file with one writer, so there is no need to know which ones a top level has opened.
    """
    for file in [each for each in gc.get_objects() if type(each) is io.TextIOWrapper]:
        if getattr(file, "mode", None) in ("w", "wt"):
            _append_until_a_seek(file)


def _append_until_a_seek(file: Any) -> None:
    if "seek" in vars(file):  # It appends already.
        return
    with suppress(OSError, TypeError, ValueError):  # It may be closed, or be no file on a disk.
        if os.path.isfile(os.fspath(file.name)) and file.tell() == os.fstat(file.fileno()).st_size:
            _set_appending(file, True)
            before_the_next_seek(file, partial(_set_appending, file.fileno(), False))


def make_handler_append(handler: Any) -> None:
    """Make a handler's file append, if it has a plain one."""
    if opens_a_plain_file(handler):
        _set_appending(getattr(handler, "stream", None), True)


def flush_appended_files(handler: Any) -> None:
    """Write out what a handler has appended to files of its own. Lines then stay whole, and outlive a crash."""
    if appends_to_its_files(handler):
        for file in files_of(handler):
            with suppress(OSError, ValueError):  # It may be closed.
                file.flush()


def _set_appending(stream: Any, appends: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError, TypeError, ValueError):  # It may be closed, or not be open yet.
            flags = fcntl.fcntl(stream, fcntl.F_GETFL)
            fcntl.fcntl(stream, fcntl.F_SETFL, flags | os.O_APPEND if appends else flags & ~os.O_APPEND)
