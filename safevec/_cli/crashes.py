"""``safevec crashes LOG``: groups the crashes of a log by their cause."""

import argparse
import re
import sys
import textwrap
from collections import defaultdict
from typing import Any

from safevec._reports import crash_log
from safevec._reports.report import harmless, users_frames


def run(arguments: argparse.Namespace) -> int:
    """Print the groups, the largest first."""
    entries, unreadable = crash_log.read(arguments.log)
    for number in unreadable:
        print(f"safevec: line {number} is cut short or damaged, and is left out", file=sys.stderr)
    groups: dict[tuple[str, str, str], list[dict[str, Any]]] = defaultdict(list)
    for entry in entries:
        # Ports, addresses and ids differ between crashes that have one cause.
        cause = re.sub(r"0x[0-9a-f]+|\d{3,}", "N", entry["cause"]) if ": " in entry["cause"] else entry["cause"]
        groups[cause, entry["operation"], str(entry.get("name"))].append(entry)
    print(f"{len(entries)} crash{'' if len(entries) == 1 else 'es'}")
    for group in sorted(groups.values(), key=len, reverse=True):
        print(harmless(_summary(group)))
    return 0


def _time_of(entry: dict[str, Any]) -> str:
    """Return a crash's time to the second. It keeps its offset, since runs in several zones may share a log."""
    return re.sub(r"\.\d+", "", entry["time"])


def _summary(group: list[dict[str, Any]]) -> str:
    latest = group[-1]
    envs = sorted({env for entry in group for env in (entry["envs"] if entry["env"] is None else [entry["env"]])})
    lines = [
        f"\n{len(group)} x {latest['cause']}, during {latest['operation']}",
        f"  environments{f' of {name}' if (name := latest.get('name')) else ''}: {', '.join(map(str, envs))}",
        f"  first {_time_of(group[0])}, last {_time_of(latest)}",
    ]
    if resumed := sum(entry.get("resumed") is True for entry in group):
        lines.append(f"  resumed: {resumed}")
    if latest.get("recording"):
        lines.append(f"  latest recording: {latest['recording']}")
    tail = "\n".join(latest["stderr"].splitlines()[-5:])
    for title, text in (("latest stack", users_frames(latest["stack"])), ("latest output", tail)):
        if text.strip():
            lines += [f"  {title}:", textwrap.indent(text, "    ")]
    if latest.get("hint"):
        lines.append(f"  hint: {latest['hint']}")
    return "\n".join(lines)
