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

from safevec._system.host import portable
from safevec._system.memory.ordering import fence
from safevec._system.memory.shared_file import SharedFile
from safevec._system.process import job_signals, status
from safevec._system.process.as_child import become_child
from safevec._system.process.spawn import Surroundings, spawn_portably, spawn_with_prelude
from safevec._system.process.status import StatusPage
from safevec._system.process.streams import fill_closed_streams, keep_last_words, take_closed_streams
from safevec._system.waiting import wait_until

_KEEPER_PATIENCE = 6.0


@dataclass(frozen=True)
class Endpoints:
    """What a worker's entry function is given."""

    socket: socket.socket
    files: Sequence[SharedFile]
    status: StatusPage
    tree_root: int  # The worker and all that it starts descend from this process.


@dataclass(frozen=True)
class _Entry:
    """What a new process runs first. It prepares the process, and then calls ``function``, given as ``module:name``."""

    function: str
    authkey: bytes
    trainer: int
    marker: str
    kept: bool  # If so, it has a keeper.
    follows_signals: bool  # If so, it survives a scheduler's signals that the trainer handles.

    def run_with_descriptors(self, socket_fd: int, status_fd: int, *fds: int) -> None:
        """Do as ``run`` does, given inherited descriptors."""
        self.run(socket.socket(fileno=socket_fd), SharedFile(status_fd), list(map(SharedFile, fds)))

    def run(self, connection: socket.socket, status_file: SharedFile, files: Sequence[SharedFile]) -> None:
        """Prepare this process, and call the function."""
        job_signals.ignore_outside_interrupts()
        if not self.kept:
            take_closed_streams()
        become_child(self.trainer, self.authkey)
        _keep_descriptors_private()
        page = StatusPage(status_file)
        page.record_stacks()
        page.fields[status.PID] = os.getpid()
        job_signals.survive(lambda: self._handled_signals(page))
        if self.kept:
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
        elif sys.platform != "win32":
            from safevec._system.process import macos_janitor as janitor

            os.setsid()
            _kept_alive = janitor.start(self.trainer, self.marker, status_file)
        keep_last_words(page)
        module, _, name = self.function.partition(":")
        root = os.getppid() if self.kept else os.getpid()
        getattr(import_module(module), name)(Endpoints(connection, files, page, root))

    def _handled_signals(self, page: StatusPage) -> int:
        """Return the signals that the trainer handled at its last check or handles now, as bits."""
        if page.fields[status.TERMINATING] or not self.follows_signals:
            return 0
        return page.fields[status.TRAINER_HANDLES] | job_signals.handled_by(self.trainer)


def _keep_descriptors_private() -> None:
    """Keep simulators from inheriting our descriptors, which they would hold open after the worker's death."""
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
        self._kept = not portable()
        self._finished = False
        # All that the worker starts inherits this variable, and can be found by it if there is no keeper.
        self._marker = f"SAFEVEC_WORKER_{secrets.token_hex(8).upper()}"
        surroundings = replace(surroundings, environ={**surroundings.environ, self._marker: "1"})
        fill_closed_streams()
        with ExitStack() as resources:
            self.socket, theirs = socket.socketpair()
            resources.callback(self.socket.close)
            if theirs.family in (socket.AF_INET, socket.AF_INET6):  # Windows makes the pair from TCP.
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            # The mapping outlives the file's descriptor, which is needed only for the start.
            with theirs, closing(SharedFile.create("status")) as page:
                self.status = StatusPage(page)
                resources.callback(self.status.close)
                authkey = bytes(multiprocessing.current_process().authkey)
                entry = _Entry(function, authkey, os.getpid(), self._marker, self._kept, surroundings.is_trainer)
                self._child = self._spawn(entry, surroundings, theirs, page, files, inherited_fds)
            self._resources = resources.pop_all()
        self.status.fields[status.TRAINER_HANDLES] = job_signals.handled_here()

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
        arguments = f"{os.getpid()}, {self._marker!r}, {fds[0]}, {fds[1]}, {fds[2]}"
        call = f"from safevec._system.process.linux_keeper import split; split({arguments}"
        start = partial(entry.run_with_descriptors, *fds)
        return spawn_with_prelude(start, surroundings, lambda passed: f"{call}, {passed})", [*fds, *inherited_fds])

    def has_exited(self) -> bool:
        """Return whether our own child, which is the keeper if there is one, has ended."""
        return self._child.poll() is not None

    def resident_bytes(self) -> int:
        """Return the memory of the worker and of all that it has started."""
        from safevec._system.process import tree

        return 0 if self.has_exited() else tree.resident_bytes(self._child.pid)

    def request_stack(self) -> None:
        """Have the worker write its Python stacks to its status page."""
        if status.STACK_SIGNAL is not None:
            self._signal(status.STACK_SIGNAL)

    def abort(self) -> None:
        """Have a hung worker write its stacks, and then close or die."""
        self.status.fields[status.ABORTED] = 1
        self._signal(status.HANG_SIGNAL or signal.SIGTERM)

    def terminate(self) -> None:
        """Send SIGTERM, which the worker obeys even if the trainer handles that signal itself."""
        self.status.fields[status.TERMINATING] = 1
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        """Kill the worker. A keeper is asked to, so that it survives to end the rest, even if it was stopped."""
        # Until the worker has begun there is nothing else to end, and the keeper may not listen yet. It would then miss
        # the request in a shell's background job, which starts with that signal ignored.
        has_begun = self.status.fields[status.PID] != 0
        if self._kept and has_begun:
            from safevec._system.process.linux_keeper import KILL_REQUEST

            self._signal(KILL_REQUEST)
            self._signal(signal.SIGCONT)
        else:
            self._signal(signal.SIGKILL)

    def finish(self) -> int | None:
        """Make sure that the worker and all that it started are gone. Return its exit code, or minus a signal."""
        self._finished = True
        if not self.status.fields[status.EXITED]:
            if self._kept:
                self.kill()
                wait_until(self.has_exited, _KEEPER_PATIENCE)
            else:
                wait_until(self.has_exited, 0.5)  # Its socket closes a moment before it has an exit code.
        fields = self.status.fields
        if fields[status.EXITED]:
            fence()
            return fields[status.EXIT_CODE]
        from safevec._system.process import tree  # There was no keeper, or it was killed too.

        tree.end(lambda: tree.marked(self._marker))
        wait_until(self.has_exited, 1.0)
        if not self._kept and fields[status.PID]:
            wait_until(lambda: self.status.fields[status.DRAINED], 1.0)
            fence()
        return self._child.poll()

    def release(self) -> None:
        """End the process if need be, and let go of its socket and status page."""
        if not self._finished:
            self.finish()
        wait_until(self.has_exited, _KEEPER_PATIENCE)
        self._resources.close()

    def _signal(self, number: int) -> None:
        if not self.has_exited():  # Until we reap it, no other process can have its id.
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self._child.pid, number)


class _WindowsProcess(WorkerProcess):
    """A worker on Windows, which has no signals, and no gentle way to end a process."""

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
        return import_module("safevec._system.process.windows_job").Job(start, surroundings, theirs, self.status)

    def request_stack(self) -> None:
        """See ``WorkerProcess.request_stack``."""
        self._child.request_stack()

    def abort(self) -> None:
        """Have a hung worker write its stacks and die."""
        self._child.abort()

    def kill(self) -> None:
        """End the worker's job."""
        self._child.kill()

    terminate = kill

    def finish(self) -> int | None:
        """See ``WorkerProcess.finish``."""
        if not self._finished:
            self._finished = True
            wait_until(self.has_exited, 0.5)  # Its socket closes a moment before it has an exit code.
            self._child.finish()
            self._resources.callback(self._child.close)
        return self._child.poll()


start_process = _WindowsProcess if sys.platform == "win32" else WorkerProcess
