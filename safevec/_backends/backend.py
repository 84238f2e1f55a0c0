"""The interface between the engine and its workers, wherever they run. It deals in bytes alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from safevec._system.shared_file import Bytes, SharedFile
from safevec._transport.buffers import Span
from safevec._transport.channel import Kind
from safevec._transport.convoy import Convoy
from safevec._transport.messages import Phase


class Traffic(NamedTuple):
    """The parts of the shared file that a request reads and writes. A remote worker needs them carried."""

    inputs: list[Span]
    outputs: list[Span]
    version: int | None = None  # inputs of one version are carried to a machine only once


class Listener(Protocol):
    """Whoever asked."""

    lockstep: bool

    def finished(self, seat: Any, request: "Request", records: list[Any]) -> None: ...

    def failed(self, seat: Any, request: "Request", records: list[Any], error: BaseException) -> None: ...


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    message: Any
    payload: bytes
    listener: Listener | None = None  # None: part of a worker's start
    kind: int = Kind.MESSAGE
    traffic: Callable[[], Traffic] | None = None
    lockstep: bool = False  # its reply is of no use before those to the requests sent with it


class Progress(NamedTuple):
    pid: int = 0
    phase: Phase = Phase.START
    position: int = 0
    ticks: int = 0


@dataclass(frozen=True)
class Remains:
    """What a dead worker left."""

    exit_code: int | None = None  # minus the signal, if one killed it
    progress: Progress = Progress()  # noqa: RUF009  (immutable)
    stack: str = ""
    stderr: str = ""
    posted: Bytes = b""
    ports: Sequence[int] = ()
    lost: str | None = None  # why there is no exit code
    hopeless: bool = False  # another try would end the same way


Reply = tuple[int, int, Bytes]  # number, kind, payload


class Link(Protocol):
    """One life of one worker. ``wait`` reports its death again and again, until it is released."""

    node: str | None

    def send(self, number: int, request: Request) -> None: ...

    def progress(self) -> Progress: ...

    def ports(self) -> Sequence[int]:
        """The first leased port of each environment, or 0."""

    def stack(self) -> str: ...

    def set_cancelled(self, cancelled: bool) -> None: ...

    def ask_to_close(self) -> None: ...

    def terminate(self) -> None: ...

    def kill(self) -> None: ...

    def release(self) -> None: ...


class Backend(Protocol):
    shared: SharedFile

    def launch(self, variables: dict[str, str]) -> Link: ...

    def flush(self) -> None:
        """Deliver what was sent."""

    def convoy(self, links: Sequence[Any]) -> Convoy | None:
        """A direct way to these idle workers, if there is one and spinning pays."""

    def wait(self, seconds: float) -> list[tuple[Link, Reply | Remains]]: ...

    def close(self) -> None: ...


class Placement(NamedTuple):
    """What a back end must know about the workers to come."""

    workers: int
    envs_per_worker: int
    inherited_fds: Sequence[int]
