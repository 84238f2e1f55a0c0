"""Recognises a value that names something outside the process, such as a port, or that tells the time.

This is asked only of a value that is already seen to differ from one process to the next, or to be set only on first
use. A wrong yes loses a value in silence, so the words here are few: ``goal_dir`` and ``level_file`` are ordinary
state.
"""

import os
import re
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from safevec._replay.recording import Path

_WORDS = frozenset(
    """
    port ports pid pids process proc session sid cookie url uri address addr endpoint socket sock fd handle connection
    conn connected client uuid guid tmp tempdir tmpdir workdir timestamp restart restarts worker
    """.split()  # noqa: SIM905
)
_TEMPORARY_NAME = re.compile(r"(?<![a-z])tmp[a-z0-9_]{8}")  # The module ``tempfile`` makes such names.
# This finds ids in hexadecimal, dates, and addresses with a port.
_OUTSIDE_TEXT = re.compile(r"(?=\d{0,7}[a-f])[0-9a-f]{8}|20\d\d-?[01]\d-?[0-3]\d|:\d{2,5}\b", re.IGNORECASE)
_IMPORTED_AT = {time.time: time.time(), time.monotonic: time.monotonic(), time.perf_counter: time.perf_counter()}


def is_made_on_first_use(path: Path, value: Any) -> bool:
    """Return whether a value that was unset at first is one that each process must set for itself."""
    if isinstance(value, str | os.PathLike) and _TEMPORARY_NAME.search(str(value).removeprefix(os.getcwd())):
        return True
    return has_outside_name(path) or (type(value) is int and value == os.getpid())


def has_outside_name(path: Path) -> bool:
    """Return whether the value's own name, or that of the list that it is in, has a word such as "port"."""
    names = [key if type(key) is str else key[0] for key in path[1:]]
    name = next((each for each in reversed(names) if isinstance(each, str)), "")
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return not _WORDS.isdisjoint(words)


def may_differ_by_process(path: Path, value: Any) -> bool:
    """Return whether two processes may disagree on this single value, though they have done the same."""
    is_a_time = type(value) in (int, float) and _tells_the_time(value)
    return is_a_time or isinstance(value, str | os.PathLike) or is_made_on_first_use(path, value)


def names_something_outside(path: Path, value: Any, ports: Collection[int]) -> bool:
    """Judge by the name, and by a value that this process has made itself. ``ports`` are those that it has leased."""
    is_secret = isinstance(value, str | bytes) and "token" in str(path[-1]).lower()
    return has_outside_name(path) or is_secret or _is_outside_value(value, ports)


def _is_outside_value(value: Any, ports: Collection[int]) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= 32 and any(_is_outside_value(part, ports) for part in value)
    if isinstance(value, str | bytes | os.PathLike):
        text = os.fsdecode(value)[:1000]
        numbers = map(int, re.findall(r"\d{2,7}", text))
        if text.startswith((tempfile.gettempdir(), "/dev/shm", "/run/")) or _TEMPORARY_NAME.search(text):
            return True
        return bool(_OUTSIDE_TEXT.search(text)) or any(_is_outside_value(number, ports) for number in numbers)
    if isinstance(value, bool):
        return False
    if isinstance(value, int) and (value in ports or value in _own_processes()):
        return True
    return _tells_the_time(value) if isinstance(value, int | float) else type(value).__module__ == "datetime"


def _own_processes() -> set[int]:
    import psutil

    with suppress(psutil.Error):  # A simulator whose own parent has exited is the child of our keeper.
        parent = psutil.Process(psutil.Process().ppid())  # ``os.getppid`` ends the process under wine.
        return {parent.pid, *(each.pid for each in parent.children(recursive=True))}
    return {os.getpid()}


def _tells_the_time(number: float) -> bool:
    """Return whether one of the clocks has shown this during the life of this process, in any usual unit."""
    for clock, at_import in _IMPORTED_AT.items():
        for per_second in (1, 1e3, 1e9):
            if at_import - 60 <= number / per_second <= clock() and number > 60:
                return True
    return False
