"""Lets a top level that runs again read an SQLite database, which may hold its settings, but not change it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any

from safevec._system.imports import when_imported

_is_connecting = False


def is_connecting() -> bool:
    """Return whether a connection that will only read is being opened just now. The rerun refuses any other."""
    return _is_connecting


@contextmanager
def only_reading(applies: Callable[[], bool]) -> Iterator[None]:
    """Within the block, ``sqlite3.connect`` gives a connection that refuses changes, if ``applies()``.

    Afterwards such a connection can write, since an environment may use it.
    """
    has_ended = threading.Event()
    with ExitStack() as cleanup:
        cleanup.callback(has_ended.set)
        when_imported("sqlite3", partial(_replace_connect, applies, cleanup, has_ended))
        yield


def _replace_connect(applies: Callable[[], bool], cleanup: ExitStack, has_ended: threading.Event, sqlite3: Any) -> None:
    if has_ended.is_set():  # The module is imported only after the block.
        return
    real = sqlite3.connect

    def allow_writing(connection: Any) -> None:
        with suppress(sqlite3.ProgrammingError):  # It has been closed.
            connection.rollback()  # A refused change has begun a transaction, which could lock the trainer out.
            connection.execute("PRAGMA query_only = OFF")

    @wraps(real)
    def connect(database: Any, *args: Any, **kwargs: Any) -> Any:
        global _is_connecting
        if has_ended.is_set() or database == ":memory:" or not applies():
            return real(database, *args, **kwargs)
        _is_connecting = True
        try:
            connection = real(database, *args, **kwargs)
        finally:
            _is_connecting = False
        connection.execute("PRAGMA query_only = ON")
        cleanup.callback(allow_writing, connection)
        return connection

    cleanup.callback(setattr, sqlite3, "connect", real)
    sqlite3.connect = connect
