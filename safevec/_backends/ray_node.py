"""The Ray actor on each node. It drives the local back end there on the trainer's behalf."""

import os
import pickle
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from safevec._backends.backend import Link, Placement, Progress, Remains, Reply
from safevec._backends.local import LocalBackend, LocalLink
from safevec._system.shared_file import Bytes, SharedFile
from safevec._system.spawn import Surroundings
from safevec._transport.buffers import Span
from safevec._transport.channel import Kind

_LONGEST_EXCHANGE = 0.1  # so that the trainer's watchdog sees fresh progress
_ROUTINE = int(Kind.ROUTINE)
Piece = tuple[int, Bytes]  # offset in the shared file, and content
Events = list[tuple[int, Reply | Remains]]  # here and below, a link goes by its key
States = dict[int, tuple[Progress, Sequence[int]]]  # with the leased ports


class Launch(NamedTuple):
    link: int
    variables: dict[str, str]


class Send(NamedTuple):
    link: int
    number: int
    kind: int
    payload: bytes
    outputs: list[Span]
    lockstep: bool


class Control(NamedTuple):
    link: int
    method: str  # of ``Link``
    arguments: tuple[Any, ...] = ()


class News(NamedTuple):
    events: Events
    outputs: list[Piece]
    states: States  # empty after most ordinary steps


def read_pieces(file: SharedFile, spans: list[Span]) -> list[Piece]:
    """Neighbouring workers' rows adjoin, and go as one piece."""
    merged: list[list[int]] = []
    for offset, size in sorted(spans):
        if merged and offset <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], offset + size)
        else:
            merged.append([offset, offset + size])
    return [(start, file.read(start, end - start)) for start, end in merged]


def locate() -> tuple[str, str | None]:
    """Run inside a reservation: its node, and the GPUs that Ray gave it."""
    import ray

    return ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES")


class NodeAgent:
    def __init__(self, placement: Placement) -> None:
        surroundings = Surroundings.capture()
        if surroundings.environ.get("CUDA_VISIBLE_DEVICES") == "":  # Ray's word about this actor, not the workers
            del surroundings.environ["CUDA_VISIBLE_DEVICES"]
        self._backend = LocalBackend(surroundings, placement)
        self._links: dict[int, LocalLink] = {}
        self._ids: dict[Link, int] = {}
        self._awaited: dict[int, Send] = {}
        self._bell, self._bell_pull = socket.socketpair()
        self._bell.setblocking(False)
        self._bell_pull.setblocking(False)
        self._backend.readiness.add(self._bell.fileno())
        self._woken = 0
        self._states_due = 0.0

    def exchange(self, orders: bytes) -> bytes:
        """Carry out commands, and wait briefly for ``News``. The trainer has one such call open at a time.

        Both go as plain pickles, since Ray's own serialiser is slow for many small objects.
        """
        number, inputs, commands = pickle.loads(orders)
        events: Events = []
        written: list[Span] = []
        for offset, content in inputs:
            self._backend.shared.write(offset, content)
        for command in commands:
            self._apply(command, events)
        deadline = time.monotonic() + _LONGEST_EXCHANGE
        while True:
            arrived = self._backend.wait(0 if self._woken >= number else _LONGEST_EXCHANGE)
            for link, event in arrived:
                events.append((self._ids[link], event))
                written += self._note(link, event)
            if not arrived:
                self._silence_bell()
            enough = events and not any(each.lockstep for each in self._awaited.values())
            if enough or self._woken >= number or time.monotonic() >= deadline:
                break
        routine = commands and all(type(each) is Send and each.kind == _ROUTINE for each in commands)
        states = {} if routine and time.monotonic() < self._states_due else self._states()
        return pickle.dumps(News(events, read_pieces(self._backend.shared, written), states), 5)

    def wake(self, number: int) -> None:
        """Make an open exchange return, since the trainer has more to send."""
        self._woken = max(self._woken, number)
        with suppress(BlockingIOError):  # it has bells enough
            self._bell_pull.send(b"!")

    def stack(self, link: int) -> str:
        return self._links[link].stack() if link in self._links else ""

    def close(self) -> None:
        self._backend.close()

    def _silence_bell(self) -> None:
        with suppress(BlockingIOError):
            self._bell.recv(4096)

    def _states(self) -> States:
        self._states_due = time.monotonic() + _LONGEST_EXCHANGE
        return {key: (link.progress(), link.ports()) for key, link in self._links.items()}

    def _apply(self, command: Launch | Send | Control, events: Events) -> None:
        if isinstance(command, Launch):
            try:
                link = self._links[command.link] = self._backend.launch(command.variables)
                self._ids[link] = command.link
            except OSError as error:
                events.append((command.link, Remains(lost=f"cannot start a process: {error}")))
        elif command.link not in self._links:  # it has died, as the trainer is about to learn
            return
        elif isinstance(command, Send):
            self._awaited[command.link] = command
            self._links[command.link].send(command.number, command)
        else:
            getattr(self._links[command.link], command.method)(*command.arguments)

    def _note(self, link: Link, event: Reply | Remains) -> list[Span]:
        """Gives what the worker has written."""
        key = self._ids[link]
        if isinstance(event, Remains):
            self._awaited.pop(key, None)
            del self._links[key], self._ids[link]
            link.release()
        elif key in self._awaited and self._awaited[key].number == event[0]:
            return self._awaited.pop(key).outputs
        return []
