"""The crash log: JSON Lines, one report a line, each with its format version."""

import dataclasses
import json
import os
import re
from typing import Any

from safevec._errors import BadValueError
from safevec._reports.report import CrashReport

FORMAT_VERSION = 1
_LEFT_OUT_IF_EMPTY = ("stdout", "name", "episode_step", "why_not_resumed", "recording")


def append(path: str, report: CrashReport) -> None:
    entry: dict[str, Any] = {"version": FORMAT_VERSION, **dataclasses.asdict(report)}
    entry["time"] = report.time.isoformat()
    for name in _LEFT_OUT_IF_EMPTY:
        if entry[name] in (None, ""):
            del entry[name]
    line = json.dumps(entry).encode() + b"\n"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a+b") as file:
        if file.seekable() and file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a full disk cut the last line short
                line = b"\n" + line
        file.write(line)


def read(path: str) -> tuple[list[dict[str, Any]], list[int]]:
    """The entries, and the numbers of the lines that are not whole entries."""
    try:
        with open(path, "rb") as file:
            text = _text_of(file.read())
    except OSError as error:
        raise BadValueError(f"cannot read {path!r}: {error.strerror}") from None
    entries, unreadable = [], []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = line.strip().strip("\ufeff\0\x1a")  # logs that were joined keep their marks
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
    """UTF-8 as written, or UTF-16 and UTF-32 as Windows tools save it."""
    return data.decode(json.detect_encoding(data), errors="replace")


def _is_whole(entry: dict[str, Any]) -> bool:
    return (
        all(isinstance(entry.get(key), str) for key in ("cause", "operation", "stack", "stderr", "time"))
        and isinstance(entry.get("env", ""), int | None)
        and isinstance(entry.get("envs"), list)
        and all(isinstance(env, int) for env in entry["envs"])
    )
