"""Decides, at each end of a worker, which of its episodes go on in the successor."""

from safevec._backends.interface import Death
from safevec._options import Options
from safevec._reports.faults import Fault
from safevec._reports.reporter import Reporter
from safevec._supervisor.history import EnvHistory, History
from safevec._supervisor.policy import CRASHES_AT_ONE_STEP
from safevec._transport.journal import NotRepeatableError
from safevec._transport.messages import NotResumed, Phase
from safevec._transport.recording import Recording

_DIFFERENCES_TOLERATED = 2
_AGAIN = "it crashed again before it got past that step"


class Resumer:
    def __init__(self, options: Options, history: History, reporter: Reporter) -> None:
        self._history, self._reporter, self._wanted = history, reporter, options.on_crash == "resume"
        self._most_attempts = max(CRASHES_AT_ONE_STEP, options.max_consecutive_restarts + 1)
        self._reports: dict[int, list[int]] = {}  # by worker, the crashes whose outcome is still open

    def is_repeat(self, envs: range, fault: Fault) -> bool:
        """Whether this crash came of trying to resume. A truncation would have been spared it."""
        return fault.phase not in (Phase.START, Phase.BUILD) and any(
            env.attempts and env.recording for env in self._history.suspects(envs, fault)
        )

    def is_loading(self, envs: range) -> bool:
        return any(env.loaded is not None for env in self._history.of(envs))

    def forget_loads(self, envs: range) -> None:
        """Those that a worker has answered."""
        for env in self._history.of(envs):
            if self._history.journal is not None and self._history.journal.has_answered(env.index, env.loaded_at):
                env.loaded = None

    def before_report(self, worker: int) -> None:
        if worker in self._reports:
            self._reporter.amend(worker, resumed=False, why_not_resumed=_AGAIN)

    def plan(self, worker: int, envs: range, fault: Fault | None, death: Death, recycled: bool) -> None:
        """Give each environment its recording, or none."""
        if (journal := self._history.journal) is None:
            return
        if recycled:
            self.served(worker)
        for env in self._history.of(envs):
            journal.drop_unanswered(env.index)
            try:
                env.recording = self._recording_of(env, recycled)
                if fault is not None and env in self._history.suspects(envs, fault):
                    self._count_attempt(env, fault, death)
            except NotRepeatableError as error:
                self._give_up(env, str(error))
        if fault is not None and self._wanted:
            self._reports.setdefault(worker, []).append(len(self._reporter.crashes) - 1)
            if any(env.recording is None for env in self._history.of(envs)):
                self._conclude(worker, envs)

    def _recording_of(self, env: EnvHistory, recycled: bool) -> Recording:
        if env.loaded is None and (recycled or not self._wanted):
            raise NotRepeatableError("its episode had been cut short already")
        recording = self._history.recording(env.index)
        if env.loaded is None and env.differences >= _DIFFERENCES_TOLERATED:
            raise NotRepeatableError("it has twice failed to repeat, and is not tried again")
        return recording

    def _count_attempt(self, env: EnvHistory, fault: Fault, death: Death) -> None:
        if env.recording is None or fault.phase in (Phase.START, Phase.BUILD):
            return
        env.attempts.append(death.progress.ticks if fault.phase is Phase.REPLAY else env.recording.steps + 1)
        env.steps_blamed += [env.attempts[-1]] * (fault.position is not None)
        if env.steps_blamed.count(env.attempts[-1]) >= CRASHES_AT_ONE_STEP:
            where = "in its first reset" if env.recording.start is None else f"at step {env.attempts[-1]}"
            raise NotRepeatableError(f"it crashed three times {where}")
        if len(env.attempts) > self._most_attempts:
            raise NotRepeatableError(f"it crashed {len(env.attempts)} times before it got back to that step")

    def _give_up(self, env: EnvHistory, why: str) -> None:
        assert self._history.journal is not None
        if env.loaded is not None and env.why_not is None and not env.seed_is_unused:
            self._reporter.warn_once(
                f"loaded {env.index} {env.loaded_at}",
                f"environment {env.index} cannot go on from the checkpoint, and its episode is truncated: {why}.",
            )
        env.recording, env.why_not, env.attempts, env.steps_blamed = None, why, [], []
        self._history.journal.forget(env.index, why)

    def not_resumed(self, message: NotResumed) -> None:
        env = self._history.envs[message.env]
        env.differences += message.differed and env.loaded is None
        if env.differences == _DIFFERENCES_TOLERATED and message.differed:
            self._reporter.warn_once(
                f"differs {env.index}",
                f"environment {env.index} has twice failed to repeat its episode, so its crashes are truncations from "
                f"now on: {message.why}. `safevec doctor ENV` checks whether an environment can be resumed.",
            )
        self._give_up(env, message.why)

    def built(self, worker: int, envs: range) -> None:
        if worker in self._reports:
            self._conclude(worker, envs)

    def served(self, worker: int) -> None:
        self._reports.pop(worker, None)

    def _conclude(self, worker: int, envs: range) -> None:
        cut = [env for env in self._history.of(envs) if env.recording is None]
        for number in self._reports[worker]:
            blamed = [env for env in cut if env.index == self._reporter.crashes[number].env] or cut
            why = blamed[0].why_not if blamed else None
            if why is not None and len(envs) > 1:
                why = f"environment {blamed[0].index}: {why}"
            self._reporter.amend_earlier(number, resumed=not cut, why_not_resumed=why)
