"""``recordings=``: gathers all that it takes to make one fault happen again, and keeps the latest files."""

import os
from collections import deque
from contextlib import suppress
from typing import Any

from safevec._options import Options
from safevec._reports import recording_file
from safevec._reports.faults import Fault
from safevec._reports.reporter import Reporter
from safevec._supervisor.blueprint import Blueprint
from safevec._supervisor.history import History
from safevec._transport.journal import NotRepeatableError, calls_for
from safevec._transport.messages import Phase
from safevec._transport.recording import CALL, Event
from safevec._transport.requests import OPERATION, Operation, Requests

MOST_FILES = 50
_IN_A_REQUEST = (Phase.RESET, Phase.STEP, Phase.AUTORESET, Phase.CALL, Phase.RENDER)


class Archive:
    def __init__(
        self, options: Options, blueprint: Blueprint, history: History, requests: Requests, reporter: Reporter
    ) -> None:
        self.stepping: tuple[Any, ...] | None = None  # a row's spaces, encoded, and the rest of the plan
        self._options, self._blueprint, self._history = options.plain(), blueprint, history
        self._requests, self._reporter = requests, reporter
        self._paths: tuple[deque[str], deque[str]] = deque(), deque()  # so that exceptions cannot crowd out crashes

    def write(self, worker: int, envs: range, fault: Fault, crash: bool = True) -> str | None:
        """Gives the file's path."""
        if self._options.recordings is None:
            return None
        env, phase, request = envs[fault.position or 0], fault.phase, fault.request
        own, options, recording, why_not = self._history.envs[env], self._options, None, None
        try:
            recording = self._history.recording(env).plain()
        except NotRepeatableError as error:
            why_not = str(error)
        content = recording_file.Content(
            env=env,
            phase=phase.name.lower(),
            cause=fault.summary,
            seed=own.seed,
            restarts=own.restarts,
            ports=(options.base_port, options.ports_per_env),
            timeouts=(options.start_timeout, options.step_timeout),
            on_nan=options.on_nan,
            **self._blueprint.stored(worker, env),
            wrapper_state=own.wrapper_state,
            settings=list(own.replays.values()),
            stepping=self.stepping,
            recording=recording,
            why_not=why_not,
            fatal=self._fatal(worker, env, request) if phase in _IN_A_REQUEST else None,
        )
        try:
            self._paths[crash].append(recording_file.write(os.fspath(options.recordings or ""), options.name, content))
        except (OSError, ValueError) as error:
            self._reporter.warn_once("recordings", f"cannot write to recordings ({error}). Training goes on.")
            return None
        if sum(map(len, self._paths)) > MOST_FILES:
            self._reporter.warn_once("many recordings", f"only the latest {MOST_FILES} recordings of a run are kept.")
            with suppress(OSError):
                os.unlink(max(self._paths, key=len).popleft())
        return self._paths[crash][-1]

    def _fatal(self, worker: int, env: int, request: int) -> Event | None:
        if request & OPERATION != Operation.CALL:
            return None if self._history.journal is None else self._history.journal.in_flight(env)
        calls = calls_for(env, self._requests.mailboxes.read(self._requests.call_box(worker)))
        return (CALL, calls[0], None) if calls else None
