"""``recordings=``: gathers all that it takes to make one fault happen again, and keeps the latest files."""

import os
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium

from safevec._options import Options
from safevec._replay import recording_file
from safevec._replay.recording import Event
from safevec._reports.faults import Fault
from safevec._reports.reporter import Reporter
from safevec._supervisor.blueprint import Blueprint
from safevec._supervisor.history import History
from safevec._supervisor.workload import Workload
from safevec._transport.codec import encode
from safevec._transport.messages import StepPlan

MOST_FILES = 50


class Episode(NamedTuple):
    """The fields of a recording's file that say how the environment was stepped."""

    stepping: tuple[Any, ...] | None
    recording: tuple[Any, ...] | None
    why_not: str | None
    fatal: Event | None


def describe_stepping(plan: StepPlan, spaces: tuple[gymnasium.Space, gymnasium.Space]) -> tuple[Any, ...]:
    """Return a plan as plain data, from which ``safevec reproduce`` makes it again."""
    return encode(spaces), plan.table.rows, plan.table.grouped, plan.autoreset.value, plan.vector_rewards


class Archive:
    """Writes one file for each crash and each exception."""

    def __init__(self, options: Options, blueprint: Blueprint, history: History, reporter: Reporter) -> None:
        self.is_wanted = options.recordings is not None
        self._options = options.plain()
        self._blueprint = blueprint
        self._history = history
        self._reporter = reporter
        # The two are kept apart, so that many exceptions cannot crowd out the crashes.
        self._crash_files: deque[str] = deque()
        self._exception_files: deque[str] = deque()

    def write(self, worker: int, env: int, fault: Fault, episode: Episode, is_crash: bool) -> str | None:
        """Write a file, and return its path. If that fails, warn and return None."""
        options = self._options
        history = self._history.envs[env]
        content = recording_file.Content(
            env=env,
            phase=fault.phase.name.lower(),
            cause=fault.summary,
            seed=history.seeds.current,
            restarts=history.crashes.restarts,
            ports=(options.base_port, options.ports_per_env),
            timeouts=(options.start_timeout, options.step_timeout),
            on_nan=options.on_nan,
            wrapper_state=history.kept.wrapper_state,
            settings=list(history.kept.settings.values()),
            **self._blueprint.for_recording(worker, env),
            **episode._asdict(),
        )
        try:
            path = recording_file.write(options.recordings, options.name, content)
        except (OSError, ValueError) as error:
            self._reporter.warn_once("recordings", f"cannot write to recordings ({error}). Training goes on.")
            return None
        (self._crash_files if is_crash else self._exception_files).append(path)
        if len(self._crash_files) + len(self._exception_files) > MOST_FILES:
            self._reporter.warn_once("many recordings", f"only the latest {MOST_FILES} recordings of a run are kept.")
            with suppress(OSError):
                os.unlink(max(self._exception_files, self._crash_files, key=len).popleft())
        return path


class RecordingWhileBuilding(Workload):
    """The workload of a vector during its first build, when there is no episode yet, but a factory may crash."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive

    def write_recording(self, worker: int, envs: range, fault: Fault, is_crash: bool) -> str | None:
        """Write how the environment was being built, if the user wants that."""
        if not self._archive.is_wanted:
            return None
        episode = Episode(None, None, "it had not been reset", None)
        return self._archive.write(worker, envs[fault.local_index or 0], fault, episode, is_crash)
