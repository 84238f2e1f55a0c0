"""The local back end: workers are processes on this machine."""

import functools
import operator
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from safevec._backends.interface import Death, Events, Placement, Progress
from safevec._system.host import usable_cores
from safevec._system.interrupts import signals_held, until_signal
from safevec._system.memory.bell import EVERYONE, bit_of
from safevec._system.memory.shared_file import Bytes, SharedFile
from safevec._system.process import status
from safevec._system.process.job_signals import handled_here
from safevec._system.process.spawn import Surroundings
from safevec._system.process.streams import fill_closed_streams, write_all
from safevec._system.process.worker_process import WorkerProcess, start_process
from safevec._system.waiting import Readiness
from safevec._transport.codec import encode
from safevec._transport.connection import Connection
from safevec._transport.memory import ARRAYS_FILE, FILE_NAMES, REQUESTS_FILE, TABLE_FILE
from safevec._transport.messages import Order, Phase
from safevec._transport.requests import Requests
from safevec._transport.table import Table, TablePlan

_THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_ROLL_CALL_INTERVAL = 0.25
_CLOSE = encode(Order.CLOSE)


class LocalLink:
    """The ``Link`` to a process on this machine. That protocol describes its methods."""

    node: str | None = None

    def __init__(self, backend: "LocalBackend", process: WorkerProcess, envs: int) -> None:
        self.fd = process.socket.fileno()
        self.worker: int | None = None
        self._backend = backend
        self._process = process
        self._envs = envs
        self._connection = Connection(process.socket, blocking=False)
        self._backed_up = False
        self._latest_message: object = None
        self._death: Death | None = None

    def assign(self, worker: int) -> None:
        self.worker = worker

    def expect_messages(self, expected: bool) -> None:
        """Do nothing, since its socket is watched all the time."""

    def send(self, message: bytes) -> None:
        self._note_backlog(not self._connection.send(message))

    def _note_backlog(self, backed_up: bool) -> None:
        if backed_up != self._backed_up:
            self._backed_up = backed_up
            self._backend.readiness.watch_for_room(self.fd, backed_up)

    def events(self, exited: bool = False) -> Events:
        """Return its messages, and after them its death."""
        if self._backed_up:
            self._note_backlog(not self._connection.flush())
        events: Events = [(self, message) for message in self._connection.receive() if message]
        if events:
            self._latest_message = events[-1][1]
        if self._death is None and (exited or self._connection.ended):
            exit_code = self._process.finish()
            page = self._process.status
            write_all(1, page.unwritten())
            # It may have died just after it had sent the first of these.
            events += [(self, record) for record in page.unsent.read() if record != self._latest_message]
            self._death = Death(
                exit_code,
                self.progress(),
                page.call(),
                page.new_stacks(),
                page.stderr.text(),
                self.ports(),
                page.stdout.text(),
                page.episodes[: self._envs].tolist(),
            )
        return events if self._death is None else [*events, (self, self._death)]

    def note_handled_signals(self, handled: int) -> None:
        """Tell the worker which of the job's signals the trainer handles."""
        self._process.status.fields[status.TRAINER_HANDLES] = handled

    def disown(self) -> None:
        """Close our end of the socket, in a fork of the trainer."""
        self._process.socket.close()

    def has_exited(self) -> bool:
        """Return whether the process has ended."""
        return self._process.has_exited()

    def progress(self) -> Progress:
        fields = self._process.status.fields
        return Progress(
            pid=fields[status.PID],
            phase=Phase(fields[status.PHASE]),
            local_index=fields[status.LOCAL_INDEX],
            request=fields[status.REQUEST],
            ticks=fields[status.TICKS],
            began_ns=fields[status.BEGAN],
        )

    def ports(self) -> list[int]:
        return self._process.status.ports[: self._envs].tolist()

    def memory(self) -> int:
        """Return the memory of the process and of all that it has started."""
        return self._process.resident_bytes()

    def request_stack(self) -> None:
        self._process.request_stack()

    def take_stack(self) -> str:
        return self._process.status.new_stacks()

    def ask_to_close(self) -> None:
        self._process.status.fields[status.CLOSING] = 1
        self.send(_CLOSE)
        self._backend.ring(0, EVERYONE if self.worker is None else bit_of(self.worker))

    def abort(self) -> None:
        self._process.abort()

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()

    def release(self) -> None:
        self._backend.forget(self)
        self._process.release()


class LocalBackend:
    """The ``Backend`` for this machine. That protocol describes its methods."""

    def __init__(self, surroundings: Surroundings, placement: Placement) -> None:
        fill_closed_streams()
        self._files = [SharedFile.create(name) for name in FILE_NAMES]
        self.requests = Requests(self._files[REQUESTS_FILE], placement.first_envs, self._knock)
        self.ring = self.requests.bell.ring
        self.readiness = Readiness()
        self._table: Table | None = None
        self._surroundings = surroundings
        self._placement = placement
        self._links: dict[int, LocalLink] = {}
        self._next_roll_call = 0.0
        self._recently_handled = deque([handled_here()], maxlen=8)

    def launch(self, variables: dict[str, str]) -> LocalLink:
        environ = {**self._surroundings.environ, **variables}
        # Each worker would start a thread for every core. If the user has set this variable, the other pools follow it.
        if "OMP_NUM_THREADS" not in environ:
            share = str(max(1, usable_cores() // self._placement.per_machine))
            environ = {**dict.fromkeys(_THREAD_POOLS, share), **environ}
        if (threads := environ["OMP_NUM_THREADS"].partition(",")[0]).isdigit():
            environ.setdefault("OPENCV_FOR_THREADS_NUM", threads)  # OpenCV's does not follow it.
        surroundings = replace(self._surroundings, environ=environ)
        process = start_process("safevec._worker_main:live", surroundings, self._files, self._placement.inherited_fds)
        link = LocalLink(self, process, len(self._placement.groups[0]))
        self._links[link.fd] = link
        self.readiness.add(link.fd)
        return link

    def share_arrays(self, arrays: Iterable[tuple[int, Bytes]]) -> None:
        for offset, content in arrays:
            self._files[ARRAYS_FILE].write(offset, content)

    def open_table(self, plan: TablePlan) -> Table:
        self._table = Table(self._files[TABLE_FILE], plan)
        return self._table

    def _knock(self, workers: int) -> None:
        bell = self.requests.bell
        with signals_held():
            for link in self._links.values():
                if link.worker is not None and bell.sleepers[link.worker] and workers & bit_of(link.worker):
                    link.send(b"")

    def wait(self, seconds: float) -> Events:
        ready = until_signal(lambda: self.readiness.poll(seconds))
        ready = self.readiness.poll(0) if ready is None else ready
        links = {self._links[fd]: False for fd in ready if fd in self._links}
        if time.monotonic() >= self._next_roll_call:  # Some fork may hold a dead worker's socket open.
            self._next_roll_call = time.monotonic() + _ROLL_CALL_INTERVAL
            # A handler may remove itself before a worker has had the time to look at the very same signal.
            self._recently_handled.append(handled_here())
            handled = functools.reduce(operator.or_, self._recently_handled)
            for link in self._links.values():
                link.note_handled_signals(handled)
            links.update({link: True for link in self._links.values() if link.has_exited()})
        return [event for link, exited in links.items() for event in link.events(exited)]

    def memory(self, links: Sequence[LocalLink | None]) -> list[int]:
        return [0 if link is None else link.memory() for link in links]

    def forget(self, link: LocalLink) -> None:
        """Stop watching a link that is released."""
        if self._links.get(link.fd) is link:
            del self._links[link.fd]
            self.readiness.remove(link.fd)

    def disown(self) -> None:
        for link in self._links.values():
            link.disown()

    def close(self) -> None:
        links = list(self._links.values())
        for link in links:
            link.kill()
        for link in links:
            link.release()
        for resource in (self.readiness, self.requests, self._table, *self._files):
            if resource is not None:
                resource.close()
