"""The local back end: workers are processes on this machine."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from safevec._backends.backend import Link, Placement, Progress, Remains, Reply
from safevec._system import blackbox
from safevec._system.host import usable_cores
from safevec._system.process import WorkerProcess
from safevec._system.readiness import Readiness
from safevec._system.shared_file import SharedFile
from safevec._system.spawn import Surroundings
from safevec._transport.channel import REPLY, ParentChannel
from safevec._transport.convoy import Convoy
from safevec._transport.messages import Phase
from safevec._transport.spin import Spinner, may_spin

_THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_ROLL_CALL_INTERVAL = 0.25


Events = list[tuple[Link, Reply | Remains]]


class Sendable(Protocol):
    """A request, or what a node is told of one."""

    @property
    def kind(self) -> int: ...

    @property
    def payload(self) -> bytes: ...

    @property
    def lockstep(self) -> bool: ...


class LocalLink:
    node: str | None = None

    def __init__(self, backend: "LocalBackend", process: WorkerProcess, envs: int) -> None:
        self.process, self.fd = process, process.socket.fileno()
        self.channel = ParentChannel(process.socket, process.blackbox.channel, process.mailbox)
        self._backend, self._envs = backend, envs
        self._remains: Remains | None = None

    def send(self, number: int, request: Sendable) -> None:
        channel = self.channel
        silent = request.lockstep and channel.ordered
        if channel.send(number, request.kind, request.payload, not silent) or silent:
            self._backend.silent[self] = channel

    def progress(self) -> Progress:
        words = self.process.blackbox.words
        phase = Phase(words[blackbox.PHASE])
        return Progress(words[blackbox.PID], phase, words[blackbox.POSITION], words[blackbox.TICKS])

    def ports(self) -> list[int]:
        return self.process.blackbox.ports[: self._envs].tolist()

    def stack(self) -> str:
        return self.process.stack()

    def set_cancelled(self, cancelled: bool) -> None:
        self.process.blackbox.words[blackbox.CANCELLED] = cancelled

    def ask_to_close(self) -> None:
        self.channel.send_close()

    def terminate(self) -> None:
        self.process.terminate()

    def kill(self) -> None:
        self.process.kill()

    def remains(self) -> Remains:
        if self._remains is None:
            exit_code, box = self.process.finish(), self.process.blackbox
            posted = self.channel.posted()
            self._remains = Remains(exit_code, self.progress(), box.new_stacks(), box.output(), posted, self.ports())
        return self._remains

    def release(self) -> None:
        self._backend.forget(self)
        self.channel.release()
        self.process.release()


class LocalBackend:
    def __init__(self, surroundings: Surroundings, placement: Placement) -> None:
        self.shared = SharedFile.create("buffers")
        self.readiness = Readiness()
        self._surroundings, self._placement = surroundings, placement
        self._links: dict[int, LocalLink] = {}
        self.silent: dict[LocalLink, ParentChannel] = {}  # asked, and not to ring when they answer
        self._spinner = Spinner() if may_spin(placement.workers) else None
        self._next_roll_call = 0.0

    def launch(self, variables: dict[str, str]) -> LocalLink:
        environ = {**self._surroundings.environ, **variables}
        if "OMP_NUM_THREADS" not in environ:  # the other pools follow it, if the user has set it
            share = str(max(1, usable_cores() // self._placement.workers))
            environ = {**dict.fromkeys(_THREAD_POOLS, share), **environ}
        surroundings = replace(self._surroundings, environ=environ)
        process = WorkerProcess("safevec._worker.main:serve", surroundings, self.shared, self._placement.inherited_fds)
        link = LocalLink(self, process, self._placement.envs_per_worker)
        self._links[link.fd] = link
        self.readiness.add(link.fd)
        return link

    def flush(self) -> None:
        """Local requests leave as they are sent."""

    def convoy(self, links: Sequence[LocalLink]) -> Convoy | None:
        if self._spinner is None or self._spinner.to_skip:
            return None
        return Convoy([link.channel for link in links], self._spinner)

    def wait(self, seconds: float) -> Events:
        events: Events = []
        silent = self.silent
        while silent:
            # The last to be asked is likely the last to answer, so one wake-up serves for all.
            link, channel = silent.popitem()
            if channel.words[REPLY] == channel.seen:
                spun = seconds and self._spinner and self._spinner.until_changed(channel.words, REPLY, channel.seen)
                if not spun and channel.ask_for_bell():
                    silent[link] = channel
                    break
            if reply := channel.receive():
                events.append((link, reply))
        if silent or not events:
            self._listen(seconds, events)
        if time.monotonic() >= self._next_roll_call:
            self._call_the_roll(events)
        return events

    def _listen(self, seconds: float, events: Events) -> None:
        answered = {link for link, _ in events}
        for fd, _ in self.readiness.poll(seconds):
            if link := self._links.get(fd):
                alive = link.channel.hear()
                # A last reply counts, and the death shows again in the next wait.
                if event := link.channel.receive() or (None if alive or link in answered else link.remains()):
                    events.append((link, event))
                    self.silent.pop(link, None)
        for link, channel in list(self.silent.items()):
            if reply := channel.receive():
                events.append((link, reply))
                del self.silent[link]

    def _call_the_roll(self, events: Events) -> None:
        """Find replies whose bell an interrupt swallowed, and deaths whose socket some fork holds open."""
        self._next_roll_call = time.monotonic() + _ROLL_CALL_INTERVAL
        if not any(isinstance(event, Remains) for _, event in events):
            self._listen(0, events)
        heard = {link for link, _ in events}
        for link in self._links.values():
            if link not in heard:
                exited = link.process.has_exited()
                if event := link.channel.receive() or (link.remains() if exited else None):
                    events.append((link, event))
                    self.silent.pop(link, None)

    def forget(self, link: LocalLink) -> None:
        self.silent.pop(link, None)
        if self._links.get(link.fd) is link:
            del self._links[link.fd]
            self.readiness.remove(link.fd)

    def close(self) -> None:
        links = list(self._links.values())
        for link in links:
            link.kill()
        for link in links:
            link.release()
        self.readiness.close()
        self.shared.close()
