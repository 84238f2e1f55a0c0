"""``safevec run SCRIPT``: runs a script, and starts it again when a fault kills it."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from types import FrameType

from safevec._cli.diagnosis import diagnose, last_stack_in
from safevec._cli.findings import show
from safevec._cli.script_doctor import WatchedScript, read_script
from safevec._errors import BadValueError
from safevec._reports.exit_codes import INTERRUPTED, is_fault, name_of_exit
from safevec._system.host import PROGRESS_FILE

_ENDING = ("SIGINT", "SIGTERM", "SIGHUP")  # After one of these, the script is not started again.
_FORWARDED = [getattr(signal, name) for name in (*_ENDING, "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
_AT_ONCE_SECONDS = 60
_MOST_DEATHS_AT_ONCE = 5
# The system sends SIGKILL when it is out of memory. Any signal that is not here is someone's wish to end the script.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP", "SIGSYS", "SIGKILL")


def run(arguments: argparse.Namespace) -> int:
    """Return the script's last exit status. A death by a signal gives 128 plus its number, as in a shell."""
    if not arguments.script:
        raise BadValueError("name a script: safevec run [--max-restarts N] train.py [its arguments]")
    source = read_script(arguments.script[0])
    signals = _Forwarder()
    restarts = 0
    deaths_at_once = 0
    while True:
        code, output, got_on = _run_once(arguments.script, signals)
        stack = last_stack_in(output)
        if signals.is_ending or not _is_worth_a_restart(code, stack):
            return _status(code)
        with redirect_stdout(sys.stderr):
            show(diagnose(code, output, [], source), as_json=False)
        deaths_at_once = 0 if got_on else deaths_at_once + 1
        reason = _reason_to_give_up(deaths_at_once, restarts, arguments.max_restarts)
        if reason is not None:
            print(f"safevec: the script died of {name_of_exit(code, stack)}. {reason}", file=sys.stderr)
            return _status(code)
        restarts += 1
        print(f"safevec: the script died of {name_of_exit(code, stack)}. Restart {restarts}.", file=sys.stderr)


def _is_worth_a_restart(code: int, stack: str) -> bool:
    if code in INTERRUPTED or not is_fault(code, stack) or (code < 0 and name_of_exit(code) not in _FAULTS):
        return False
    # Simulators often crash while Python shuts down. The stack then lacks the script's own frame, unless it is cut
    # short.
    has_ended = stack != "" and code != -9 and "in <module>" not in stack and "\n  ...\n" not in stack
    return not has_ended


def _run_once(command: list[str], signals: "_Forwarder") -> tuple[int, str, bool]:
    """Return the exit code, the end of stderr, and whether the script ran for a while or saved a checkpoint."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="safevec-run-") as folder:
        progress = Path(folder, "saved")
        script = WatchedScript(command, {PROGRESS_FILE: str(progress)}, ends_with_us=True)
        signals.forward_to(script.process)
        code = script.process.wait()
        return code, script.output(), progress.exists() or time.monotonic() - began > _AT_ONCE_SECONDS


def _reason_to_give_up(deaths_at_once: int, restarts: int, max_restarts: int) -> str | None:
    if deaths_at_once >= _MOST_DEATHS_AT_ONCE:
        return (
            f"It has now died {deaths_at_once} times in a row within {_AT_ONCE_SECONDS} seconds of its start, with no "
            "new checkpoint, so starting it again will not help. See the explanation above."
        )
    if restarts >= max_restarts:
        return f"It is not started again, since --max-restarts is {max_restarts}."
    return None


def _status(code: int) -> int:
    return 128 - code if code < 0 else code


class _Forwarder:
    """Passes a scheduler's signals on to the script."""

    def __init__(self) -> None:
        self.is_ending = False
        self._process: subprocess.Popen[bytes] | None = None
        self._undelivered: int | None = None  # This came between two runs of the script.
        for number in _FORWARDED:
            if signal.getsignal(number) is not signal.SIG_IGN:  # Under ``nohup``, the script must ignore SIGHUP too.
                signal.signal(number, self._on_signal)

    def forward_to(self, process: subprocess.Popen[bytes]) -> None:
        """Send later signals to this process."""
        self._process = process
        if self._undelivered is not None:
            process.send_signal(self._undelivered)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.is_ending = self.is_ending or signal.Signals(number).name in _ENDING
        if self._process is None or self._process.returncode is not None:
            self._undelivered = number
        elif number != signal.SIGINT or not _is_in_foreground():
            self._process.send_signal(number)


def _is_in_foreground() -> bool:
    """Return whether a terminal sends its Ctrl-C to us, and so to the script as well."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
