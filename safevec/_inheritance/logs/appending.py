"""Makes a log that was opened with ``"w"`` write at its file's end, and not over another process's lines.

Such a file may have more writers than the trainer. A process that an environment forks has no way to the trainer, and
writes there itself. So does a worker whose rerun has put that file in place of ``sys.stdout``.
"""

import io
import os
import sys
from contextlib import suppress
from typing import Any

from safevec._inheritance.logs.handlers import all_loggers, opens_a_plain_file


def make_trainers_logs_append() -> None:
    """Make the files of this process's handlers append, and any file that stands for its stdout or its stderr."""
    for logger in all_loggers():
        for handler in logger.handlers:
            make_handler_append(handler)
    for stream in (sys.stdout, sys.stderr):
        name = getattr(stream, "name", None) if type(stream) is io.TextIOWrapper else None
        if isinstance(name, str | os.PathLike) and os.path.isfile(name):
            _make_stream_append(stream)


def make_handler_append(handler: Any) -> None:
    """Make a handler's file append, if it has a plain one."""
    if opens_a_plain_file(handler):
        _make_stream_append(getattr(handler, "stream", None))


def _make_stream_append(stream: Any) -> None:
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError, TypeError, ValueError):  # It may be closed, or not be open yet.
            flags = fcntl.fcntl(stream, fcntl.F_GETFL)
            fcntl.fcntl(stream, fcntl.F_SETFL, flags | os.O_APPEND)
