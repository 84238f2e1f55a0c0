"""The workload of a vector. At each end of a worker it asks the episodes' ``Recovery``, and tells the report."""

from typing import Any

import gymnasium

from safevec._options import Options
from safevec._replay.archive import Archive, Episode, describe_stepping
from safevec._replay.journal import Journal, NotRepeatableError, calls_for
from safevec._replay.recording import CALL, Event, FirstReset, Replayed, ReplayFailed
from safevec._replay.recovery import Recovery
from safevec._reports.faults import Bug, Fault
from safevec._reports.report import CrashReport, name_envs
from safevec._supervisor.policy import CRASHES_AT_ONE_STEP
from safevec._supervisor.supervisor import Supervisor
from safevec._supervisor.workload import Aftermath, End, Workload
from safevec._transport import requests
from safevec._transport.messages import Changed, Failure, Phase, Stable, StepPlan

# The report says this until the successor is built. It stays if the trainer dies or closes before that.
_STILL_RESTARTING = "its restart had not finished"
_IN_A_REQUEST = (Phase.RESET, Phase.STEP, Phase.AUTORESET, Phase.CALL, Phase.RENDER)


class Resumer(Workload):
    """Holds a ``Recovery`` for each environment. ``spaces`` are those of one row's observation and action."""

    def __init__(
        self,
        options: Options,
        supervisor: Supervisor,
        journal: Journal,
        archive: Archive,
        plan: StepPlan,
        spaces: tuple[gymnasium.Space, gymnasium.Space],
    ) -> None:
        self._is_wanted = options.on_crash == "resume"
        self._reporter = supervisor.reporter
        self._requests = supervisor.requests
        self._call_bugs = supervisor.call_bugs
        self._journal = journal
        self._archive = archive
        self._stepping = describe_stepping(plan, spaces) if archive.is_wanted else None
        most_attempts = max(CRASHES_AT_ONE_STEP, options.max_consecutive_restarts + 1)
        self.recoveries = [
            Recovery(env, journal, most_attempts, self._reporter.warn_once) for env in supervisor.history.envs
        ]

    def on_message(self, worker: int, message: Any) -> None:
        """Pass a message on to the recovery that it concerns."""
        match message:
            case FirstReset(env, origin):
                self.recoveries[env].on_first_reset(origin)
            case Replayed(env, not_carried):
                self.recoveries[env].on_replayed(not_carried)
            case ReplayFailed():
                self.recoveries[message.env].on_replay_failed(message)
            case Stable(env):
                self.recoveries[env].on_stable()
            case Changed() if message.call is not None:
                for env in message.envs:
                    self.recoveries[env].before_setting(message.request)

    def on_bug(self, worker: int, envs: range, failure: Failure) -> None:
        """A call that raised never reached the worker's later environments, so no replay may make it there."""
        if requests.operation_of(failure.request) == requests.CALL:
            self._journal.cut_call(failure.request, envs[failure.local_index])

    def on_end(self, end: End) -> Aftermath:
        """Decide which of the worker's episodes go on in its successor."""
        recoveries = self.recoveries[end.envs.start : end.envs.stop]
        for recovery in recoveries:
            recovery.before_end()
        self._drop_abandoned_call(end)
        is_repeat = self._is_repeat(end)
        # A worker also leaves of its own accord for a load, and before it is built if a replay has failed.
        is_recycle = end.fault is None and end.was_built and not any(each.is_loading for each in recoveries)
        # The user sees this reason only if another crash or a recording comes before the next episode begins.
        why_not = None if self._is_wanted else "an earlier crash had cut its episode short"
        if is_recycle:
            why_not = "its worker had just been recycled"
        for recovery in recoveries:
            recovery.on_end(end, why_not)
        if end.fault is not None and self._is_wanted:
            self._reporter.amend(end.worker, why_not_resumed=_STILL_RESTARTING)
        if not all(recovery.goes_on for recovery in recoveries):
            self._report_outcome(end.worker, end.envs)
        return Aftermath(
            is_recycle,
            resuming={env for env in end.envs if self.recoveries[env].goes_on},
            keep_seeds={env for env in end.envs if self.recoveries[env].keeps_seed},
            is_repeat=is_repeat,
            attempts=max(len(recovery.attempts) for recovery in recoveries),
        )

    def on_giving_up(self, worker: int) -> None:
        """Correct the report, which was waiting for a restart."""
        report = self._reporter.crashes[-1]
        if report.why_not_resumed == _STILL_RESTARTING:
            self._reporter.amend(worker, why_not_resumed="it crashed more than max_consecutive_restarts times in a row")

    def _is_repeat(self, end: End) -> bool:
        """Return whether this crash came of trying to resume. A truncation would have been spared it."""
        if end.fault is None or end.fault.phase in (Phase.START, Phase.BUILD):
            return False
        return any(self.recoveries[env].attempts for env in end.fault.suspects(end.envs))

    def _drop_abandoned_call(self, end: End) -> None:
        """A method that hung, and that the user gave up on, would hang every successor too."""
        calls = self._requests.calls
        fault = end.fault
        if (
            fault is None
            or calls.awaited
            or not calls.is_in_flight(end.worker)
            or calls.asked[end.worker] != fault.request
        ):
            return
        text = f"{name_envs(end.envs)} crashed in this call after it was interrupted. Make it again."
        failure = Failure(fault.phase, fault.local_index or 0, fault.request, ("crash",), text, (), "", None)
        self._call_bugs[end.worker] = Bug(failure, end.envs, None)
        calls.drop_request(end.worker)
        self._journal.forget_call(fault.request)

    def on_built(self, worker: int, envs: range) -> None:
        """All of the worker's replays are behind it, so the outcome of its crashes is known."""
        self._report_outcome(worker, envs)

    def _report_outcome(self, worker: int, envs: range) -> None:
        cut = [env for env in envs if not self.recoveries[env].goes_on]
        not_carried = {name: None for env in envs if env not in cut for name in self.recoveries[env].not_carried}

        def outcome(report: CrashReport) -> dict[str, Any]:
            if not report.resumed and report.why_not_resumed is None:  # Nobody tried to undo this crash.
                return {}
            if not cut:
                return {"resumed": True, "why_not_resumed": None, "not_carried": tuple(not_carried)}
            env = report.env if report.env in cut else cut[0]
            reason = self.recoveries[env].reason
            return {"resumed": False, "why_not_resumed": reason if len(envs) == 1 else f"environment {env}: {reason}"}

        self._reporter.amend_each(worker, outcome)

    def handover(self, env: int) -> Any:
        """Return the recording and the checkpoint that this environment's next process goes on from."""
        return self.recoveries[env].handover()

    def episode_step(self, env: int) -> int | None:
        """Return how many steps the environment has finished in its episode, if that is known."""
        return self._journal.steps(env)

    def write_recording(self, worker: int, envs: range, fault: Fault, is_crash: bool) -> str | None:
        """Write the episode that led to this fault, if the user wants that."""
        if not self._archive.is_wanted:
            return None
        env = envs[fault.local_index or 0]
        fatal = self._request_in_flight(worker, env, fault.request) if fault.phase in _IN_A_REQUEST else None
        try:
            episode = Episode(self._stepping, self.recoveries[env].recording().plain(), None, fatal)
        except NotRepeatableError as error:
            episode = Episode(self._stepping, None, str(error), fatal)
        return self._archive.write(worker, env, fault, episode, is_crash)

    def _request_in_flight(self, worker: int, env: int, request: int) -> Event | None:
        if requests.operation_of(request) != requests.CALL:
            return self._journal.in_flight(env)
        calls = calls_for(env, self._requests.mailboxes.read(self._requests.call_mailbox(worker)))
        return (CALL, calls[0], None) if calls else None
