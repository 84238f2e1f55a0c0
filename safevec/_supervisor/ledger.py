"""Each environment's seeds, ports and crash counts, and the report that is drawn from them."""

import secrets
import warnings
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from safevec._backends.backend import Remains
from safevec._options import Options, whole_number
from safevec._reports.faults import Fault
from safevec._reports.hints import hint_for
from safevec._reports.report import CrashReport
from safevec._supervisor import policy
from safevec._supervisor.seat import EnvRecord, Seat
from safevec._transport.messages import Call, Calm, Keepsakes, Notice, Phase

_LONGEST_CAUSE = 2000
_LONGEST_STACK = 32_000


class Ledger:
    def __init__(self, count: int, options: Options) -> None:
        self._options = options
        entropy = secrets.randbits(64)
        self.envs = []
        for index in range(count):
            seed = None if options.seed is None else options.seed + index
            port = options.base_port + index * options.ports_per_env
            self.envs.append(EnvRecord(index, entropy if seed is None else seed, seed, port))
        self._first_spare_port = options.base_port + count * options.ports_per_env
        self._latest_port = 0
        self._topics: set[str] = set()
        self.notices: list[str] = []

    def of(self, seat: Seat) -> list[EnvRecord]:
        return self.envs[seat.envs.start : seat.envs.stop]

    def absorb(self, records: list[Any]) -> None:
        for record in records:
            kind = type(record)
            if kind is Calm:
                self.envs[record.env].crashes_in_a_row = 0
            elif kind is Keepsakes:
                self.envs[record.env].keepsakes = record.state
            elif kind is Notice:
                self.warn_once(*record)

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self.notices.append(text)

    def give_notices(self) -> None:
        """Called between calls, where a warning that is turned into an error breaks nothing."""
        while self.notices:
            warnings.warn(self.notices.pop(0), stacklevel=1)

    def count_crash(self, seat: Seat, fault: Fault) -> int:
        """Charge the environment that was running, or all if none was. Gives the highest count."""
        suspects = self.of(seat) if fault.position is None else [self.of(seat)[fault.position]]
        for env in suspects:
            env.crashes_in_a_row += 1
        return max(env.crashes_in_a_row for env in suspects)

    def renew(self, seat: Seat, ports: Sequence[int], crashed: bool) -> None:
        """New seeds and ports for the seat's next life."""
        options = self._options
        for env, port in zip(self.of(seat), _ports_of(seat, ports), strict=True):
            env.lives += 1
            env.restarts += crashed
            env.port = port or env.port
            env.seed = self.restart_seed(env.base_seed, env.index, env.lives)
            env.port_search_start = self._latest_port = policy.next_port_search(
                max(self._latest_port, port), options.base_port, self._first_spare_port, options.ports_per_env
            )

    def restart_seed(self, base: int, index: int, life: int) -> int | None:
        if self._options.restart_seed is None:
            return policy.derive_seed(base, index, life)
        return whole_number(0, None).check("the result of restart_seed", self._options.restart_seed(index, life))

    def report(self, seat: Seat, fault: Fault, remains: Remains) -> CrashReport:
        envs, operation = self.of(seat), _operation(seat, fault)
        running = 0 if len(envs) == 1 else fault.position
        return CrashReport(
            envs=tuple(seat.envs),
            env=None if running is None else seat.envs[running],
            operation=operation,
            cause=fault.summary[:_LONGEST_CAUSE],
            stack=fault.stack[-_LONGEST_STACK:],
            stderr=remains.stderr,
            time=datetime.now().astimezone(),
            pid=remains.progress.pid,
            old_seeds=tuple(env.seed for env in envs),
            old_ports=tuple(port or None for port in _ports_of(seat, remains.ports)),
            hint=hint_for(fault.summary, operation, remains.stderr),
            not_replayed=tuple(sorted({name for env in envs for name in env.not_replayed})),
            node=None if seat.link is None else seat.link.node,
        )


def _ports_of(seat: Seat, known: Sequence[int]) -> list[int]:
    """One for each environment, or 0."""
    return [*known, *[0] * len(seat.envs)][: len(seat.envs)]


def _operation(seat: Seat, fault: Fault) -> str:
    message = None if seat.flight is None else seat.flight.message
    if fault.phase is Phase.CALL and isinstance(message, Call):
        return f"call of {message.name!r}"
    return fault.phase.name.lower()
