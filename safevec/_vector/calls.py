"""Method calls and attributes. They have counters of their own, so they disturb no step that is in flight."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from safevec._supervisor.supervisor import Supervisor
from safevec._system.bell import bit_of
from safevec._transport.codec import encode_each
from safevec._transport.messages import Access, Call, CallOf
from safevec._transport.requests import Operation, Requests
from safevec._vector.requester import Requester, overtaken

_CALL = int(Operation.CALL)
_MAY_CHANGE = (Access.METHOD, Access.METHOD_OR_GET, Access.SET_OUTERMOST, Access.SET_WHERE_FOUND)


class _Mail(NamedTuple):
    """One call, ready to be posted."""

    messages: dict[int, bytes]  # by worker
    workers: np.ndarray
    bits: int
    reply_boxes: list[int]
    keys: list[str]  # of the values, in the order that the caller expects
    changes: bool  # whether it may change an environment


class Calls(Requester):
    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__(supervisor, supervisor.requests.calls, supervisor.call_bugs)
        worker_of = [worker for worker, envs in enumerate(supervisor.groups) for _ in envs]
        self._prepare = functools.partial(_prepare, worker_of)
        # MaskablePPO makes the same call before every step.
        self._prepare_plain = functools.lru_cache(256)(functools.partial(_prepare_plain, worker_of))
        assert supervisor.history.journal is not None
        self._posted, self._journal = _NO_MAIL, supervisor.history.journal

    def begin(self, access: Access, name: str, envs: tuple[int, ...], args: tuple[Any, ...], kwargs: Any) -> int:
        if args or kwargs:
            return self._begin(
                self._ask,
                self._prepare(access, name, [(envs, encode_each([Call(access, name, args, kwargs).plain()], name)[0])]),
            )
        return self._begin(self._ask, self._prepare_plain(access, name, envs))

    def begin_sets(self, access: Access, name: str, values: Sequence[Any]) -> int:
        """Set an attribute to a different value in each environment."""
        calls = encode_each((Call(access, name, (value,), {}).plain() for value in values), name)
        return self._begin(self._ask, self._prepare(access, name, [((env,), call) for env, call in enumerate(calls)]))

    def _ask(self, ticket: int, mail: _Mail) -> None:
        if mail is not self._posted:
            self._posted = _NO_MAIL
            for worker, message in mail.messages.items():
                self._supervisor.requests.put_call(worker, (message,))
            self._posted = mail if self.current == ticket else _NO_MAIL
        entry = self._journal.entry_of_call(mail.messages if mail.changes else {})
        if self.current != ticket:
            raise overtaken()
        self._counters.asked[mail.workers], self._journal.page[ticket] = ticket | _CALL, entry
        self._supervisor.backend.ring(ticket | _CALL, mail.bits)

    def finish(self, ticket: int, timeout: float | None = None) -> bool:
        counters = self._counters
        try:
            counters.awaited = self._postponed is None
            return super().finish(ticket, timeout)
        finally:
            counters.awaited = False

    def _ask_postponed(self) -> None:
        super()._ask_postponed()
        self._counters.awaited = True

    def collect(self, ticket: int, container: Callable[[Any], Any] = list) -> Any:
        """The value of each environment, once the call is finished."""
        read, mail = self._supervisor.requests.replies.read, self._posted
        values: dict[str, Any] = {}
        for box in mail.reply_boxes:
            values |= read(box, {})
        result = container(map(values.get, mail.keys))
        if self.current != ticket:
            raise overtaken()
        self.current = 0
        return result


def _prepare_plain(worker_of: list[int], access: Access, name: str, envs: tuple[int, ...]) -> _Mail:
    return _prepare(worker_of, access, name, [(envs, encode_each([Call(access, name, (), {}).plain()], name)[0])])


def _prepare(worker_of: list[int], access: Access, name: str, calls: list[tuple[tuple[int, ...], bytes]]) -> _Mail:
    entries: dict[int, list[CallOf]] = {}
    keys: list[str] = []
    for envs, call in calls:
        own: dict[int, list[tuple[int, str]]] = {}
        for env in envs:  # one may come twice
            keys.append(str(len(keys)))
            own.setdefault(worker_of[env], []).append((env, keys[-1]))
        for worker, pairs in own.items():
            entries.setdefault(worker, []).append(CallOf._make([*zip(*pairs, strict=True), call]))
    messages = {worker: pickle.dumps(own, 5) for worker, own in entries.items()}
    bits = sum(set(map(bit_of, entries)))
    changes = access in _MAY_CHANGE and name != "render"
    return _Mail(messages, np.fromiter(entries, int), bits, list(map(Requests.reply_box, entries)), keys, changes)


_NO_MAIL = _prepare([], Access.GET, "", [])
