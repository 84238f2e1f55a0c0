"""What the doctor found, and how it is shown."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

Status = Literal["ok", "skipped", "warning", "broken"]
_COLOURS = {"ok": "green", "skipped": "dim", "warning": "yellow", "broken": "bold red"}


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    check: str
    status: Status
    detail: str
    fix: str = ""
    evidence: str = ""  # This is a stack or some output, which is too long for the table.


def show(findings: list[Finding], as_json: bool) -> int:
    """Print the findings, and return the command's exit status."""
    broken = any(finding.status == "broken" for finding in findings)
    if as_json:
        print(json.dumps({"version": 1, "broken": broken, "findings": list(map(asdict, findings))}, indent=2))
    else:
        _print_table(findings)
    return int(broken)


def _print_table(findings: list[Finding]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from safevec._reports.report import harmless

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("check", "result", "details"):
        table.add_column(title, overflow="fold")
    for finding in findings:
        details = Text(harmless(finding.detail))
        if finding.fix:
            details.append(f"\nfix: {harmless(finding.fix)}", style="bold")
        table.add_row(Text(finding.check), Text(finding.status, style=_COLOURS[finding.status]), details)
    console = Console()
    console.width = console.width if console.is_terminal else 160
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    for finding in findings:
        if finding.evidence:
            print(f"--- {finding.check} ---\n{harmless(finding.evidence)}\n")
