"""Method calls and attributes. They have counters of their own, so they disturb no step that is in flight."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from safevec._supervisor.supervisor import Supervisor
from safevec._system.bell import bit_of
from safevec._transport.codec import decode_reply, encode_each
from safevec._transport.messages import Access, Call, CallOf
from safevec._transport.requests import Operation
from safevec._vector.requester import Requester, overtaken

_CALL = int(Operation.CALL)


class _Mail(NamedTuple):
    """One call, ready to be posted."""

    messages: dict[int, bytes]  # by worker
    workers: np.ndarray
    bits: int
    order: list[int]  # where each value that the caller expects lies among all that the workers send


class Calls(Requester):
    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__(supervisor, supervisor.requests.calls, supervisor.call_bugs)
        self._groups, self._mail = supervisor.groups, _prepare([], [])
        worker_of = [worker for worker, envs in enumerate(self._groups) for _ in envs]
        self._prepare = functools.partial(_prepare, worker_of)
        # MaskablePPO makes the same call before every step.
        self._prepare_plain = functools.lru_cache(256)(functools.partial(_prepare_plain, worker_of))

    def begin(self, access: Access, name: str, envs: tuple[int, ...], args: tuple[Any, ...], kwargs: Any) -> int:
        if args or kwargs:
            mail = self._prepare([CallOf(envs, *encode_each([Call(access, name, args, kwargs)], name))])
        else:
            mail = self._prepare_plain(access, name, envs)
        return self._begin(self._ask, mail)

    def begin_sets(self, access: Access, name: str, values: Sequence[Any]) -> int:
        """Set an attribute to a different value in each environment."""
        calls = encode_each((Call(access, name, (value,), {}) for value in values), name)
        return self._begin(self._ask, self._prepare([CallOf((env,), call) for env, call in enumerate(calls)]))

    def _ask(self, ticket: int, mail: _Mail) -> None:
        put_call = self._supervisor.requests.put_call
        for worker, message in mail.messages.items():
            put_call(worker, (message,))
        if self.current != ticket:
            raise overtaken()
        self._mail, self._counters.asked[mail.workers] = mail, ticket | _CALL
        self._supervisor.backend.ring(ticket | _CALL, mail.bits)

    def collect(self, ticket: int, container: Callable[[Any], Any] = list) -> Any:
        """The value of each environment, once the call is finished."""
        requests, mail, values = self._supervisor.requests, self._mail, []
        try:
            for worker in mail.messages:
                reply = requests.mailboxes.read(requests.reply_box(worker))
                values += decode_reply(reply, self._groups[worker].start)[0]
            result = container(map(values.__getitem__, mail.order))
        except IndexError:
            if self.current == ticket:
                raise
        if self.current != ticket:
            raise overtaken()
        self.current = 0
        return result


def _prepare_plain(worker_of: list[int], access: Access, name: str, envs: tuple[int, ...]) -> _Mail:
    return _prepare(worker_of, [CallOf(envs, *encode_each([Call(access, name, (), {})], name))])


def _prepare(worker_of: list[int], calls: list[CallOf]) -> _Mail:
    entries: dict[int, list[CallOf]] = {}
    for envs, call in calls:
        own: dict[int, list[int]] = {}
        for env in envs:
            own.setdefault(worker_of[env], []).append(env)
        for worker, part in own.items():
            entries.setdefault(worker, []).append(CallOf(tuple(part), call))
    workers, wanted = sorted(entries), [worker_of[env] for envs, _ in calls for env in envs]
    arriving = sorted(range(len(wanted)), key=wanted.__getitem__)
    messages = {worker: pickle.dumps(entries[worker], 5) for worker in workers}
    return _Mail(
        messages,
        np.array(workers, int),
        sum(set(map(bit_of, workers))),
        sorted(range(len(wanted)), key=arriving.__getitem__),
    )
