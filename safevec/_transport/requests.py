"""The counters in shared memory, which are the one record of what is in flight.

Each environment has three counters for its steps and resets, and each worker has three for its method calls and tasks:

    asked      The trainer stores a request here, once the actions or the message are in place, and rings the bell.
    answered   The worker stores the same request here, once the results are in place.
    collected  The trainer stores it here, as the last thing before it hands those results to the user.

A request is in flight while ``asked != answered``, and nothing else remembers that. Each change is one store, so an
exception or a death between any two lines leaves counters that are true. The counters belong to no process: a dead
worker's successor finds the same request unanswered, and answers it. The trainer asks again only after the answer.

A request is one integer, so that one store says everything about it:

    bits 9 and up   the *number*, which only grows, so that a later request compares as greater
    bit 8           KEEPS_SEED: the reset's seed is a task of the user's, and is tried again after a crash
    bit 7           RENEW: a checkpoint was loaded, and only a worker that was built from it may answer
    bits 4 to 6     the *loan*: which of the user's arrays also gets the observation (see ``_vector/loans.py``), or 0
    bit 3           FIRST_READY: the trainer takes the answers in their order of arrival
    bits 1 and 2    the ``Operation``
    bit 0           the *slot* of the table that takes the result

The functions below build and read these bits. They work on one request, and on a numpy array of them.

The *bell* holds a number too. A worker serves only requests below the bell's number, so it never sees half of a request
that is for several environments.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from safevec._system.memory.bell import Bell
from safevec._system.memory.ordering import fence
from safevec._system.memory.shared_file import Bytes, SharedFile
from safevec._transport import tallies
from safevec._transport.mailboxes import SEGMENTS, Mailboxes
from safevec._transport.memory import map_arrays, release
from safevec._transport.records import Records

_SLOT_BIT = 0b1
_OPERATION_BITS = 0b110
FIRST_READY = 0b1000
_LOAN_BITS = 0b111_0000
_LOAN_SHIFT = 4
RENEW = 0b1000_0000
KEEPS_SEED = 0b1_0000_0000
_FIRST_NUMBER = 0b10_0000_0000


class Operation(IntEnum):
    """What a request asks for. The values lie in the operation's bits already."""

    STEP = 0b000
    RESET = 0b010
    KEEP = 0b100  # Copy the last result to the other slot, for an environment that sits a request out.
    CALL = 0b110  # Call a method or run tasks. The worker's mailbox says which.


# These are plain integers for use with numpy, which looks into an enum's class through Python code, and swallows
# whatever a signal handler raises in there.
STEP, RESET, KEEP, CALL = map(int, Operation)


def next_request(previous: Any, number: int, operation: Any) -> Any:
    """Build the request that follows ``previous``. ``operation`` may include a loan and the single bits.

    Results alternate between two slots, so a worker that dies while writing leaves the last good result whole.
    """
    return ~previous & _SLOT_BIT | (number | operation)


def slot_of(request: Any) -> Any:
    """Return the slot, 0 or 1, that takes the request's result."""
    return request & _SLOT_BIT


def operation_of(request: Any) -> Any:
    """Return the request's ``Operation``, as an integer."""
    return request & _OPERATION_BITS


def loan_of(request: int) -> int:
    """Return which loan gets a copy of the observation, counted from 1, or 0 if none does."""
    return (request & _LOAN_BITS) >> _LOAN_SHIFT


def with_loan(operation: Any, loan: int) -> Any:
    """Add a loan to an operation."""
    return operation | loan << _LOAN_SHIFT


def number_of(request: Any) -> Any:
    """Return the request without its low bits. All environments that were asked together have the same number."""
    return request & -_FIRST_NUMBER


# These are the indices of ``Requests.control``.
ATTENTION = 0  # A worker has sent a message over its socket.
CANCELLED = 1  # Tasks that were asked for below this number are to stop.
JOB = 2  # This is the version of a pool's policy.

_HEAD_BYTES = 16 * 1024 + 64


class Counters:
    """The three counters of every environment, or of every worker."""

    def __init__(self, asked: np.ndarray, answered: np.ndarray, alarm: np.ndarray) -> None:
        self.asked = asked
        self.answered = answered
        self.collected = np.zeros_like(asked)
        # A sleeping trainer wants to be woken once fewer than this many requests are unanswered. 0 means never.
        self.alarm = alarm.data
        # The trainer spins on these comparisons, and a memoryview is several times quicker than numpy at them.
        self.asked_view = asked.data
        self._answered_view = answered.data
        self.all_answered: Callable[[], bool] = partial(operator.eq, self.asked_view, self._answered_view)
        self.all_collected: Callable[[], bool] = partial(operator.eq, self.asked_view, self.collected.data)
        # This is true while the trainer waits in order to use the answers, and not only for them to be over.
        self.awaited = False

    def is_in_flight(self, index: int) -> bool:
        """Return whether this environment or worker has a request that it has not answered."""
        return self.asked_view[index] != self._answered_view[index]

    def none_collected(self) -> bool:
        """Return whether the user has none of the latest results."""
        return all(map(operator.ne, self.asked_view, self.collected.data))

    def drop_request(self, index: int) -> None:
        """Answer for a dead worker, so that its successor does not serve the request."""
        self.answered[index] = self.asked[index]

    def unanswered(self) -> int:
        """Return how many requests are in flight."""
        return int(np.count_nonzero(self.asked != self.answered))

    def at_most_unanswered(self, count: int) -> bool:
        """Return whether no more than ``count`` requests are in flight."""
        return self.all_answered() or (count > 0 and self.unanswered() <= count)

    def set_alarm(self, at_most: int) -> bool:
        """Ask to be woken once at most so many requests are in flight. Return False if that is so already."""
        self.alarm[0] = at_most + 1
        fence()
        return not self.at_most_unanswered(at_most)

    def alarm_is_due(self) -> bool:
        """Return whether the trainer sleeps, though it has all that it waits for."""
        alarm = self.alarm[0]
        return alarm > 0 and self.at_most_unanswered(alarm - 1)

    def clear_alarm(self) -> None:
        """Say that the trainer is awake."""
        self.alarm[0] = 0

    def close(self) -> None:
        """Let go of the shared memory."""
        # An exception keeps the frames of the wait that it interrupted, and those still refer to the views.
        self.asked_view.release()
        self._answered_view.release()
        release(self)


class Requests:
    """The bell, the counters, and the mailboxes of calls. The trainer and every worker map the same memory.

    ``first_envs`` has each worker's first environment, and then the number of all environments. ``knock`` wakes workers
    on systems that have no futex.
    """

    def __init__(self, file: SharedFile, first_envs: Sequence[int], knock: Callable[[int], None] | None = None) -> None:
        envs = first_envs[-1]
        workers = len(first_envs) - 1
        mailboxes = 2 * workers + 1  # Each worker has one for a call and one for its reply. The last is a pool's job.
        arrays, end = map_arrays(
            file,
            {
                "bell": ((Bell.size(workers),), np.uint8),  # It comes first, where the keeper looks for it.
                "control": ((3,), np.int64),
                "tallies": ((envs, tallies.COLUMNS), np.float64),
                "steps asked": ((envs,), np.int64),
                "steps answered": ((envs,), np.int64),
                "calls asked": ((workers,), np.int64),
                "calls answered": ((workers,), np.int64),
                "steps alarm": ((1,), np.int64),
                "calls alarm": ((1,), np.int64),
                "schema ids": ((mailboxes,), np.int64),
                "sizes": ((mailboxes,), np.int64),
                "segments": ((mailboxes, SEGMENTS), np.int64),
                "heads": ((mailboxes, _HEAD_BYTES), np.uint8),
            },
        )
        self.bell = Bell(arrays["bell"].data, knock)
        self.control = arrays["control"].data
        self.tallies = arrays["tallies"]
        self.steps = Counters(arrays["steps asked"], arrays["steps answered"], arrays["steps alarm"])
        self.calls = Counters(arrays["calls asked"], arrays["calls answered"], arrays["calls alarm"])
        self.mailboxes = Mailboxes(file, arrays["sizes"], arrays["heads"], arrays["segments"], end)
        self.replies = Records(arrays["schema ids"], self.mailboxes, np.repeat(first_envs, 2))
        self.job_mailbox = 2 * workers
        self.new_number = itertools.count(_FIRST_NUMBER, _FIRST_NUMBER).__next__

    @staticmethod
    def call_mailbox(worker: int) -> int:
        """Return the mailbox that holds a worker's method call or tasks."""
        return 2 * worker

    @staticmethod
    def reply_mailbox(worker: int) -> int:
        """Return the mailbox in which a worker leaves its reply."""
        return 2 * worker + 1

    def put_call(self, worker: int, message: Iterable[Bytes]) -> None:
        """Write a worker's next call, and empty its reply."""
        self.mailboxes.write(self.call_mailbox(worker), message)
        self.mailboxes.write(self.reply_mailbox(worker), ())

    def close(self) -> None:
        """Let go of the shared memory."""
        self.steps.close()
        self.calls.close()
        release(self.bell, self.mailboxes, self.replies, self)
