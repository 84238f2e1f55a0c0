"""The crash log, in JSON Lines. It has one line for each crash, and each line has its format version.

A line is written as soon as the crash is noticed, and again as more becomes known. Other processes may be appending to
the same file, so a line is padded with spaces, and is overwritten where it stands.
"""

import dataclasses
import json
import os
import re
from typing import Any, NamedTuple

from safevec._errors import BadValueError
from safevec._reports.report import CrashReport

FORMAT_VERSION = 1
_LEFT_OUT_IF_EMPTY = ("stdout", "name", "episode_step", "why_not_resumed", "recording", "not_carried")
_PADDING = 320
_PADDING_PER_ENV = 20  # A new seed and a new port fit into this.


class Line(NamedTuple):
    """Where a report stands in the log."""

    offset: int
    content: bytes


def can_be_amended(path: str) -> bool:
    """Return False for a pipe or a terminal, which gets each report only once it is finished."""
    return os.path.isfile(path) or not os.path.exists(path)


def write(path: str, report: CrashReport, earlier: Line | None = None) -> Line:
    """Write a report, in the place of its ``earlier`` version if there is one."""
    text = _as_json(report)
    if earlier is not None and len(text) < len(earlier.content):
        line = Line(earlier.offset, text.ljust(len(earlier.content) - 1) + b"\n")
        if _overwrite(path, earlier, line.content):
            return line
    line = _append(path, text + b" " * (_PADDING + _PADDING_PER_ENV * len(report.envs)) + b"\n")
    if earlier is not None:  # Without its line break, the old line is only white space before the next one.
        _overwrite(path, earlier, b" " * len(earlier.content))
    return line


def _as_json(report: CrashReport) -> bytes:
    entry: dict[str, Any] = {"version": FORMAT_VERSION, **dataclasses.asdict(report)}
    entry["time"] = report.time.isoformat()
    for name in _LEFT_OUT_IF_EMPTY:
        if entry[name] in (None, "", ()):
            del entry[name]
    return json.dumps(entry).encode()


def _append(path: str, content: bytes) -> Line:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a+b", buffering=0) as file:
        separator = b""
        if file.seekable() and file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # A full disk has cut the last line short.
                separator = b"\n"
        if file.write(separator + content) < len(separator + content):
            raise OSError("the disk is full")
        return Line(file.tell() - len(content) if file.seekable() else 0, content)


def _overwrite(path: str, line: Line, content: bytes) -> bool:
    """Return False if the line is no longer there, as after the user has moved or edited the log."""
    if not os.path.isfile(path):
        return False
    with open(path, "r+b") as file:
        file.seek(line.offset)
        if file.read(len(line.content)) != line.content:
            return False
        file.seek(line.offset)
        file.write(content)
    return True


def read(path: str) -> tuple[list[dict[str, Any]], list[int]]:
    """Return the entries, and the numbers of the lines that are not whole entries."""
    try:
        with open(path, "rb") as file:
            text = _text_of(file.read())
    except OSError as error:
        raise BadValueError(f"cannot read {path!r}: {error.strerror}") from None
    entries = []
    unreadable = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = line.strip().strip("\ufeff\0\x1a")  # Logs that were joined keep their byte order marks.
        if not line:
            continue
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            entry = None
        version = entry.get("version") if isinstance(entry, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise BadValueError(
                f"{path}, line {number}, has format version {version}, and this safevec reads up to version "
                f"{FORMAT_VERSION}. Upgrade safevec."
            )
        if version == FORMAT_VERSION and _is_whole(entry):
            entries.append(entry)
        else:
            unreadable.append(number)
    if unreadable and not entries and not text.lstrip().startswith('{"version"'):
        raise BadValueError(f"{path} is not a safevec crash log: line {unreadable[0]} is not a report in JSON")
    return entries, unreadable


def _text_of(data: bytes) -> str:
    """Decode UTF-8 as it was written, or UTF-16 and UTF-32 as Windows tools save it."""
    return data.decode(json.detect_encoding(data), errors="replace")


def _is_whole(entry: dict[str, Any]) -> bool:
    return (
        all(isinstance(entry.get(key), str) for key in ("cause", "operation", "stack", "stderr", "time"))
        and isinstance(entry.get("env", ""), int | None)
        and isinstance(entry.get("envs"), list)
        and all(isinstance(env, int) for env in entry["envs"])
    )
