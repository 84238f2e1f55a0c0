"""Runs a probe in a process of its own, with a time-out, so that the doctor outlives what it finds."""

import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from safevec._cli.findings import Finding
from safevec._errors import BadValueError
from safevec._reports.faults import signal_name
from safevec._reports.hints import hint_from_text
from safevec._reports.report import users_frames
from safevec._system.process import Endpoints, WorkerProcess
from safevec._system.readiness import Readiness
from safevec._system.shared_file import SharedFile
from safevec._system.spawn import Surroundings
from safevec._transport.channel import Kind, ParentChannel, WorkerChannel
from safevec._transport.codec import decode, encode


class Begin(str):
    """Yielded by a probe: the check that a crash from here on belongs to."""


class Mistyped(str):
    """The command named something that does not exist."""


Probe = Callable[[], Iterator[Begin | Finding]]


def run_probe(probe: Probe, timeout: float, fix: str) -> list[Finding]:
    """``fix`` is the advice for a crash whose cause is not a known one."""
    with closing(SharedFile.create("buffers")) as unused, closing(Readiness()) as readiness:
        process = WorkerProcess(f"{__name__}:serve", Surroundings.capture(), unused)
        channel = ParentChannel(process.socket, process.blackbox.channel, process.mailbox)
        try:
            readiness.add(process.socket.fileno())
            channel.send(1, Kind.MESSAGE, encode(probe), ring_back=True)
            return _findings(process, channel, _wait(process, channel, readiness, timeout), timeout, fix)
        finally:
            channel.release()
            process.release()


def _wait(process: WorkerProcess, channel: ParentChannel, readiness: Readiness, timeout: float) -> bool:
    """False if the time ran out."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        if readiness.poll(0.2) or process.has_exited():
            return True
    return False


def _findings(process: WorkerProcess, channel: ParentChannel, in_time: bool, timeout: float, fix: str) -> list[Finding]:
    stack = "" if in_time else process.stack()
    reply = channel.receive()
    exit_code = process.finish() if reply is None else 0
    items = decode(channel.posted() if reply is None else reply[2])
    for item in items:
        if isinstance(item, Mistyped):
            raise BadValueError(item)
    findings = [item for item in items if isinstance(item, Finding)]
    if reply is None:
        check = next((item for item in reversed(items) if isinstance(item, Begin)), "start")
        cause = f"hung for {timeout:g} s" if not in_time else describe_exit(exit_code)
        output = process.blackbox.output()
        evidence = f"{users_frames(stack or process.blackbox.new_stacks())}\n{output}".strip()
        findings.append(Finding(str(check), "broken", cause, hint_from_text(output) or fix, evidence))
    return findings


def describe_exit(code: int | None) -> str:
    return f"killed by {signal_name(-code)}" if code is not None and code < 0 else f"exited with code {code}"


def serve(endpoints: Endpoints) -> None:
    os.dup2(2, 1)  # the doctor's own output may be JSON
    channel = WorkerChannel(endpoints.socket, endpoints.box.channel, endpoints.mailbox)
    channel.receive()
    (probe,) = decode(channel.payload())
    check = "start"

    def post(item: Any) -> None:
        channel.post([encode(item)])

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
    channel.reply(Kind.DONE)
