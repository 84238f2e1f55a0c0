"""The one record of what is in flight.

A request is a *word*: a number that only grows, above a few bits that say what to do. Each environment has three
counters for its steps and resets, and each worker three for its method calls and tasks:

    asked      the trainer stores the word here, once the actions or the message are in place, and rings the bell
    answered   the worker stores the same word here, once the results are in place
    collected  the trainer stores it here, as the last thing before it hands those results to the user

A request is in flight while ``asked != answered``, and nothing else remembers that. Each change is one store, so an
exception or a death between any two lines leaves counters that are true. They belong to no process: a dead worker's
successor finds the same word unanswered, and answers it. The trainer asks again only after the answer.

A worker serves only words up to the bell's, so it never sees half of a request for several environments.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import partial

import numpy as np

from safevec._system.bell import Bell
from safevec._system.ordering import fence
from safevec._system.shared_file import Bytes, SharedFile
from safevec._transport import tallies
from safevec._transport.mailboxes import Mailboxes
from safevec._transport.memory import map_arrays, release
from safevec._transport.records import Records

# The low bits of a word.
SLOT = 1  # which of the environment's two slots takes the result
OPERATION = 6
FIRST_READY = 8  # the trainer takes answers in their order of arrival
LOAN_SHIFT, LOAN = 4, 7 << 4  # which lent array also takes the observation, from 1; 0 for none
RENEW = 128  # a checkpoint was loaded: only a successor that was built from it may answer
NUMBER = 1 << 8


class Operation(IntEnum):
    STEP = 0
    RESET = 2
    KEEP = 4  # copy the last result to the other slot
    CALL = 6  # a method call or tasks: the worker's mailbox says which


# Indices of ``Requests.words``.
ATTENTION = 0  # a worker has sent a message over its socket
CANCELLED = 1  # tasks that were asked for below this word are to stop
JOB = 2  # the version of a pool's policy

_HEAD_BYTES = 16 * 1024 + 64


class Counters:
    """There is a *cell* for each environment, or for each worker."""

    def __init__(self, asked: np.ndarray, answered: np.ndarray, alarm: np.ndarray) -> None:
        self.asked, self.answered, self.collected = asked, answered, np.zeros_like(asked)
        self.alarm = alarm.data  # one more than the number of unanswered cells at which the trainer wants waking
        # A memoryview is several times quicker than numpy at one number, or at all of a few.
        self.asked_words, self.collected_words = asked.data, self.collected.data
        self._answered_words = answered.data
        self.all_answered: Callable[[], bool] = partial(operator.eq, self.asked_words, self._answered_words)
        self.all_collected: Callable[[], bool] = partial(operator.eq, self.asked_words, self.collected_words)
        self.awaited = False  # whether the trainer is waiting to use the answers, and not only for them to be over

    def unanswered(self) -> int:
        return (self.asked != self.answered).tobytes().count(1)

    def at_most_unanswered(self, count: int) -> bool:
        return self.all_answered() or (count > 0 and self.unanswered() <= count)

    def set_alarm(self, at_most: int) -> bool:
        """Before the trainer sleeps. False if no more than ``at_most`` cells are unanswered already."""
        self.alarm[0] = at_most + 1
        fence()
        return not self.at_most_unanswered(at_most)

    def alarm_is_due(self) -> bool:
        """Whether the trainer sleeps, though it has all that it waits for."""
        alarm = self.alarm[0]
        return alarm > 0 and self.at_most_unanswered(alarm - 1)

    def close(self) -> None:
        """The frames of an interrupted wait, which its exception keeps, still refer to these views."""
        self.asked_words.release()
        self._answered_words.release()
        release(self)

    def clear_alarm(self) -> None:
        self.alarm[0] = 0


class Requests:
    """The bell, the counters, and the messages that go beside them. Every process maps the same."""

    def __init__(self, file: SharedFile, first_envs: Sequence[int], knock: Callable[[int], object] = int) -> None:
        """``first_envs`` has each worker's first environment, and then the number of all."""
        envs, workers = first_envs[-1], len(first_envs) - 1
        boxes = 2 * workers + 1  # a call and a reply for each worker, and the pool's job
        cells = {"steps": envs, "calls": workers}
        arrays, end = map_arrays(
            file,
            {
                "bell": ((Bell.size(workers),), np.uint8),  # first, where the keeper looks for it
                "words": ((3,), np.int64),
                "tallies": ((envs, tallies.COLUMNS), np.float64),
                **{(name, part): ((count,), np.int64) for name, count in cells.items() for part in range(2)},
                **{(name, 2): ((1,), np.int64) for name in cells},
                **dict.fromkeys(("digests", "sizes"), ((boxes,), np.int64)),
                "heads": ((boxes, _HEAD_BYTES), np.uint8),
            },
        )
        self.bell, self.words = Bell(arrays["bell"].data, knock), arrays["words"].data
        self.steps, self.calls = (Counters(*(arrays[name, part] for part in range(3))) for name in cells)
        self.mailboxes = Mailboxes(file, arrays["sizes"], arrays["heads"], end)
        self.replies = Records(arrays["digests"], self.mailboxes, np.repeat(first_envs, 2))  # to method calls
        self.job_box, self.tallies = 2 * workers, arrays["tallies"]
        self.new_word = itertools.count(NUMBER, NUMBER).__next__

    @staticmethod
    def call_box(worker: int) -> int:
        return 2 * worker

    @staticmethod
    def reply_box(worker: int) -> int:
        return 2 * worker + 1

    def put_call(self, worker: int, message: Iterable[Bytes]) -> None:
        self.mailboxes.write(2 * worker, message)
        self.mailboxes.sizes[2 * worker + 1] = 0

    def close(self) -> None:
        self.steps.close()
        self.calls.close()
        release(self.bell, self.mailboxes, self.replies, self)
