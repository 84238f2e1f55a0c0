"""What is known about one crash."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from safevec._errors import SafeVecError
from safevec._public import Stored, public

_SHOWN_STDOUT_LINES = 5
_SHOWN_STDERR_LINES = 15
# These are the control characters but tab and newline, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@public
@dataclass(frozen=True, kw_only=True)
class CrashReport(Stored):
    """All that is known about one crash.

    ``str(report)`` is for people. Seeds and ports are in the order of ``envs``.
    """

    envs: tuple[int, ...]
    """All environments of the worker."""
    env: int | None
    """The one that was running, if that is known."""
    operation: str
    """start, build, reset, step, autoreset, render, idle, close, task, replay, or the name of a call."""
    cause: str
    """A signal's name, ``exit code N``, ``time-out after N s``, or an exception."""
    stack: str
    stderr: str
    time: datetime
    pid: int
    old_seeds: tuple[int | None, ...]
    old_ports: tuple[int | None, ...]
    new_seeds: tuple[int | None, ...] = ()
    new_ports: tuple[int | None, ...] = ()
    hint: str | None = None
    not_replayed: tuple[str, ...] = ()
    """Methods that took arguments, returned None or updated an attribute, whose effect the new environment lacks."""
    task: int | None = None
    """In an ``EpisodePool``, the number of the episode or task."""
    node: str | None = None
    """On Ray, the worker's node."""
    recovery_seconds: float | None = None
    """From noticing the crash to the new worker being ready."""
    stdout: str = ""
    """The last that Python code printed."""
    name: str | None = None
    """The option of that name."""
    episode_step: int | None = None
    """How many steps the running environment had finished in its episode, if that is known."""
    resumed: bool = False
    """Whether all of ``envs`` went on where they were, so that the learner saw nothing."""
    why_not_resumed: str | None = None
    """Only with ``on_crash="resume"``."""
    recording: str | None = None
    """With ``recordings=``, the file for ``safevec reproduce``."""
    not_carried: tuple[str, ...] = ()
    """Attributes that outlive a reset and that a resume could not bring back, so that later numbers may differ."""

    def __str__(self) -> str:
        steps = "" if self.episode_step is None else f", after step {self.episode_step} of its episode"
        node = f", node {self.node}" if self.node else ""
        lines = [
            f"{self._who()} crashed during {self.operation}: {self.cause}",
            f"  at {self.time:%Y-%m-%d %H:%M:%S}, pid {self.pid}{node}{steps}",
        ]
        if self.env is not None and len(self.envs) > 1:
            lines.append(f"  the process held {name_envs(self.envs)}")
        if self.new_seeds:
            lines.append(f"  restart: {self._changes()}")
        if outcome := self._outcome():
            lines.append(f"  {outcome}")
        if self.recording:
            lines.append(f"  to make it happen again: safevec reproduce {shlex.quote(self.recording)}")
        if self.not_replayed:
            lines.append(f"  not replayed (see replay_methods): {', '.join(self.not_replayed)}")
        for title, text in (
            ("Python stack", users_frames(self.stack)),
            ("last output on stdout", "\n".join(self.stdout.splitlines()[-_SHOWN_STDOUT_LINES:])),
            ("last output on stderr", "\n".join(self.stderr.splitlines()[-_SHOWN_STDERR_LINES:])),
        ):
            if text.strip():
                lines += [f"  {title}:", textwrap.indent(text.strip("\n"), "    ")]
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return harmless("\n".join(lines))

    def _who(self) -> str:
        who = name_envs(self.envs if self.env is None else (self.env,))
        if self.task is not None:
            who = f"task {self.task} ({who})"
        return who if self.name is None else f"{self.name}: {who}"

    def _outcome(self) -> str:
        """Say whether the episode was resumed, or nothing if that was not tried."""
        if not self.resumed:
            return f"not resumed: {self.why_not_resumed}" if self.why_not_resumed else ""
        if self.not_carried:
            return (
                f"resumed, but later numbers may differ, since this was not carried over: {', '.join(self.not_carried)}"
            )
        if self.not_replayed:
            return "resumed, with the plain data that methods had set, but not with what they did to a simulator"
        return "resumed: nothing is lost, but whatever the replayed steps print, log or write is there twice"

    def _changes(self) -> str:
        shown = 0 if self.env is None else self.envs.index(self.env)
        text = f"seed {self.old_seeds[shown]} -> {self.new_seeds[shown]}"
        new_port = self.new_ports[shown] if self.new_ports else None
        if self.old_ports[shown] or new_port:
            text += f", port {self.old_ports[shown]} -> {new_port or 'not yet leased'}"
        return text if self.recovery_seconds is None else f"{text}, ready in {self.recovery_seconds:.2f} s"


@public
class CrashLoopError(SafeVecError):
    """An environment crashed more than ``max_consecutive_restarts`` times in a row.

    ``report`` is that of the last crash. From an ``EpisodePool``, ``results`` has all that was finished, by index.
    """

    def __init__(self, message: str, report: CrashReport) -> None:
        super().__init__(message)
        self.report = report
        self.results: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.report), {"results": self.results}


def name_envs(envs: tuple[int, ...] | range) -> str:
    """Return "environment 3", or "environments 0 to 3"."""
    return f"environment {envs[0]}" if len(envs) == 1 else f"environments {envs[0]} to {envs[-1]}"


def harmless(text: str) -> str:
    """Spell out control characters, so that a simulator's output cannot drive the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found.group())[1:-1], text.replace("\r\n", "\n"))


def users_frames(stack: str) -> str:
    """Return faulthandler's dump without the frames that are the same in every worker."""
    ours = r'File "(<string>|.*[/\\](safevec[/\\](?!_cli)_|multiprocess[/\\])[\w/\\]+\.py)", line \d+ in'
    lines = [line for line in stack.splitlines() if not re.search(ours, line)]
    return "\n".join(line for line in lines if line and not line.startswith("Extension modules:"))
