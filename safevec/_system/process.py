"""One worker process, with all that it starts, as its parent sees it."""

import multiprocessing
import os
import secrets
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

from safevec._system import job_signals, status
from safevec._system.as_child import become_child
from safevec._system.host import portable
from safevec._system.ordering import fence
from safevec._system.shared_file import SharedFile
from safevec._system.spawn import Surroundings, spawn_portably, spawn_with_prelude
from safevec._system.status import StatusPage
from safevec._system.streams import fill_closed_streams, keep_last_words, take_closed_streams
from safevec._system.waiting import wait_until

_KEEPER_PATIENCE = 6.0


@dataclass(frozen=True)
class Endpoints:
    """What a worker's entry function is given."""

    socket: socket.socket
    files: Sequence[SharedFile]
    status: StatusPage
    tree_root: int


@dataclass(frozen=True)
class _Entry:
    function: str
    authkey: bytes
    trainer: int
    marker: str
    kept: bool
    follows_signals: bool

    def run_with_descriptors(self, socket_fd: int, status_fd: int, *fds: int) -> None:
        self.run(socket.socket(fileno=socket_fd), SharedFile(status_fd), list(map(SharedFile, fds)))

    def run(self, connection: socket.socket, status_file: SharedFile, files: Sequence[SharedFile]) -> None:
        signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would be inherited by simulators
        if not self.kept:
            take_closed_streams()
        become_child(self.trainer, self.authkey)
        _keep_descriptors_private()
        page = StatusPage(status_file)
        page.record_stacks()
        page.words[status.PID] = os.getpid()
        job_signals.survive(lambda: self._handled_signals(page))
        if self.kept:
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
        elif sys.platform != "win32":
            from safevec._system import janitor

            os.setsid()
            _janitor = janitor.start(self.trainer, self.marker, status_file)
        keep_last_words(page)
        module, _, name = self.function.partition(":")
        root = os.getppid() if self.kept else os.getpid()
        getattr(import_module(module), name)(Endpoints(connection, files, page, root))

    def _handled_signals(self, page: StatusPage) -> int:
        """As of the trainer's last check, and as of now: it may have set or removed a handler in between."""
        if page.words[status.TERMINATING] or not self.follows_signals:
            return 0
        return page.words[status.TRAINER_HANDLES] | job_signals.handled_by(self.trainer)


def _keep_descriptors_private() -> None:
    """A simulator that inherited one of ours would keep it open after the worker's death."""
    with suppress(OSError):
        for fd in map(int, os.listdir("/dev/fd")):
            if fd > 2:
                with suppress(OSError):
                    os.set_inheritable(fd, False)


class WorkerProcess:
    """Owns the process, its socket and its status page, until ``release``. The first of ``files`` holds the bell."""

    def __init__(
        self, function: str, surroundings: Surroundings, files: Sequence[SharedFile], inherited_fds: Sequence[int] = ()
    ) -> None:
        self._kept, self._finished = not portable(), False
        self._marker = f"SAFEVEC_WORKER_{secrets.token_hex(8).upper()}"
        surroundings = replace(surroundings, environ={**surroundings.environ, self._marker: "1"})
        fill_closed_streams()
        with ExitStack() as resources:
            self.socket, theirs = socket.socketpair()
            resources.callback(self.socket.close)
            for end in (self.socket, theirs) if theirs.family in (socket.AF_INET, socket.AF_INET6) else ():
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            # The map holds a descriptor of its own, so the file's is needed only for the start.
            with theirs, closing(SharedFile.create("status")) as page:
                self.status = StatusPage(page)
                resources.callback(self.status.close)
                authkey = bytes(multiprocessing.current_process().authkey)
                entry = _Entry(function, authkey, os.getpid(), self._marker, self._kept, surroundings.is_trainer)
                self._child = self._spawn(entry, surroundings, theirs, page, files, inherited_fds)
            self._resources = resources.pop_all()
        self.status.words[status.TRAINER_HANDLES] = job_signals.handled_here()

    def _spawn(
        self,
        entry: _Entry,
        surroundings: Surroundings,
        theirs: socket.socket,
        page: SharedFile,
        files: Sequence[SharedFile],
        inherited_fds: Sequence[int],
    ) -> Any:
        if not self._kept:
            return spawn_portably(partial(entry.run, theirs, page, files), surroundings)
        fds = [theirs.fileno(), page.fd, *(file.fd for file in files)]
        call = f"from safevec._system.keeper import split; split({os.getpid()}, {fds[0]}, {fds[1]}, {fds[2]}"
        start = partial(entry.run_with_descriptors, *fds)
        return spawn_with_prelude(start, surroundings, lambda passed: f"{call}, {passed})", [*fds, *inherited_fds])

    def has_exited(self) -> bool:
        return self._child.poll() is not None

    def resident_bytes(self) -> int:
        from safevec._system import tree

        return 0 if self.has_exited() else tree.resident_bytes(self._child.pid)

    def request_stack(self) -> None:
        """The worker's Python stacks then appear in its status page."""
        if status.STACK_SIGNAL is not None:
            self._signal(status.STACK_SIGNAL)

    def abort(self) -> None:
        """The same, and then it dies."""
        self._signal(status.HANG_SIGNAL or signal.SIGTERM)

    def terminate(self) -> None:
        self.status.words[status.TERMINATING] = 1
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        if self._kept:
            from safevec._system.keeper import KILL_REQUEST

            self._signal(KILL_REQUEST)
            self._signal(signal.SIGCONT)
        else:
            self._signal(signal.SIGKILL)

    def finish(self) -> int | None:
        """Make sure that the worker and all it started are gone. Gives its exit code, or minus a signal."""
        self._finished = True
        if not self.status.words[status.EXITED]:
            if self._kept:
                self.kill()
                wait_until(self.has_exited, _KEEPER_PATIENCE)
            else:
                wait_until(self.has_exited, 0.5)  # its socket closes a moment before it has an exit code
        words = self.status.words
        if words[status.EXITED]:
            fence()
            return words[status.EXIT_CODE]
        from safevec._system import tree  # there was no keeper, or it was killed too

        tree.end(lambda: tree.marked(self._marker))
        wait_until(self.has_exited, 1.0)
        if not self._kept and words[status.PID]:
            wait_until(lambda: self.status.words[status.DRAINED], 1.0)
            fence()
        return self._child.poll()

    def release(self) -> None:
        if not self._finished:
            self.finish()
        wait_until(self.has_exited, _KEEPER_PATIENCE)
        self._resources.close()

    def _signal(self, number: int) -> None:
        if not self.has_exited():  # until we reap it, no other process can have its id
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self._child.pid, number)


class _WindowsProcess(WorkerProcess):
    """There are no signals, and no gentle way to end a process."""

    def _spawn(
        self,
        entry: _Entry,
        surroundings: Surroundings,
        theirs: socket.socket,
        page: SharedFile,
        files: Sequence[SharedFile],
        inherited_fds: Sequence[int],
    ) -> Any:
        start = partial(entry.run, status_file=page, files=files)
        return import_module("safevec._system.windows").Job(start, surroundings, theirs, self.status)

    def request_stack(self) -> None:
        self._child.request_stack()

    def abort(self) -> None:
        self._child.abort()

    def kill(self) -> None:
        self._child.kill()

    terminate = kill

    def finish(self) -> int | None:
        if not self._finished:
            self._finished = True
            wait_until(self.has_exited, 0.5)  # its socket closes a moment before it has an exit code
            self._child.finish()
            self._resources.callback(self._child.close)
        return self._child.poll()


start_process = _WindowsProcess if sys.platform == "win32" else WorkerProcess
