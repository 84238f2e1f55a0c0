"""The trainer's record of recent requests, from which each environment's current episode can be read back.

A worker leaves an episode's start in the table. All the rest is kept here, where neither a worker's death nor a lost
node can take it. Writing must cost next to nothing, and reading is rare. So each request gets one *entry*, with the
bytes of its actions and of the results that the learner saw before it, copied in one go. Entries are kept in *pages*,
which are dropped whole when no episode needs them.
"""

import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from safevec._replay import recording
from safevec._replay.recording import NEVER_RESET, NOT_RECORDED, Action, Event, ExpectedResult, Recording
from safevec._transport.codec import encode
from safevec._transport.requests import CALL, KEEP, RESET, STEP, Requests, number_of, operation_of, slot_of
from safevec._transport.table import AS_PYTHON, PICKLED_ACTION, Table

_LEAST_BYTES = 16 << 20
_BYTES_PER_ROW = 1 << 20
_MOST_BYTES = 256 << 20
_PAGES = 256
_OVERHEAD = 200  # An entry's Python objects take about so many bytes.

# An entry is made on every step, so it is a bare tuple with the fields of ``_Entry``, and is given their names when
# read.
Entry = tuple[Any, Any, bytes, Any]


class _Entry(NamedTuple):
    """One request."""

    operations: Any  # This is one for all of its environments, or an array with each one's.
    envs: Any  # This is an array, or ``...`` for all.
    content: bytes  # The action types, the actions and the earlier results lie in here, one column after another.
    messages: Any  # These are pickled actions and resets' arguments by mailbox, or a call's messages by worker.

    @property
    def is_call(self) -> bool:
        """Whether it is a method call."""
        return type(self.operations) is int and self.operations == CALL

    def operation_at(self, position: int) -> int:
        """Return what was asked of the environment at this position among the entry's."""
        return operation_of(self.operations if type(self.operations) is int else self.operations.item(position))


class _Page(NamedTuple):
    """A page that is full."""

    entries: dict[int, Entry]  # These go by the request's number.
    last_number: int
    size: int


class NotRepeatableError(Exception):
    """An episode cannot be played again. The text says why."""


class Journal:
    """Whoever asks makes an entry here, and stores it in ``page`` in the statement that raises the counters."""

    def __init__(self, table: Table, requests: Requests, groups: list[range]) -> None:
        self.page: dict[int, Entry] = {}
        self._table = table
        self._steps = requests.steps
        self._calls = requests.calls
        self._worker_of = [worker for worker, envs in enumerate(groups) for _ in envs]
        self._all_envs = np.arange(len(table.plan.rows))
        self._limit = min(_LEAST_BYTES + _BYTES_PER_ROW * table.rows, _MOST_BYTES)
        self._room = self._limit // _PAGES  # So many bytes are left in the current page.
        self._full_pages: list[_Page] = []
        self._last_dropped = 0  # This is the number of the latest request that is no longer kept.
        self._actions = [raw for raw in table.actions if raw is not None]
        self._results = [table.rewards, table.flags, *([table.checksums] if table.plan.checksums else [])]
        self._bytes_per_row = [column.nbytes // len(column) for column in (*self._actions, *self._results)]
        # These views are all that an entry for every environment copies, by the slot of the results before it.
        inputs = [column.reshape(-1).data for column in (table.action_types, *self._actions)]
        blocks = [slice(0, table.rows), slice(table.rows, 2 * table.rows)]
        self._views = [[*inputs, *(column[block].data for column in self._results)] for block in blocks]
        # An episode that was loaded from a checkpoint begins with that recording, and goes on after this request.
        self._adopted: dict[int, Recording] = {}
        self._adopted_at = np.zeros_like(self._all_envs)

    # Writing

    def entry(self, envs: Any, previous: Any, operations: Any) -> Entry:
        """Return the entry for a request that follows ``previous``, once its actions are in the table."""
        table = self._table
        if envs is ...:
            listed = self._all_envs
            content = b"".join(self._views[slot_of(previous)])
        else:
            listed = envs
            rows = table.rows_of(envs)
            result_rows = table.result_rows_of(envs, slot_of(previous))
            parts: list[Any] = [table.action_types.take(envs, 1)]
            parts += [raw.take(rows, 0) for raw in self._actions]
            parts += [column.take(result_rows) for column in self._results]
            content = b"".join(parts)
        messages = None
        is_step = type(operations) is int and operation_of(operations) == STEP
        if not is_step or content.find(PICKLED_ACTION, 0, len(table.action_types) * len(listed)) >= 0:
            messages = table.request_messages(listed, np.broadcast_to(operations, len(listed)))
        self._make_room(len(content), messages)
        return operations, envs, content, messages

    def entry_of_call(self, messages: dict[int, bytes]) -> Entry:
        """Return the entry for a method call."""
        self._make_room(0, messages)
        return CALL, None, b"", messages

    def _make_room(self, size: int, messages: dict[int, Any] | None) -> None:
        if self._room < 0:
            self._turn_page()
        self._room -= size + _OVERHEAD
        if messages:
            self._room -= sum(map(len, messages.values())) + _OVERHEAD * len(messages) // 2

    def _turn_page(self) -> None:
        """Begin a new page. Drop those that no episode needs any more, and the oldest of those beyond the limit."""
        starts = self._start_requests()
        oldest_needed = number_of(np.where(starts > self._last_dropped, starts, self._steps.asked).min())
        room = self._limit // _PAGES
        pages = [*self._full_pages, _Page(self.page, max(self.page, default=self._last_dropped), room - self._room)]
        size = sum(page.size for page in pages)
        last_dropped = self._last_dropped
        while pages and (pages[0].last_number < oldest_needed or size > self._limit):
            size -= pages[0].size
            last_dropped = max(last_dropped, pages.pop(0).last_number)
        # No signal handler can run between these plain stores.
        self._full_pages = pages
        self._last_dropped = last_dropped
        self.page = {}
        self._room = room

    # Changes at the end of a worker, or while it is idle

    def drop_unanswered(self, env: int) -> None:
        """Forget a start whose reset the dead worker never answered."""
        starts = self._table.start_requests[env]
        starts[starts > self._steps.answered[env]] = 0

    def forget(self, env: int) -> None:
        """Forget an episode that does not go on."""
        self._table.start_requests[env] = 0
        self._adopted_at[env] = 0
        self._adopted.pop(env, None)

    def adopt(self, env: int, earlier: Recording, ticket: int) -> None:
        """Go on from a checkpoint's recording, with the requests after ``ticket``."""
        self._adopted[env] = earlier
        self._adopted_at[env] = ticket

    def forget_call(self, request: int) -> None:
        """Forget a call that is not made again after a crash."""
        for entries in self._pages_after(0):
            entries.pop(number_of(request), None)

    def cut_call(self, request: int, env: int) -> None:
        """Note that a call raised in this environment, and so never reached those after it in the worker."""
        worker = self._worker_of[env]
        number = number_of(request)
        for entries in self._pages_after(0):
            messages = _Entry(*entries[number]).messages if number in entries else {}
            if worker in messages:
                calls = [each._replace(envs=(own,)) for each in pickle.loads(messages[worker]) for own in each.envs]
                reached = next((count for count, each in enumerate(calls, 1) if each.envs == (env,)), 0)
                entries[number] = CALL, None, b"", {**messages, worker: pickle.dumps(calls[:reached])}

    # Reading

    def began_at(self, env: int) -> int:
        """Return the request that began the current episode, or 0 if there is none."""
        return int(self._start_requests(env))

    def _start_requests(self, envs: Any = ...) -> Any:
        starts = self._table.start_requests[envs]
        answered = np.where(starts <= self._steps.answered[envs, None], starts, 0)
        return np.maximum(answered.max(-1), self._adopted_at[envs])

    def has_answered(self, env: int, ticket: int) -> bool:
        """Return whether the environment has answered a request that was made after this ticket."""
        return self._steps.answered.item(env) > ticket

    def recording(self, env: int, settings: list[bytes]) -> Recording:
        """Return all that has been answered of the current episode. ``settings`` are those at its start."""
        table = self._table
        began = self.began_at(env)
        answered = self._steps.answered.item(env)
        result_rows = table.result_rows_of(self._all_envs[env : env + 1], np.array([slot_of(answered)]))
        if not began:
            if table.flags[result_rows[0]]:
                raise NotRepeatableError("its episode's start was not recorded")
            return NEVER_RESET._replace(settings=settings)
        if number_of(began) < self._last_dropped:
            raise NotRepeatableError(f"its episode is longer than a recording of {self._limit >> 20} MB")
        checksums = table.checksums[result_rows].tobytes() if table.plan.checksums else b""
        latest = ExpectedResult(table.rewards[result_rows].tobytes(), table.flags[result_rows].tobytes(), checksums)
        events, first = self._events(env, began, latest)
        if began == self._adopted_at[env]:
            found = self._adopted[env]
        elif (start := table.read_start(env, began)).startswith(NOT_RECORDED):
            raise NotRepeatableError(start.removeprefix(NOT_RECORDED).decode())
        else:
            found = Recording(start, settings, first.checksums, [], b"", began_at=began)
        if answered > self._adopted_at[env]:  # Otherwise the table has not yet got the checkpoint's results.
            found = found._replace(last_checksums=table.observation_checksums(result_rows.tolist()))
        return found._replace(events=found.events + events)

    def _events(self, env: int, began: int, latest: ExpectedResult) -> tuple[list[Event], ExpectedResult]:
        """Return the episode's events, and the result that came before the first of them.

        An entry has the result of the request before it, so this goes backwards from the latest result.
        """
        events: list[Event] = []
        for entry, position in reversed(list(self._answered(env, began))):
            if entry.is_call:
                calls = calls_for(env, entry.messages[self._worker_of[env]])
                events += [(recording.CALL, call, None) for call in reversed(calls)]
            else:
                kind, given, before = self._read(entry, env, position)
                events.append((kind, given, latest[:]))  # The slice is a plain tuple.
                latest = before
        return events[::-1], latest

    def steps(self, env: int) -> int | None:
        """Return how many steps the current episode has taken, if that is known."""
        began = self.began_at(env)
        if not began or number_of(began) < self._last_dropped:
            return None
        earlier = self._adopted[env].steps if began == self._adopted_at[env] else 0
        return earlier + sum(not entry.is_call for entry, _ in self._answered(env, began))

    def in_flight(self, env: int) -> Event | None:
        """Return the step or reset that the environment has not answered, if there is one."""
        asked = number_of(self._steps.asked.item(env))
        for number, entry, position in self._entries(env, self._steps.answered.item(env)):
            if number == asked:
                kind, given, _ = self._read(entry, env, position)
                return kind, given, None
        return None

    def _answered(self, env: int, after: int) -> Iterator[tuple[_Entry, int]]:
        last_step = self._steps.answered.item(env)
        last_call = self._calls.answered.item(self._worker_of[env])
        for number, entry, position in self._entries(env, after):
            if number <= (last_call if entry.is_call else last_step):
                yield entry, position

    def _pages_after(self, request: int) -> list[dict[int, Entry]]:
        return [*(page.entries for page in self._full_pages if page.last_number > request), self.page]

    def _entries(self, env: int, after: int) -> Iterator[tuple[int, _Entry, int]]:
        """Yield each later request that changed this environment: its number, its entry, and the position in it."""
        for entries in self._pages_after(after):
            for number, fields in entries.items():
                if number <= after:
                    continue
                entry = _Entry._make(fields)
                if entry.is_call:
                    if self._worker_of[env] in entry.messages:
                        yield number, entry, 0
                    continue
                positions = [env] if entry.envs is ... else (entry.envs == env).nonzero()[0].tolist()
                for position in positions:
                    if entry.operation_at(position) != KEEP:
                        yield number, entry, position

    def _read(self, entry: _Entry, env: int, position: int) -> tuple[str, Any, ExpectedResult]:
        """Return the kind of the request, what it was given, and what the learner had seen before it."""
        table = self._table
        types, parts = self._columns_of(entry, env, position)
        rewards, flags, *checksums = parts[len(self._actions) :]
        before = ExpectedResult(rewards, flags, b"".join(checksums))
        if entry.operation_at(position) == RESET:
            return recording.RESET, bytes(entry.messages[table.reset_mailbox(env)]), before
        action: Action = []
        raw_leaves = iter(parts)
        for number, leaf in enumerate(table.plan.actions.leaves):
            raw = b"" if leaf.shape is None else next(raw_leaves)
            if types[number] == PICKLED_ACTION:
                action.append((None, bytes(entry.messages[table.action_mailbox(number, env)])))
            elif types[number] & AS_PYTHON:
                dtype, content = table.packed_action(raw, table.plan.rows[env], types[number] - AS_PYTHON)
                batch = np.frombuffer(content, dtype).reshape(-1, *(leaf.shape or ())).tolist()
                action.append((None, encode(batch if table.plan.grouped else batch[0])))
            else:
                action.append(table.packed_action(raw, table.plan.rows[env], types[number]))
        return recording.STEP, action, before

    def _columns_of(self, entry: _Entry, env: int, position: int) -> tuple[bytes, list[bytes]]:
        """Cut one environment's action types, and its share of each column, out of an entry."""
        table = self._table
        if entry.envs is ...:
            env_count = len(self._all_envs)
            first_row = table.first_rows.item(env)
            row_count = table.rows
        else:
            env_count = len(entry.envs)
            sizes = table.first_rows[entry.envs + 1] - table.first_rows[entry.envs]
            first_row = int(sizes[:position].sum())
            row_count = int(sizes.sum())
        last_row = first_row + table.plan.rows[env]
        offset = len(table.action_types) * env_count
        types = entry.content[position:offset:env_count]
        parts = []
        for size in self._bytes_per_row:
            parts.append(entry.content[offset + first_row * size : offset + last_row * size])
            offset += row_count * size
        return types, parts


def calls_for(env: int, message: bytes | bytearray) -> list[bytes]:
    """Return the encoded calls that a worker's message has for this environment."""
    return [each.call for each in pickle.loads(message) for own in each.envs if own == env]
