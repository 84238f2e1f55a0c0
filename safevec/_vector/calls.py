"""Method calls and attributes. They have counters of their own, so they disturb no step that is in flight."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from safevec._replay.journal import Journal
from safevec._supervisor.supervisor import Supervisor
from safevec._system.interrupts import signals_held
from safevec._system.memory.bell import bits_of
from safevec._transport.codec import encode_each
from safevec._transport.mailboxes import LARGE_MESSAGE
from safevec._transport.messages import Access, Call, CallOf
from safevec._transport.requests import CALL, Requests
from safevec._vector.requester import NO_TICKET, Requester, overtaken

_MAY_CHANGE = (Access.METHOD, Access.METHOD_OR_GET, Access.SET_OUTERMOST, Access.SET_WHERE_FOUND)


class _Mail(NamedTuple):
    """One call of the user's, ready to be put in the workers' mailboxes."""

    messages: dict[int, bytes]  # These go by worker.
    workers: np.ndarray
    worker_bits: int
    reply_mailboxes: list[int]
    keys: list[str]  # The replies have the values under these keys, which are in the order that the caller expects.
    may_change: bool  # If so, a replay must make the call again.
    is_large: bool


class Calls(Requester):
    """An adapter calls ``begin``, ``finish`` and ``collect``, or ``call`` for all three."""

    def __init__(self, supervisor: Supervisor, journal: Journal) -> None:
        super().__init__(supervisor, supervisor.requests.calls, supervisor.call_bugs, journal)
        self._requests = supervisor.requests
        self._entry_of_call = journal.entry_of_call
        self._worker_of = [worker for worker, envs in enumerate(supervisor.groups) for _ in envs]
        # MaskablePPO makes the same call before every step, so it is prepared once, and left in the mailboxes.
        self._prepare_without_arguments = functools.lru_cache(256)(functools.partial(_prepare_one, self._worker_of))
        self._posted = _NO_MAIL
        self._mailboxes = supervisor.requests.mailboxes

    def call(
        self, access: Access, name: str, envs: tuple[int, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> list[Any]:
        """Make one call on each of these environments, and return the values."""
        ticket = self.begin(access, name, envs, args, kwargs or {})
        self.finish(ticket)
        return self.collect(ticket)

    def begin(self, access: Access, name: str, envs: tuple[int, ...], args: tuple[Any, ...], kwargs: Any) -> int:
        """Begin the same call on each of these environments."""
        if args or kwargs:
            mail = _prepare_one(self._worker_of, access, name, envs, args, kwargs)
        else:
            mail = self._prepare_without_arguments(access, name, envs)
        return self._begin(self._post, mail, self._counters.all_answered)

    def begin_sets(self, access: Access, name: str, values: Sequence[Any]) -> int:
        """Begin to set an attribute to a different value in each environment."""
        calls = encode_each((Call(access, name, (value,), {}).plain() for value in values), name)
        mail = _prepare(self._worker_of, access, name, [((env,), call) for env, call in enumerate(calls)])
        return self._begin(self._post, mail, self._counters.all_answered)

    def _post(self, ticket: int, mail: _Mail) -> None:
        if mail is not self._posted:
            self._posted = _NO_MAIL  # Until all are written, the mailboxes hold no whole call.
            for worker, message in mail.messages.items():
                self._requests.put_call(worker, (message,))
            if self.current == ticket:
                self._posted = mail
        entry = self._entry_of_call(mail.messages) if mail.may_change else None
        self._ask(ticket, mail.workers, ticket, ticket | CALL, entry, mail.worker_bits)

    def finish(self, ticket: int, timeout: float | None = None) -> bool:
        """See ``Requester.finish``. If a worker crashes in a call that nobody awaits, the call is not made again."""
        try:
            self._counters.awaited = self._postponed is None
            return super().finish(ticket, timeout)
        finally:
            self._counters.awaited = False

    def _ask_postponed(self) -> None:
        super()._ask_postponed()
        self._counters.awaited = True

    def collect(self, ticket: int, container: Callable[[Any], Any] = list) -> Any:
        """Return the value of each environment, once the call is finished."""
        mail = self._posted
        values: dict[str, Any] = {}
        for mailbox in mail.reply_mailboxes:
            values |= self._requests.replies.read(mailbox, {})
        result = container(map(values.get, mail.keys))
        if (
            mail.is_large
            or max(map(self._mailboxes.sizes.__getitem__, mail.reply_mailboxes), default=0) > LARGE_MESSAGE
        ):
            self._empty_mailboxes(ticket, mail)
        if self.current != ticket:
            raise overtaken()
        self.current = NO_TICKET
        return result

    def _empty_mailboxes(self, ticket: int, mail: _Mail) -> None:
        """Give back the memory of a large call or reply, which would otherwise stay until the next call."""
        with signals_held():
            if self.current == ticket:
                self._posted = _NO_MAIL
                for worker in mail.messages:
                    self._requests.put_call(worker, ())


def _prepare_one(
    worker_of: list[int], access: Access, name: str, envs: tuple[int, ...], args: Any = (), kwargs: Any = None
) -> _Mail:
    (encoded,) = encode_each([Call(access, name, args, kwargs or {}).plain()], name)
    return _prepare(worker_of, access, name, [(envs, encoded)])


def _prepare(worker_of: list[int], access: Access, name: str, calls: list[tuple[tuple[int, ...], bytes]]) -> _Mail:
    """Sort encoded calls, each with its environments, by worker."""
    by_worker: dict[int, list[CallOf]] = {}
    keys: list[str] = []
    for envs, call in calls:
        own_envs: dict[int, list[int]] = {}
        own_keys: dict[int, list[str]] = {}
        for env in envs:  # An environment may be named twice, so its index cannot be the key.
            keys.append(str(len(keys)))
            own_envs.setdefault(worker_of[env], []).append(env)
            own_keys.setdefault(worker_of[env], []).append(keys[-1])
        for worker in own_envs:
            by_worker.setdefault(worker, []).append(CallOf(tuple(own_envs[worker]), tuple(own_keys[worker]), call))
    messages = {worker: pickle.dumps(own, 5) for worker, own in by_worker.items()}
    return _Mail(
        messages=messages,
        is_large=any(len(message) > LARGE_MESSAGE for message in messages.values()),
        workers=np.fromiter(by_worker, int),
        worker_bits=bits_of(by_worker),
        reply_mailboxes=list(map(Requests.reply_mailbox, by_worker)),
        keys=keys,
        may_change=access in _MAY_CHANGE and name != "render",
    )


_NO_MAIL = _prepare([], Access.GET, "", [])
