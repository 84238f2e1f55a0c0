"""Runs a probe in a process of its own, with a time-out, so that the doctor outlives what it finds."""

import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from safevec._cli.findings import Finding
from safevec._errors import BadValueError
from safevec._reports.exit_codes import is_fault, name_of_exit
from safevec._reports.hints import hint_from_text
from safevec._reports.report import users_frames
from safevec._system.memory.shared_file import SharedFile
from safevec._system.process.spawn import Surroundings
from safevec._system.process.worker_process import Endpoints, WorkerProcess, start_process
from safevec._system.waiting import Readiness, wait_until
from safevec._transport.codec import decode, encode
from safevec._transport.connection import Connection


class Begin(str):
    """A probe yields this with the name of its next check, to which any crash from then on belongs."""


class Mistyped(str):
    """A probe's process sends this if the command named something that does not exist."""


Probe = Callable[[], Iterator[Begin | Finding]]


def run_probe(
    probe: Probe,
    timeout: float,
    fix: str,
    timeout_of: Callable[[Begin], float] | None = None,
    variables: dict[str, str] | None = None,
) -> list[Finding]:
    """Run a probe, and return its findings, with one more if it crashed or hung.

    ``fix`` is the advice for a crash of no known cause. ``timeout_of`` gives each check a time-out of its own, and the
    process gets the environment ``variables``.
    """
    with closing(SharedFile.create("requests")) as unused, closing(Readiness()) as readiness:
        surroundings = Surroundings.capture()
        surroundings.environ.update(variables or {})
        process = start_process(f"{__name__}:serve", surroundings, [unused])
        try:
            connection = Connection(process.socket, blocking=False)
            readiness.add(process.socket.fileno())
            connection.send(encode(probe))
            items: list[Any] = []
            deadline = time.monotonic() + timeout
            running = True
            while running and not (items and items[-1] is None) and time.monotonic() < deadline:
                readiness.poll(0.2)
                running = not process.has_exited()
                connection.flush()
                for message in connection.receive():
                    items += decode(message)
                    if timeout_of is not None and isinstance(items[-1], Begin):
                        timeout = timeout_of(items[-1])
                        deadline = time.monotonic() + timeout
                running &= not connection.ended
            return _findings(process, items, f"hung for {timeout:g} s" if running else None, fix)
        finally:
            process.release()


def _findings(process: WorkerProcess, items: list[Any], hang: str | None, fix: str) -> list[Finding]:
    """Sort out what a probe has sent. One that came to its end has sent None last."""
    for item in items:
        if isinstance(item, Mistyped):
            raise BadValueError(item)
    findings = [item for item in items if isinstance(item, Finding)]
    if None not in items:
        if hang:
            process.abort()
            wait_until(process.has_exited, 2.0)
        exit_code = process.finish()
        check = next((item for item in reversed(items) if isinstance(item, Begin)), "start")
        output = process.status.stderr.text()
        stack = process.status.new_stacks()
        evidence = f"{users_frames(stack)}\n{output}".strip()
        cause = hang or describe_exit(exit_code, stack)
        findings.append(Finding(str(check), "broken", cause, hint_from_text(output) or fix, evidence))
    return findings


def describe_exit(code: int | None, stack: str = "") -> str:
    """Return how a process ended, in words."""
    if code is not None and is_fault(code, stack):
        return f"killed by {name_of_exit(code, stack)}"
    return f"exited with code {code}"


def serve(endpoints: Endpoints) -> None:
    """In the new process, run the probe, and send each item as it comes."""
    os.dup2(2, 1)  # The environment's output must not get into the doctor's, which may be JSON.
    connection = Connection(endpoints.socket, blocking=True)
    while not (messages := connection.receive()):
        if connection.ended:
            return
    (probe,) = decode(messages[0])
    check = "start"

    def post(item: Any) -> None:
        connection.send(encode(item))

    try:
        for item in probe():
            check = str(item) if isinstance(item, Begin) else check
            post(item)
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if isinstance(error, BadValueError) and check == "build":
            post(Mistyped(error))
        else:
            own_fix = "" if isinstance(error, BadValueError) else "See the traceback below."
            post(Finding(check, "broken", text, hint_from_text(text) or own_fix, traceback.format_exc()))
    post(None)
