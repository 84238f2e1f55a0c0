"""The crash log: JSON Lines, one report a line, each with its format version."""

import dataclasses
import json
import os
from typing import Any

from safevec._engine.report import CrashReport

FORMAT_VERSION = 1


def append(path: str, report: CrashReport) -> None:
    entry: dict[str, Any] = {"version": FORMAT_VERSION, **dataclasses.asdict(report)}
    entry["time"] = report.time.isoformat()
    line = json.dumps(entry).encode() + b"\n"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a+b") as file:
        if file.seekable() and file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a full disk cut the last line short
                line = b"\n" + line
        file.write(line)
