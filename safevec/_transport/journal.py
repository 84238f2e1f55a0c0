"""The trainer's record of recent requests, from which each environment's current episode can be read back.

A worker leaves an episode's start in the table. All the rest is kept here, where neither its death nor a lost node can
take it. An entry has a request's inputs and the results of the request before, copied as bytes in one go. Whoever asks
stores it in ``page`` in the very statement that raises the counters, so no signal handler can part the two.
"""

import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from safevec._transport.recording import CALL, NEVER_RESET, RESET, STEP, Action, Event, Recording, Shown
from safevec._transport.requests import NUMBER, OPERATION, SLOT, Operation, Requests
from safevec._transport.table import PICKLED_ACTION, Table

_LEAST_BYTES, _BYTES_PER_ROW, _MOST_BYTES = 16 << 20, 1 << 20, 256 << 20
_PAGES = 256
_OVERHEAD = 200  # of an entry's Python objects
_STEP, _RESET, _KEEP, _CALL = map(int, Operation)

# The operation, or each environment's; the environments; the bytes; and the messages, by box or for a call by worker.
Entry = tuple[Any, Any, bytes, Any]


class NotRepeatableError(Exception):
    """Its text says why."""


class _Page(NamedTuple):
    entries: dict[int, Entry]  # by word
    last_word: int


class Journal:
    def __init__(self, table: Table, requests: Requests, groups: list[range]) -> None:
        self.page: dict[int, Entry] = {}
        self._table, self._steps, self._calls = table, requests.steps, requests.calls
        self._worker_of = [worker for worker, envs in enumerate(groups) for _ in envs]
        self._all = np.arange(len(table.plan.rows))
        self._limit = min(_LEAST_BYTES + _BYTES_PER_ROW * table.rows, _MOST_BYTES)
        self._room = self._limit // _PAGES
        self._full: list[tuple[_Page, int]] = []  # with the size of each
        self._lost = 0  # the last word that has been dropped
        self._actions = [raw for raw in table.actions if raw is not None]
        self._results = [table.rewards, table.flags, *([table.digests] if table.plan.digests else [])]
        inputs = [each.reshape(-1).data for each in (table.action_types, *self._actions)]
        blocks = [slice(table.rows, 2 * table.rows), slice(0, table.rows)]  # by the slot of the request after
        self._whole = [[*inputs, *(column[block].data for column in self._results)] for block in blocks]
        self._types, self._size = table.action_types.size, len(b"".join(self._whole[0])) + _OVERHEAD
        self._adopted: dict[int, Recording] = {}  # from a checkpoint
        self._adopted_at = np.zeros_like(self._all)
        self._why_not: dict[int, str] = {}

    # Writing

    def entry_of_all(self, word: int, operations: Any = _STEP) -> Entry:
        content = b"".join(self._whole[word & SLOT])
        if operations is not _STEP or PICKLED_ACTION in content[: self._types]:
            return self._counted((operations, self._all, content, self._messages(self._all, operations)))
        self._room -= self._size
        if self._room < 0:
            self._turn_page()
        return operations, self._all, content, None

    def entry_of_some(self, envs: np.ndarray, last_words: np.ndarray, operations: Any) -> Entry:
        table = self._table
        rows, places, types = table.rows_of(envs), table.places_of(envs, last_words & SLOT), table.action_types
        parts: list[Any] = [types.take(envs, 1), *[raw.take(rows, 0) for raw in self._actions]]
        content = b"".join(parts + [column.take(places) for column in self._results])
        stepping = type(operations) is int and operations & OPERATION == _STEP
        plain = stepping and content.find(PICKLED_ACTION, 0, len(types) * len(envs)) < 0
        return self._counted((operations, envs, content, None if plain else self._messages(envs, operations)))

    def entry_of_call(self, messages: dict[int, bytes]) -> Entry:
        return self._counted((_CALL, None, b"", messages))

    def _messages(self, envs: np.ndarray, operations: Any) -> dict[int, bytearray]:
        return self._table.request_messages(envs, np.broadcast_to(operations, len(envs)))

    def _counted(self, entry: Entry) -> Entry:
        if self._room < 0:
            self._turn_page()
        self._room -= len(entry[2]) + _OVERHEAD
        if entry[3]:
            self._room -= sum(map(len, entry[3].values())) + _OVERHEAD * len(entry[3]) // 2
        return entry

    def _turn_page(self) -> None:
        """Drop the pages that no episode needs any more, and the oldest of those beyond the limit."""
        starts, room = self._start_words(), self._limit // _PAGES
        needed = np.where(starts > self._lost, starts, self._steps.asked).min() // NUMBER * NUMBER
        full = [*self._full, (_Page(self.page, max(self.page, default=self._lost)), room - self._room)]
        size, lost = sum(own for _, own in full), self._lost
        while full and (full[0][0].last_word < needed or size > self._limit):
            page, own = full.pop(0)
            size, lost = size - own, max(lost, page.last_word)
        self._full, self._lost, self.page, self._room = full, lost, {}, room

    def _start_words(self, envs: Any = ...) -> Any:
        words, answered = self._table.start_words[envs], self._steps.answered[envs, None]
        return np.maximum(np.where(words <= answered, words, 0).max(-1), self._adopted_at[envs])

    # From one life to the next. The environment has no worker meanwhile, or an idle one.

    def began_at(self, env: int) -> int:
        """The word of the reset that began the current episode, or 0."""
        return int(self._start_words(env))

    def has_answered(self, env: int, word: int) -> bool:
        return self._steps.answered.item(env) > word

    def drop_unanswered(self, env: int) -> None:
        words = self._table.start_words[env]
        words[words > self._steps.answered[env]] = 0

    def forget(self, env: int, why: str) -> None:
        """Its episode does not go on."""
        self._table.start_words[env], self._adopted_at[env], self._why_not[env] = 0, 0, why
        self._adopted.pop(env, None)

    def forget_call(self, word: int) -> None:
        for entries in [self.page, *(page.entries for page, _ in self._full)]:
            entries.pop(word // NUMBER * NUMBER, None)

    def cut_call(self, word: int, env: int) -> None:
        """It raised in this environment, and so never reached those after it in the worker."""
        worker, key = self._worker_of[env], word // NUMBER * NUMBER
        for entries in [self.page, *(page.entries for page, _ in self._full)]:
            if key in entries and worker in (messages := entries[key][3]):
                calls = [each._replace(envs=(own,)) for each in pickle.loads(messages[worker]) for own in each.envs]
                reached = next((at + 1 for at, each in enumerate(calls) if each.envs == (env,)), 0)
                entries[key] = *entries[key][:3], {**messages, worker: pickle.dumps(calls[:reached])}

    def adopt(self, env: int, recording: Recording, word: int) -> None:
        """It goes on from a checkpoint's recording, with the requests after ``word``."""
        self._adopted[env], self._adopted_at[env] = recording, word

    # Reading

    def recording(self, env: int, settings: list[bytes]) -> Recording:
        """All that has been answered. ``settings`` are those at ``began_at``."""
        table, began, answered = self._table, self.began_at(env), self._steps.answered.item(env)
        places = table.places_of(self._all[env : env + 1], np.array([answered & SLOT]))
        if not began:
            if env in self._why_not or table.flags[places[0]]:
                raise NotRepeatableError(self._why_not.get(env, "its episode's start was not recorded"))
            return NEVER_RESET._replace(settings=settings)
        if began // NUMBER < self._lost // NUMBER:
            raise NotRepeatableError(f"its episode is longer than a recording of {self._limit >> 20} MB")
        if began == self._adopted_at[env]:
            recording = self._adopted[env]
        elif start := table.read_start(env, began):
            recording = Recording(start, settings, b"", [], b"", began)
        else:
            raise NotRepeatableError("it had raised an exception in this episode, or its state cannot be pickled")
        latest = table.rewards[places], table.flags[places], table.digests[places][: None if table.plan.digests else 0]
        events, first = self._events(env, began, (latest[0].tobytes(), latest[1].tobytes(), latest[2].tobytes()))
        if recording.began_at:
            recording = recording._replace(first=first)
        if answered > self._adopted_at[env]:  # or the table has not yet got the checkpoint's results
            recording = recording._replace(last=table.observation_digests(places.tolist()))
        return recording._replace(events=recording.events + events)

    def _events(self, env: int, began: int, latest: Shown) -> tuple[list[Event], bytes]:
        """And the digests of the results that the first of them followed."""
        events: list[Event] = []
        for _, entry, position in reversed(list(self._answered(env, began))):
            if entry[0] is _CALL:
                events += [(CALL, call, None) for call in reversed(calls_for(env, entry[3][self._worker_of[env]]))]
            else:
                (kind, given, _), before = self._read(entry, position)
                events.append((kind, given, latest))
                latest = before
        return events[::-1], latest[2]

    def steps(self, env: int) -> int | None:
        """How many the current episode has taken, if that is known."""
        if not (began := self.began_at(env)) or began // NUMBER < self._lost // NUMBER:
            return None
        earlier = self._adopted[env].steps if began == self._adopted_at[env] else 0
        return earlier + sum(entry[0] is not _CALL for _, entry, _ in self._answered(env, began))

    def in_flight(self, env: int) -> Event | None:
        asked, answered = self._steps.asked.item(env), self._steps.answered.item(env)
        found = (each for each in self._entries(env, answered) if each[0] // NUMBER == asked // NUMBER)
        return next((self._read(*each[1:])[0] for each in found), None)

    def _answered(self, env: int, after: int) -> Iterator[tuple[int, Entry, int]]:
        steps, calls = self._steps.answered.item(env), self._calls.answered.item(self._worker_of[env])
        for word, entry, position in self._entries(env, after):
            if word // NUMBER <= (calls if entry[0] is _CALL else steps) // NUMBER:
                yield word, entry, position

    def _entries(self, env: int, after: int) -> Iterator[tuple[int, Entry, int]]:
        """Those that changed this environment, each with its position among the entry's environments."""
        after |= NUMBER - 1
        for entries in [*(page.entries for page, _ in self._full if page.last_word > after), self.page]:
            for word, entry in entries.items():
                operations, envs, _, messages = entry
                if word <= after:
                    continue
                if operations is _CALL:
                    positions = [0] * (self._worker_of[env] in messages)
                else:
                    positions = [env] if envs is self._all else (envs == env).nonzero()[0].tolist()
                for position in positions:
                    if _operation(operations, position) != _KEEP:
                        yield word, entry, position

    def _read(self, entry: Entry, position: int) -> tuple[Event, Shown]:
        """The request, and what the learner had seen before it."""
        (operations, envs, content, messages), table = entry, self._table
        env, types = envs.item(position), content[position : len(table.action_types) * len(envs) : len(envs)]
        counts = (table.plan.rows[env], table.first_rows.item(env), table.rows)
        if envs is not self._all:
            sizes = table.first_rows[envs + 1] - table.first_rows[envs]
            counts = (counts[0], int(sizes[:position].sum()), int(sizes.sum()))
        (count, first, rows), at, parts = counts, len(table.action_types) * len(envs), []
        for column in (*self._actions, *self._results):
            size = column.nbytes // len(column)
            parts.append(content[at + first * size : at + (first + count) * size])
            at += rows * size
        rewards, flags, *digests = parts[len(self._actions) :]
        before = rewards, flags, b"".join(digests)
        if _operation(operations, position) == _RESET:
            return (RESET, bytes(messages[table.request_box(0, env)]), None), before
        action: Action = []
        raw = iter(parts)
        for number, leaf in enumerate(table.plan.actions.leaves):
            own = b"" if leaf.shape is None else next(raw)
            if types[number] == PICKLED_ACTION:
                action.append((None, bytes(messages[table.request_box(number, env)])))
            else:
                action.append(table.packed_action(own, count, types[number]))
        return (STEP, action, None), before


def _operation(operations: Any, position: int) -> int:
    return (operations if type(operations) is int else operations.item(position)) & OPERATION


def calls_for(env: int, message: bytes | bytearray) -> list[bytes]:
    """From a worker's mailbox."""
    return [each.call for each in pickle.loads(message) for own in each.envs if own == env]
