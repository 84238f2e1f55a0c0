"""The Ray actor on each node. It drives the local back end there on the trainer's behalf."""

import os
import socket
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from safevec._engine.backend import Link, Placement, Progress, Remains, Reply, Request
from safevec._engine.local import LocalBackend
from safevec._system.shared_file import Bytes
from safevec._system.spawn import Surroundings
from safevec._transport.buffers import Span

_LONGEST_EXCHANGE = 0.1  # so that the trainer's watchdog sees fresh progress
Piece = tuple[int, Bytes]  # offset in the shared file, and content


class Launch(NamedTuple):
    link: int
    variables: dict[str, str]


class Send(NamedTuple):
    link: int
    number: int
    kind: int
    payload: bytes
    inputs: list[Piece]
    outputs: list[Span]
    lockstep: bool


class Control(NamedTuple):
    link: int
    method: str  # of ``Link``
    arguments: tuple[Any, ...] = ()


class News(NamedTuple):
    events: list[tuple[int, Reply | Remains]]
    outputs: list[Piece]
    states: dict[int, tuple[Progress, Sequence[int]]]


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
        self._links: dict[int, Link] = {}
        self._ids: dict[Link, int] = {}
        self._awaited: dict[int, Send] = {}
        self._bell, self._bell_pull = socket.socketpair()
        self._bell.setblocking(False)
        self._backend.readiness.add(self._bell.fileno())
        self._woken = 0

    def exchange(self, number: int, commands: list[Launch | Send | Control]) -> News:
        """Carry out commands, and wait briefly for replies. The trainer has one such call open at a time."""
        news = News([], [], {})
        for command in commands:
            self._apply(command, news)
        deadline = time.monotonic() + _LONGEST_EXCHANGE
        while True:
            for link, event in self._backend.wait(0 if self._woken >= number else _LONGEST_EXCHANGE):
                self._note(self._ids[link], event, news)
            enough = news.events and not any(each.lockstep for each in self._awaited.values())
            if enough or self._woken >= number or time.monotonic() >= deadline:
                break
            self._silence_bell()
        self._silence_bell()
        news.states.update({key: (link.progress(), link.ports()) for key, link in self._links.items()})
        return news

    def wake(self, number: int) -> None:
        """Make an open exchange return, since the trainer has more to send."""
        self._woken = max(self._woken, number)
        self._bell_pull.send(b"!")

    def stack(self, link: int) -> str:
        return self._links[link].stack() if link in self._links else ""

    def close(self) -> None:
        self._backend.close()

    def _silence_bell(self) -> None:
        try:
            self._bell.recv(4096)
        except BlockingIOError:
            return

    def _apply(self, command: Launch | Send | Control, news: News) -> None:
        if isinstance(command, Launch):
            try:
                link = self._links[command.link] = self._backend.launch(command.variables)
                self._ids[link] = command.link
            except OSError as error:
                news.events.append((command.link, Remains(lost=f"cannot start a process: {error}")))
        elif isinstance(command, Send):
            for offset, content in command.inputs:  # other workers rely on them, even if this one is dead
                self._backend.shared.write(offset, content)
            if command.link in self._links:
                self._awaited[command.link] = command._replace(payload=b"", inputs=[])
                request = Request(None, command.payload, kind=command.kind, lockstep=command.lockstep)
                self._links[command.link].send(command.number, request)
        elif command.link in self._links:
            getattr(self._links[command.link], command.method)(*command.arguments)

    def _note(self, key: int, event: Reply | Remains, news: News) -> None:
        news.events.append((key, event))
        if isinstance(event, Remains):
            self._awaited.pop(key, None)
            link = self._links.pop(key)
            del self._ids[link]
            link.release()
        elif key in self._awaited and self._awaited[key].number == event[0]:
            spans = self._awaited.pop(key).outputs
            news.outputs.extend((offset, self._backend.shared.read(offset, size)) for offset, size in spans)
