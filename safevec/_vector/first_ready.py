"""Steps environments one by one, and hands out whichever are ready first."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safevec._backends.backend import Request
from safevec._errors import BadValueError, MisuseError
from safevec._supervisor.seat import Seat
from safevec._system.interrupts import uninterrupted
from safevec._transport.messages import Ended, Reset
from safevec._vector.actions import Dtypes
from safevec._vector.environments import Environments


@dataclass(slots=True)
class Arrival:
    info: dict[str, Any] = field(default_factory=dict)
    reset_info: dict[str, Any] = field(default_factory=dict)
    ended: Ended | None = None


class FirstReady:
    """Each environment is *busy*, *ready*, or with the learner. Ready ones leave in order of arrival."""

    lockstep = False

    def __init__(self, environments: Environments) -> None:
        self._environments, self._supervisor = environments, environments.supervisor
        self._store = environments.store
        self._busy: set[int] = set()
        self._ready: dict[int, Arrival] = {}
        self._errors: list[BaseException] = []
        self._routine_steps: dict[tuple[Seat, int, Dtypes], Request] = {}
        self._shaken = False  # by an interrupt

    def begin_reset(self, arguments: dict[int, dict[str, Any]]) -> None:
        self.drain()
        self._submit(self._environments.reset_requests(self, arguments), list(arguments))

    def send(self, columns: Sequence[Any], envs: list[int]) -> None:
        self._require_idle(envs)
        dtypes, loose = self._environments.actions.write(columns, envs)
        rows_by_seat: dict[Seat, list[int]] = {}
        for row, env in enumerate(envs):
            rows_by_seat.setdefault(self._environments.seat_of[env], []).append(row)
        self._submit({seat: self._step(seat, envs, rows, dtypes, loose) for seat, rows in rows_by_seat.items()}, envs)

    def _step(self, seat: Seat, envs: list[int], rows: list[int], dtypes: Dtypes, loose: dict[int, Any]) -> Request:
        slot = 1 - self._store.current
        if loose or len(rows) < len(seat.envs):
            own = {leaf: [column[row] for row in rows] for leaf, column in loose.items()}
            return self._environments.step_request(seat, self, slot, dtypes, [envs[row] for row in rows], own)
        key = (seat, slot, dtypes)
        if key not in self._routine_steps:
            self._routine_steps[key] = self._environments.step_request(seat, self, slot, dtypes)
        return self._routine_steps[key]

    def _submit(self, requests: dict[Seat, Request], envs: list[int]) -> None:
        self._regain_footing()
        self._shaken = True
        self._busy.update(envs)
        for seat, request in requests.items():
            self._supervisor.submit(seat, request)
        self._supervisor.backend.flush()
        self._shaken = False

    def receive(self, count: int) -> dict[int, Arrival]:
        self._regain_footing()
        self._shaken = True
        if len(self._ready) >= count:
            self._supervisor.pump(0)  # restarts and time-outs go on, even when we need not wait
        while len(self._ready) < count and not self._errors and len(self._ready) + len(self._busy) >= count:
            self._supervisor.pump()
        self._shaken = False
        self._supervisor.ledger.give_notices()
        if self._errors:
            raise self._errors.pop(0)
        if len(self._ready) < count:
            raise MisuseError(
                f"recv would wait for ever: a batch is {count} environments, but only "
                f"{len(self._ready) + len(self._busy)} have been sent an action. Call send for the others."
            )
        return {env: self._ready.pop(env) for env in list(itertools.islice(self._ready, count))}

    def drain(self) -> None:
        """Let all that is in flight finish, and drop it."""
        self._regain_footing()
        self._shaken = True
        while self._busy:
            self._supervisor.pump()
        self._shaken = False
        self._ready.clear()
        self._errors.clear()

    def _regain_footing(self) -> None:
        if self._shaken:
            with uninterrupted():
                ours = [
                    (seat, each) for seat in self._environments.seats for each in seat.work if each.listener is self
                ]
                self._busy = {env for seat, request in ours for env in _envs_of(seat, request)}
                self._supervisor.find_place_again()

    def _require_idle(self, envs: list[int]) -> None:
        self._regain_footing()
        seen: set[int] = set()
        for env in envs:
            if not 0 <= env < self._environments.count:
                raise BadValueError(f"there is no environment {env}: ids run from 0 to {self._environments.count - 1}.")
            if env in seen:
                raise BadValueError(f"environment {env} is in env_ids twice. Send each one action.")
            if env in self._busy or env in self._ready:
                raise MisuseError(
                    f"environment {env} is still busy: recv has not returned its last result. "
                    "Send only to the ids in info['env_id']."
                )
            seen.add(env)

    # The dispatcher's side

    def finished(self, seat: Seat, request: Request, records: list[Any]) -> None:
        envs, results, ended = self._environments.note_results(seat, request.message, records)
        rows = slice(envs.start, envs.stop) if isinstance(envs, range) else np.array(envs)
        self._store.carry(rows, 1 - self._store.current)
        for env in envs:
            self._ready[env] = (
                Arrival() if results is None else Arrival(results.infos.get(env, {}), results.reset_infos.get(env, {}))
            )
        for last in ended:
            self._ready[last.env].ended = last
        self._busy.difference_update(envs)

    def failed(self, seat: Seat, request: Request, records: list[Any], error: BaseException) -> None:
        self._errors.append(error)
        self._busy.difference_update(_envs_of(seat, request))


def _envs_of(seat: Seat, request: Request) -> Sequence[int]:
    message = request.message
    return list(message.arguments) if isinstance(message, Reset) else message.envs or seat.envs
