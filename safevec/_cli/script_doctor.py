"""``safevec doctor --script``: runs a script as it is, and records what a fatal signal would erase."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from safevec._cli import native
from safevec._cli.diagnosis import FATAL, diagnose
from safevec._cli.findings import Finding
from safevec._errors import BadValueError

_KEPT_BYTES = 256 * 1024
_PR_SET_PDEATHSIG = 1


def read_script(path: str) -> str:
    """Return a script's text, or raise an error if there is no such file."""
    if not os.path.isfile(path):
        raise BadValueError(f"there is no file {path!r}")
    return Path(path).read_text(errors="replace")


def _terminate_with_parent() -> None:
    """Have Linux send this process SIGTERM when its parent dies. An orphan would keep its run's folder locked."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


class WatchedScript:
    """A running script that prints its stack at a fatal signal. Its stderr is passed on, and the end of it is kept."""

    def __init__(
        self,
        command: list[str],
        variables: dict[str, str],
        keep_stdout_clean: bool = False,
        on_first_stack: Callable[[subprocess.Popen[bytes]], None] | None = None,
        ends_with_us: bool = False,
    ) -> None:
        self.process = subprocess.Popen(
            [sys.executable, *command],
            env={**os.environ, "PYTHONFAULTHANDLER": "1", **variables},
            stdout=sys.stderr if keep_stdout_clean else None,
            stderr=subprocess.PIPE,
            preexec_fn=_terminate_with_parent if ends_with_us and sys.platform == "linux" else None,
        )
        self._on_first_stack = on_first_stack
        self._output = bytearray()
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def _relay(self) -> None:
        assert self.process.stderr is not None
        while chunk := os.read(self.process.stderr.fileno(), 65536):
            self._output += chunk
            del self._output[:-_KEPT_BYTES]
            with contextlib.suppress(OSError):
                sys.stderr.buffer.write(chunk)
                sys.stderr.flush()
            if self._on_first_stack is not None and re.search(FATAL.encode(), chunk, re.MULTILINE):
                self._on_first_stack(self.process)
                self._on_first_stack = None
        self.process.stderr.close()

    def output(self) -> str:
        """Return the end of the script's stderr, once the script has ended."""
        self._reader.join(1.0)  # A process that it has left behind may hold the pipe for ever.
        return self._output.decode(errors="replace")


def examine_script(command: list[str], keep_stdout_clean: bool) -> list[Finding]:
    """Run a script to its end, and say why it ended."""
    source = read_script(command[0])
    with tempfile.TemporaryDirectory(prefix="safevec-doctor-", ignore_cleanup_errors=True) as folder:
        log = os.path.join(folder, "loaded")
        # The loader's own log has even a library that was loaded an instant before the crash.
        variables = {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": log}
        if sys.platform == "darwin":
            variables.update(DYLD_PRINT_LIBRARIES="1", DYLD_PRINT_TO_FILE=f"{log}.all")
        script = WatchedScript(command, variables, keep_stdout_clean, _say_soon_if_still_running)
        _wait(script.process)
        output = script.output()
        libraries = _loaded(Path(f"{log}.all" if sys.platform == "darwin" else f"{log}.{script.process.pid}"))
    return diagnose(script.process.returncode, output, libraries, source)


def _wait(process: subprocess.Popen[bytes]) -> None:
    try:
        process.wait()
    except KeyboardInterrupt:  # The script has had it too.
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(10)
        process.kill()
        process.wait()


def _say_soon_if_still_running(process: subprocess.Popen[bytes]) -> None:
    def say() -> None:
        if process.poll() is None:
            print(
                "\nsafevec doctor: one of the script's worker processes has died, with the stack above. "
                "If the script now waits for ever, press Ctrl-C for the findings.",
                file=sys.stderr,
            )

    timer = threading.Timer(5.0, say)
    timer.daemon = True
    timer.start()


def _loaded(log: Path) -> list[str]:
    """Return the native libraries that the loader's log names."""
    with contextlib.suppress(OSError):
        paths = re.findall(r"(?:calling init: |^dyld\S* [^/]*)(.+)$", log.read_text(errors="replace"), re.MULTILINE)
        return sorted({os.path.realpath(path) for path in paths if native.is_library(path)})
    return []
