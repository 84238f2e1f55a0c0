"""The standard streams. Their descriptors are kept taken, and a worker's last words are kept for its crash report."""

import ctypes
import io
import os
import sys
from contextlib import suppress
from typing import Any

from safevec._system.host import portable
from safevec._system.process.status import TAIL_BYTES, StatusPage

_LINE_BUFFERED = 1


def fill_closed_streams() -> None:
    """Open the null device on any standard stream that a launcher has closed.

    A new descriptor takes the lowest free number, so output could otherwise land in our shared memory.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def take_closed_streams() -> None:
    """Do the same in a new process, where something of its launcher's may have taken those numbers already."""
    fill_closed_streams()
    for fd, stream in enumerate((sys.__stdin__, sys.__stdout__, sys.__stderr__)):
        if stream is None:
            with open(os.devnull, "r+b") as null:
                os.dup2(null.fileno(), fd)


def write_all(fd: int, data: bytes) -> None:
    """Write everything, or give up in silence if the terminal is closed or the disk is full."""
    with suppress(OSError):
        if sys.platform == "win32" and data:  # A console takes no bytes, and this turns UTF-8 into its text.
            with open(fd, "wb", closefd=False) as stream:
                stream.write(data)
            return
        while data:
            data = data[os.write(fd, data) :]


class _Stdout(io.BufferedIOBase):
    """A worker's stdout. It writes whole lines, so that workers' lines do not mix, and keeps all in the status page."""

    name = "<stdout>"
    mode = "wb"

    def __init__(self, page: StatusPage) -> None:
        self._page: StatusPage | None = page
        self._unwritten = b""

    def write(self, data: Any) -> int:
        data = bytes(data)
        self._unwritten += data
        if self._page is not None:
            self._page.stdout.add(data)
            self._page.note_unwritten(len(self._unwritten))
        if b"\n" in data or b"\r" in data or len(self._unwritten) >= TAIL_BYTES:
            self.flush()
        return len(data)

    def flush(self) -> None:
        data = self._unwritten
        self._unwritten = b""
        write_all(1, data)
        if self._page is not None:
            self._page.note_unwritten(0)

    def leave_page(self) -> None:
        """Stop using the status page, in a fork of the worker."""
        self._page = None
        self._unwritten = b""

    def fileno(self) -> int:
        return 1

    def isatty(self) -> bool:
        return os.isatty(1)

    def writable(self) -> bool:
        return True


def keep_last_words(page: StatusPage) -> None:
    """Replace a worker's streams. An ordinary buffer would die with it, and with that the line that says why."""
    stdout = _Stdout(page)
    stderr = io.FileIO(2, "w", closefd=False)
    stderr.name = "<stderr>"
    for name, raw in (("stdout", stdout), ("stderr", stderr)):
        old = getattr(sys, name)
        is_relayed_to_console = sys.platform == "win32" and raw is stderr
        encoding = "utf-8" if is_relayed_to_console else old and old.encoding
        text = io.TextIOWrapper(raw, encoding, old and old.errors, write_through=True)  # type: ignore
        text.mode = "w"  # type: ignore[misc]
        setattr(sys, name, text)
        setattr(sys, f"__{name}__", text)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=stdout.leave_page)
    if not portable():
        # A simulator's ``printf`` would be buffered too.
        libc = ctypes.CDLL(None)
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, ctypes.c_size_t(0))
