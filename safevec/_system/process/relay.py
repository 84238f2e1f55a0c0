"""Passes a worker's stderr on to the terminal, and keeps its tail for a crash report."""

import os
import queue
import threading

from safevec._system.process.status import StatusPage
from safevec._system.process.streams import write_all

_PATIENCE = 1.0


class Relay:
    """Holds 1 MB at most. If the terminal stops taking output, the rest is dropped, and the worker goes on."""

    def __init__(self, source: int, page: StatusPage) -> None:
        self._source = source
        self._page = page
        self._backlog: queue.Queue[bytes] = queue.Queue(maxsize=16)
        self._writer: threading.Thread | None = None
        self._stuck = False

    def pump(self) -> bool:
        """Move one chunk. Return False at the end of the stream, or if a source that does not block is empty."""
        try:
            chunk = os.read(self._source, 65536)
        except OSError:
            return False
        if chunk:
            self._page.stderr.add(chunk)
            self._enqueue(chunk)
        return bool(chunk)

    def drain(self) -> None:
        """Move all that there is."""
        while self.pump():
            pass

    def finish(self) -> None:
        """Give the terminal a moment to take what is left."""
        if self._writer is not None:
            self._enqueue(b"")
            self._writer.join(0 if self._stuck else _PATIENCE)

    def _enqueue(self, chunk: bytes) -> None:
        if self._writer is None:
            self._writer = threading.Thread(target=self._write, daemon=True)
            self._writer.start()
        try:
            self._backlog.put(chunk, block=not self._stuck, timeout=_PATIENCE)
            self._stuck = False
        except queue.Full:
            self._stuck = True

    def _write(self) -> None:
        while chunk := self._backlog.get():
            write_all(2, chunk)
