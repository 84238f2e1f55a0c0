"""``safevec doctor --script``: runs a script as it is, and records what a fatal signal would erase."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO

from safevec._cli import native
from safevec._cli.diagnosis import FATAL, diagnose
from safevec._cli.findings import Finding
from safevec._errors import BadValueError

_KEPT_BYTES = 256 * 1024


def examine_script(command: list[str], keep_stdout_clean: bool) -> list[Finding]:
    if not os.path.isfile(command[0]):
        raise BadValueError(f"there is no file {command[0]!r}")
    with tempfile.TemporaryDirectory(prefix="safevec-doctor-", ignore_cleanup_errors=True) as folder:
        log = os.path.join(folder, "loaded")
        # The loader's own log has even a library that was loaded an instant before the crash.
        watching = {"PYTHONFAULTHANDLER": "1", "LD_DEBUG": "files", "LD_DEBUG_OUTPUT": log}
        if sys.platform == "darwin":
            watching.update(DYLD_PRINT_LIBRARIES="1", DYLD_PRINT_TO_FILE=f"{log}.all")
        process = subprocess.Popen(
            [sys.executable, *command],
            env={**os.environ, **watching},
            stdout=sys.stderr if keep_stdout_clean else None,
            stderr=subprocess.PIPE,
        )
        output = bytearray()
        reader = threading.Thread(target=_relay, args=(process, output), daemon=True)
        reader.start()
        _wait(process)
        reader.join(1.0)  # not for ever: a process that it left behind may hold the pipe
        libraries = _loaded(Path(f"{log}.all" if sys.platform == "darwin" else f"{log}.{process.pid}"))
    source = Path(command[0]).read_text(errors="replace")
    return diagnose(process.returncode, output.decode(errors="replace"), libraries, source)


def _wait(process: subprocess.Popen[bytes]) -> None:
    try:
        process.wait()
    except KeyboardInterrupt:  # the script has had it too
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(10)
        process.kill()
        process.wait()


def _relay(process: subprocess.Popen[bytes], output: bytearray) -> None:
    stream: IO[bytes] | None = process.stderr
    assert stream is not None
    notice = None
    while chunk := os.read(stream.fileno(), 65536):
        output += chunk
        del output[:-_KEPT_BYTES]
        with contextlib.suppress(OSError):
            sys.stderr.buffer.write(chunk)
            sys.stderr.flush()
        if notice is None and re.search(FATAL.encode(), chunk, re.MULTILINE):
            notice = threading.Timer(5.0, _say_if_still_running, (process,))
            notice.daemon = True
            notice.start()


def _say_if_still_running(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        print(
            "\nsafevec doctor: one of the script's worker processes has died, with the stack above. "
            "If the script now waits for ever, press Ctrl-C for the findings.",
            file=sys.stderr,
        )


def _loaded(log: Path) -> list[str]:
    with contextlib.suppress(OSError):
        paths = re.findall(r"(?:calling init: |^dyld\S* [^/]*)(.+)$", log.read_text(errors="replace"), re.MULTILINE)
        return sorted({os.path.realpath(path) for path in paths if native.is_library(path)})
    return []
