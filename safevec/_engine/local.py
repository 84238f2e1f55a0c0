"""The local back end: workers are processes on this machine."""

import time
from dataclasses import replace

from safevec._engine.backend import Link, Placement, Progress, Remains, Reply, Request
from safevec._system import blackbox
from safevec._system.host import usable_cores
from safevec._system.process import WorkerProcess
from safevec._system.readiness import Readiness
from safevec._system.shared_file import SharedFile
from safevec._system.spawn import Surroundings
from safevec._transport.channel import ParentChannel
from safevec._transport.messages import Phase
from safevec._transport.spin import Spinner

_THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_ROLL_CALL_INTERVAL = 0.25


class LocalLink:
    node: str | None = None

    def __init__(self, backend: "LocalBackend", process: WorkerProcess, envs: int) -> None:
        self.process, self.fd = process, process.socket.fileno()
        self.channel = ParentChannel(process.socket, process.mailbox)
        self.stack, self.terminate, self.kill = process.stack, process.terminate, process.kill
        self.ask_to_close, self.set_cancelled = self.channel.send_close, process.blackbox.set_cancelled
        self._backend, self._envs = backend, envs
        self._remains: Remains | None = None

    def send(self, number: int, request: Request) -> None:
        self.channel.send(number, request.kind, request.payload)

    def progress(self) -> Progress:
        words = self.process.blackbox.words()
        phase = Phase(words[blackbox.PHASE])
        return Progress(words[blackbox.PID], phase, words[blackbox.POSITION], words[blackbox.TICKS])

    def ports(self) -> list[int]:
        return self.process.blackbox.ports(self._envs)

    def remains(self) -> Remains:
        if self._remains is None:
            exit_code, box = self.process.finish(), self.process.blackbox
            posted = self.process.mailbox.read(0, box.words()[blackbox.POSTED])
            self._remains = Remains(exit_code, self.progress(), box.new_stacks(), box.output(), posted, self.ports())
        return self._remains

    def release(self) -> None:
        self._backend.forget(self)
        self.process.release()


class LocalBackend:
    def __init__(self, surroundings: Surroundings, placement: Placement) -> None:
        self.shared = SharedFile.create("buffers")
        self.readiness = Readiness()
        self._surroundings, self._placement = surroundings, placement
        self._links: dict[int, LocalLink] = {}
        self._spinner = Spinner(enabled=placement.workers < usable_cores())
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

    def flush(self, lockstep: bool) -> None:
        """Local requests leave as they are sent."""

    def wait(self, seconds: float) -> list[tuple[Link, Reply | Remains]]:
        poll, links = self.readiness.poll, self._links
        events: list[tuple[Link, Reply | Remains]] = []
        spun = self._spinner.spin(poll) if seconds > 0 else None
        for fd, _ in spun or poll(seconds):
            if link := links.get(fd):
                events.append((link, link.channel.receive() or link.remains()))
        if time.monotonic() >= self._next_roll_call:
            events += self._silent_deaths({link for link, _ in events})
        return events

    def _silent_deaths(self, heard: set[Link]) -> list[tuple[Link, Reply | Remains]]:
        """Without a keeper, a death shows no end-of-file while some fork still holds the socket."""
        self._next_roll_call = time.monotonic() + _ROLL_CALL_INTERVAL
        dead = [link for link in self._links.values() if link not in heard and link.process.has_exited()]
        readable = {fd for fd, _ in self.readiness.poll(0)} if dead else set()
        return [(link, link.remains()) for link in dead if link.fd not in readable]

    def forget(self, link: LocalLink) -> None:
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
