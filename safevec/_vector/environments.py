"""A vector of environments in workers: the requests that they take, and what survives their crashes."""

import functools
from collections.abc import Sequence
from typing import Any

import gymnasium

from safevec._backends.backend import Listener, Request, Traffic
from safevec._errors import BadTypeError
from safevec._options import Options, whole_number
from safevec._reports.faults import Fault
from safevec._supervisor.blueprint import Factory
from safevec._supervisor.seat import Seat
from safevec._supervisor.supervisor import Supervisor
from safevec._transport.buffers import Buffers
from safevec._transport.channel import Kind
from safevec._transport.codec import encode
from safevec._transport.layout import Layout
from safevec._transport.messages import Access, Attach, Autoreset, Call, Ended, Phase, Reset, Results, Step
from safevec._vector.actions import ActionWriter, Dtypes
from safevec._vector.continuity import Continuity
from safevec._vector.store import BatchLoose, Store

_SETS = (Access.SET_OUTERMOST, Access.SET_WHERE_FOUND)
_RENDER_CRASHES_TOLERATED = 2
_LARGEST_ROUTINE = 16 * 1024
_LARGE_BATCH_BYTES = 256 * 1024


class Environments:
    def __init__(
        self,
        factories: Sequence[Factory],
        options: Options,
        autoreset: Autoreset,
        max_concurrency: int | None = None,
    ) -> None:
        self.count, self.options, self._autoreset = len(factories), options, autoreset
        limits = {} if max_concurrency is None else dict.fromkeys((Step, Reset), max_concurrency)
        self.limited = bool(limits)
        self.supervisor = Supervisor(factories, options, self, limits)
        self.seats = self.supervisor.seats
        self.seat_of = [seat for seat in self.seats for _ in seat.envs]
        self.muted: set[int] = set()
        self._render_crashes: dict[int, int] = {}
        self._attached = False

    def attach(self, observation_space: gymnasium.Space, action_space: gymnasium.Space, batch: BatchLoose) -> None:
        """Lay out the shared memory, once the door has chosen the spaces."""
        observations, self.action_layout = Layout(observation_space), Layout(action_space)
        self._buffers = Buffers(self.supervisor.backend.shared, self.count, observations, self.action_layout)
        self.store = Store(self._buffers, observations, self.count, len(self.seats), batch)
        self.actions = ActionWriter(self._buffers, self.action_layout, self.count)
        self.continuity = Continuity(self.store, self._autoreset, self.options.crash_reward)
        size = sum(array.nbytes for array in self.store.slots[0].observations if array is not None)
        # Then each worker's rows are copied while the others still step.
        self.overlap = self.options.copy and size >= _LARGE_BATCH_BYTES and len(self.seats) > 1
        self._attached = True
        for seat in self.seats:
            if seat.link is not None:
                seat.boot.extend(self.prepare(seat))
        self.supervisor.find_place_again()
        while any(seat.boot or seat.link is None for seat in self.seats):
            self.supervisor.pump()

    # The supervisor's side

    def prepare(self, seat: Seat) -> list[Request]:
        if not self._attached:
            return []
        reborn = self.supervisor.ledger.of(seat)[0].lives > 0
        revivals = {env: self.continuity.revival(seat, env) for env in seat.envs} if reborn else {}
        attach = Attach(self.count, self.store.layout, self.action_layout, self._autoreset, revivals, self.overlap)
        return [Request(attach, encode(attach))]

    def interrupted(self, seat: Seat, fault: Fault | None, records: list[Any]) -> dict[str, Any]:
        if self._attached:
            self.continuity.salvage(seat, records, crashed=fault is not None)
        if fault is None or fault.position is None or not seat.work:
            return {}
        culprit, request = seat.envs[fault.position], seat.work[0]
        message = request.message
        if fault.phase is Phase.RESET and isinstance(message, Reset) and culprit in message.arguments:
            # The seed may be what crashes it. Without one, the worker uses the derived seed.
            arguments = {**message.arguments, culprit: {**message.arguments[culprit], "seed": None}}
            seat.work[0] = self._request(message._replace(arguments=arguments), request.listener, request.traffic)
        elif fault.phase is Phase.RENDER and isinstance(message, Call):
            self._render_crashed(culprit)
            seat.work[0] = self._request(message._replace(muted=frozenset(self.muted)), request.listener)
        return {}

    def _render_crashed(self, env: int) -> None:
        self._render_crashes[env] = self._render_crashes.get(env, 0) + 1
        if self._render_crashes[env] >= _RENDER_CRASHES_TOLERATED:
            self.muted.add(env)
            self.supervisor.ledger.warn_once(
                f"render {env}",
                f"environment {env} crashed in render twice in a row, so its rendering is turned off. "
                "Training goes on; the crash reports say why it crashed.",
            )

    # Requests

    def step_request(
        self,
        seat: Seat,
        listener: Listener,
        slot: int,
        dtypes: Dtypes,
        envs: Sequence[int] | None = None,
        loose: dict[int, list[Any]] | None = None,
    ) -> Request:
        whole = envs is None or list(envs) == list(seat.envs)
        step = Step(slot, dtypes, None if whole else tuple(envs or ()), loose or None)
        traffic = functools.cache(functools.partial(self._traffic, step.slot, step.envs or seat.envs, actions=True))
        return self._request(step, listener, traffic, Kind.MESSAGE if loose else Kind.ROUTINE)

    def reset_requests(self, listener: Listener, arguments: dict[int, dict[str, Any]]) -> dict[Seat, Request]:
        records, slot = self.supervisor.ledger.envs, 1 - self.store.current
        by_seat: dict[Seat, dict[int, dict[str, Any]]] = {}
        for env, given in arguments.items():
            seed = whole_number(0, None).check(f"the seed of environment {env}", given["seed"])
            if seed is None and env not in self.continuity.ever_reset and self.options.seed is not None:
                seed = self.options.seed + env
            by_seat.setdefault(self.seat_of[env], {})[env] = {**given, "seed": seed}
        requests = {
            seat: self._request(Reset(slot, own), listener, functools.partial(self._traffic, slot, list(own)))
            for seat, own in by_seat.items()
        }
        for own in by_seat.values():
            for env, given in own.items():
                if given["seed"] is not None:
                    records[env].base_seed = records[env].seed = given["seed"]
        return requests

    def call_request(self, listener: Listener, call: Call) -> Request:
        if call.name == "render" and call.access is not Access.HAS and self.muted:
            call = call._replace(muted=frozenset(self.muted))
        return self._request(call, listener, kind=Kind.MESSAGE if call.args or call.kwargs else Kind.ROUTINE)

    @staticmethod
    def _request(message: Any, listener: Listener | None, traffic: Any = None, kind: Kind = Kind.MESSAGE) -> Request:
        try:
            payload = encode(message)
        except Exception as error:
            what = f"what was passed to {getattr(message, 'name', type(message).__name__.lower())!r}"
            raise BadTypeError(f"{what} cannot be pickled ({error}), so it cannot reach a worker.") from error
        kind = kind if len(payload) <= _LARGEST_ROUTINE else Kind.MESSAGE
        return Request(message, payload, listener, int(kind), traffic, listener is not None and listener.lockstep)

    def _traffic(self, slot: int, envs: Sequence[int], actions: bool = False) -> Traffic:
        rows = [envs] if isinstance(envs, range) else [range(env, env + 1) for env in envs]
        inputs = [span for each in rows for span in self._buffers.action_spans(each)] if actions else []
        return Traffic(inputs, [span for each in rows for span in self._buffers.result_spans(slot, each)])

    # Replies

    def note_results(
        self, seat: Seat, message: Step | Reset, records: list[Any]
    ) -> tuple[Sequence[int], Results | None, list[Ended]]:
        """Sort a reply: the environments that it is about, their infos, and the episodes that ended."""
        results = records[-1] if records and type(records[-1]) is Results else None
        ended = [record for record in records if type(record) is Ended]
        if isinstance(message, Step):
            envs = message.envs or seat.envs
        else:
            envs = tuple(message.arguments)
            self.continuity.ever_reset.update(envs)
        self.continuity.note(envs, results, ended, stepped=isinstance(message, Step))
        return envs, results, ended

    def note_call(self, request: Request) -> None:
        """Remember what a successor must be told again."""
        call: Call = request.message
        if not (call.args or call.kwargs or self._render_crashes or self.options.replay_methods):
            return
        if call.name == "render":
            for env in call.envs:
                self._render_crashes.pop(env, None)
        key: tuple[Any, ...] | None = None
        if call.access in _SETS or call.name in self.options.replay_methods:
            key = (call.access, call.name)
        elif call.name == "set_wrapper_attr" and call.args:
            key = (Access.SET_WHERE_FOUND, call.args[0])
        elif call.access is Access.GET or not (call.args or call.kwargs):
            return
        for env in call.envs:
            record = self.supervisor.ledger.envs[env]
            if key is None:
                record.not_replayed.add(call.name)
            else:
                record.replays.pop(key, None)  # so that they are replayed in the order of their last use
                record.replays[key] = request.payload
