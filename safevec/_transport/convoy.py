"""Asks all workers for another step with one store each, and spins for their replies."""

import threading
from collections.abc import Sequence

from safevec._transport.channel import (
    HAS_PAYLOAD,
    NUMBER_SHIFT,
    REPLY,
    REPLY_SIZE,
    REQUEST,
    RING_PARENT,
    RING_WORKER,
    Kind,
    ParentChannel,
)
from safevec._transport.spin import Spinner

_STEP_AGAIN, _DONE = int(Kind.STEP_AGAIN), int(Kind.DONE)


class Convoy:
    """It only looks at replies, and takes none. So whatever it gives up on is still there for the channels."""

    def __init__(self, channels: Sequence[ParentChannel], spinner: Spinner) -> None:
        self._members = [(channel.words, channel) for channel in channels]
        self._spinner, self._fence = spinner, threading.RLock()
        self.longest_wait = len(channels) * spinner.budget
        for words, _ in self._members:
            words[RING_PARENT] = 0

    def send(self, number: int, slot: int) -> None:
        word = number << NUMBER_SHIFT | _STEP_AGAIN | slot
        for words, _ in self._members:
            words[REQUEST] = word
        with self._fence:
            for words, channel in self._members:
                if words[RING_WORKER]:
                    channel.ring()

    def gather(self, number: int) -> bytearray | None:
        """The replies' payloads, end to end. None if a reply is late, large or no success."""
        done, payloads = number << NUMBER_SHIFT | _DONE, bytearray()
        for words, channel in self._members:
            word = words[REPLY]
            if word < done:
                if not self._spinner.until_changed(words, REPLY, word):
                    return None
                word = words[REPLY]
            if word != done:
                size = words[REPLY_SIZE]
                if word != done | HAS_PAYLOAD or size > len(channel.near):
                    return None
                payloads += channel.near[:size]
        return payloads

    def disband(self) -> None:
        """Have the channels pass over the replies that were gathered."""
        for words, channel in self._members:
            channel.seen = words[REPLY]
