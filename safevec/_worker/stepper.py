"""Steps, resets and calls a worker's environments, and writes the results to shared memory."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from safevec._system.blackbox import PHASE, POSITION
from safevec._system.shared_file import SharedFile
from safevec._transport.buffers import Buffers
from safevec._transport.messages import (
    Access,
    Attach,
    Autoreset,
    Call,
    Calm,
    Ended,
    Keepsakes,
    Phase,
    Reset,
    Results,
    Retiring,
    Step,
    Values,
)
from safevec._worker import calls, keepsakes
from safevec._worker.host import Host
from safevec._worker.outbox import Outbox
from safevec._worker.returns import NUMBERS, Conformer, checked_reset, checked_step, explain_old_step
from safevec._worker.revival import Revived
from safevec._worker.rows import ActionRows, ResultRows

CALM_STEPS = 10_000
_STEP, _AUTORESET, _CALL, _RENDER = map(int, (Phase.STEP, Phase.AUTORESET, Phase.CALL, Phase.RENDER))
_READS = (Access.METHOD, Access.METHOD_OR_GET, Access.GET)


class Stepper:
    _last_step: Step
    _last_positions: Sequence[int]
    _plain_actions: np.ndarray | None

    def __init__(self, host: Host, attach: Attach, shared: SharedFile, outbox: Outbox) -> None:
        self._host, self._outbox, self._words = host, outbox, host.words
        self._envs, self._first = host.envs, host.first_index
        self._same_step = attach.autoreset is Autoreset.SAME_STEP
        self._next_step = attach.autoreset is Autoreset.NEXT_STEP
        self._positions = range(len(self._envs))
        buffers = Buffers(shared, attach.env_count, attach.observations, attach.actions)
        mine = slice(self._first, self._first + len(self._envs))
        conformer = Conformer(attach.observations, outbox)
        self._results = Results({}, {}, {})  # of the call in progress
        self._slots = [
            ResultRows(slot, mine, attach.observations, conformer, self._results.loose) for slot in buffers.slots
        ]
        self._actions = ActionRows(buffers, mine, attach.actions)
        self._steps: list[Callable[[Any], Any]] = [env.step for env in self._envs]
        self._reset_due = [False] * len(self._envs)
        self._revived: dict[int, Revived] = {}
        for index, revival in attach.revivals.items():
            position = index - self._first
            revived = Revived(self._envs[position], host.contexts[position].seed, revival)
            self._revived[position], self._steps[position] = revived, revived.step
            self._reset_due[position] = revival.owed is None
        self._normalising = [keepsakes.has_statistics(env) for env in self._envs]
        self._restless = {position for position in self._positions if host.contexts[position].restarts}
        self._counts_episodes = bool(self._restless) or any(self._normalising) or host.recycler.active
        self._steps_until_calm = CALM_STEPS * len(self._envs)
        self._retiring = False
        # Until its reset, the learner may still read or render a finished episode.
        self._retires_at_reset = not self._same_step and len(self._envs) == 1
        self._settled: set[int] = set()  # in this step: posted as ended, or only reset

    def step(self, request: Step) -> Results | Retiring | None:
        positions = self._positions if request.envs is None else [index - self._first for index in request.envs]
        self._last_step, self._plain_actions = request, self._actions.plain_view(request)
        self._last_positions = positions
        return self.step_again(request.slot)

    def step_again(self, slot: int) -> Results | Retiring | None:
        """Like the last step, with the actions that lie in shared memory now. This is the hot path."""
        positions, plain, rows = self._last_positions, self._plain_actions, self._slots[slot]
        actions = self._actions.read(self._last_step, positions) if plain is None else plain.copy()
        words, steps, reset_due = self._words, self._steps, self._reset_due
        infos, reset_infos, loose = self._results
        if infos or reset_infos or loose or self._settled:
            self._start_afresh()
        rows.clear_flags(positions)
        words[PHASE] = _STEP
        for position, action in zip(positions, actions):  # noqa: B905
            words[POSITION] = position
            if reset_due[position]:
                if self._retiring and self._retires_at_reset:
                    return Retiring()
                self._settled.add(position)
                rows.write_reset(position, self._autoreset(position, infos))
                continue
            try:
                result = steps[position](action)
            except ValueError as error:
                explain_old_step(error, self._first + position)
                raise
            try:
                observation, reward, terminated, truncated, info = result
                usual = terminated is False and truncated is False and type(reward) in NUMBERS and type(info) is dict
            except (TypeError, ValueError):
                usual = False
            if not usual:
                observation, reward, terminated, truncated, info = checked_step(result, self._first + position)
                rows.terminated[position], rows.truncated[position] = terminated, truncated
            rows.rewards[position] = reward
            rows.write(position, observation)
            if terminated or truncated:
                self._end_episode(position, observation, info, rows)
            elif info:
                infos[self._first + position] = info
        if self._counts_episodes:
            if self._restless:
                self._count_calm_steps(len(positions))
            if self._retiring and not self._retires_at_reset:
                return self._retire(positions, rows)
        return self._results if infos or reset_infos or loose else None

    def _start_afresh(self) -> None:
        for table in (*self._results, self._settled):
            table.clear()

    def reset(self, request: Reset) -> Results | Retiring:
        if self._retiring and self._retires_at_reset:
            return Retiring()
        rows = self._slots[request.slot]
        self._start_afresh()
        self._words[PHASE] = Phase.RESET
        for index, given in request.arguments.items():
            arguments = copy.deepcopy(given) if given.get("options") else given  # neighbours share nothing
            position = self._words[POSITION] = index - self._first
            if arguments["seed"] is not None:
                self._host.note_seed(position, arguments["seed"])
            elif position in self._revived:
                arguments["seed"] = self._revived[position].seed
            observation, info = checked_reset(self._envs[position].reset(**arguments), index)
            self._begin_episode(position)
            rows.write_reset(position, observation)
            if info:
                self._results.reset_infos[index] = info
        return self._results

    def call(self, request: Call) -> Values:
        access, name, envs, args, kwargs, muted = request
        reads, changes = access in _READS, bool(args or kwargs)
        rendering = reads and name == "render"
        values: list[Any] = []
        for index in envs:
            position = self._words[POSITION] = index - self._first
            if index in muted:
                values.append(None)
                continue
            revived = self._revived.get(position)
            if revived is not None and revived.ever_reset and reads:
                self._words[PHASE] = Phase.RESET
                revived.begin()
            self._words[PHASE] = _RENDER if rendering else _CALL
            own = copy.deepcopy(request) if changes and len(envs) > 1 else request  # neighbours share nothing
            value = calls.perform(self._envs[position], own)
            if changes:
                self._post_statistics(position)
                if revived is not None:
                    revived.begin_again()
            # Neighbours' renderers may share one frame buffer.
            values.append(value.copy() if rendering and isinstance(value, np.ndarray) else value)
        return Values(values)

    def _end_episode(self, position: int, observation: Any, info: dict[str, Any], rows: ResultRows) -> None:
        index = self._first + position
        if self._counts_episodes and position not in self._revived:
            if position in self._restless:
                self._calm([position])
            self._retiring |= self._host.recycler.due_after_episode()
            self._post_statistics(position)
        if self._same_step:
            if self._counts_episodes:
                self._settled.add(position)
            self._outbox.post(Ended(index, observation, *rows.outcome(position), info))
            if not self._retiring:
                rows.write(position, self._autoreset(position, self._results.reset_infos))
            return
        self._reset_due[position] = self._next_step
        if info:
            self._results.infos[index] = info

    def _post_statistics(self, position: int) -> None:
        if self._normalising[position]:
            self._outbox.post(Keepsakes(self._first + position, keepsakes.save(self._envs[position])))

    def _autoreset(self, position: int, infos: dict[int, dict[str, Any]]) -> Any:
        self._words[PHASE] = _AUTORESET
        revived = self._revived.get(position)
        result = self._envs[position].reset() if revived is None else revived.begin()
        observation, info = checked_reset(result, self._first + position)
        if revived is not None or self._next_step:
            self._begin_episode(position)
        self._words[PHASE] = _STEP
        if info:
            infos[self._first + position] = info
        return observation

    def _begin_episode(self, position: int) -> None:
        self._reset_due[position] = False
        if self._revived.pop(position, None) is not None:
            self._steps[position] = self._envs[position].step

    def _count_calm_steps(self, steps: int) -> None:
        self._steps_until_calm -= steps
        if self._steps_until_calm <= 0:
            self._calm(list(self._restless))

    def _calm(self, positions: Iterable[int]) -> None:
        for position in positions:
            self._restless.remove(position)
            self._outbox.post(Calm(self._first + position))

    def _retire(self, positions: Sequence[int], rows: ResultRows) -> Retiring:
        """Leave each environment's real step for the successor to deliver, as the last of its episode."""
        for position in positions:
            index = self._first + position
            self._post_statistics(position)
            if position not in self._settled:
                reward, terminated, truncated = rows.outcome(position)
                info = self._results.infos.get(index, {})
                self._outbox.post(
                    Ended(index, rows.read(position), reward, terminated, truncated or not terminated, info)
                )
        return Retiring()
