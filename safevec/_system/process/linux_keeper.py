"""Linux: a small parent for each worker, which outlives it and cleans up after it.

The freshly spawned interpreter forks before it imports anything large. The child becomes the worker.
The parent stays as its *keeper*: a subreaper, so that whatever the worker starts remains its descendant,
even in a session of its own. It needs no GIL from the worker, so a hang in native code cannot stop it.
"""

import ctypes
import fcntl
import os
import select
import signal
import termios
import time
from contextlib import suppress

from safevec._system.memory.bell import EVERYONE, Bell
from safevec._system.memory.ordering import fence
from safevec._system.memory.shared_file import SharedFile
from safevec._system.process import status
from safevec._system.process.job_signals import JOB_SIGNALS
from safevec._system.process.streams import fill_closed_streams

KILL_REQUEST = signal.SIGQUIT
_FORWARDED = {
    KILL_REQUEST: signal.SIGKILL,
    signal.SIGTERM: signal.SIGTERM,
    signal.SIGURG: signal.SIGURG,
    signal.SIGVTALRM: signal.SIGVTALRM,
}
_HANDLED = {*_FORWARDED, *JOB_SIGNALS, signal.SIGCHLD, signal.SIGINT}
_ORPHAN_GRACE = 3.0  # The worker has so long to close its environments once the trainer is gone.
_SHUT_RDWR = 2
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36


def split(trainer: int, marker: str, socket_fd: int, status_fd: int, bell_fd: int, workers_fds: list[int]) -> None:
    """Fork, and return in the worker. The keeper never returns."""
    fill_closed_streams()
    _leave_the_terminal()
    libc = ctypes.CDLL(None)
    is_subreaper = libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)) == 0  # qemu's user mode refuses this.
    output, workers_stderr = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
    keeper = os.getpid()
    worker = os.fork()
    if worker == 0:
        libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != keeper:
            os._exit(1)
        os.dup2(workers_stderr, 2)
        os.close(workers_stderr)
        os.close(output)
        # They wait until the worker knows what to do with them.
        signal.pthread_sigmask(signal.SIG_SETMASK, JOB_SIGNALS)
        return
    try:
        libc.prctl(_PR_SET_NAME, b"safevec-keeper")
        for fd in {workers_stderr, *workers_fds} - {socket_fd, status_fd, bell_fd}:
            os.close(fd)
        bell = Bell(memoryview(SharedFile(bell_fd).map(Bell.size(0))))
        _Keeper(trainer, worker, socket_fd, output, status.StatusPage(SharedFile(status_fd)), bell).run(
            None if is_subreaper else marker
        )
    finally:
        os._exit(0)


def _leave_the_terminal() -> None:
    """Keep Ctrl-C and job control away from the worker.

    A new session would do that too, but Linux schedules each session as a group. Workers would then take cores from
    other jobs, and a yield would no longer hand the core to a neighbour.
    """
    os.setpgid(0, 0)
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)


class _Keeper:
    """Relays the worker's stderr and signals while it lives, and ends all that it started when it dies."""

    def __init__(
        self, trainer: int, worker: int, socket_fd: int, output: int, page: status.StatusPage, bell: Bell
    ) -> None:
        from safevec._system.process.relay import (
            Relay,  # This comes after the fork, so that only the keeper pays for it.
        )

        self._trainer = trainer
        self._worker = worker
        self._output = output
        self._fields = page.fields
        self._socket = socket_fd
        self._bell = bell
        self._relay = Relay(output, page)
        self._signals, wake = os.pipe2(os.O_NONBLOCK)
        os.set_blocking(output, False)
        signal.set_wakeup_fd(wake)
        for number in _HANDLED:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def run(self, marker: str | None) -> None:
        """Keep the worker to its end. If orphans do not come to us, they are found by the variable ``marker``."""
        self._watch()
        if self._reap() or marker is not None:
            self._end_descendants(marker)
        self._relay.drain()
        fence()
        self._fields[status.EXITED] = 1  # Only now does the trainer learn of the death, so the old ports are free.
        self._hang_up()
        self._relay.finish()

    def _hang_up(self) -> None:
        """Shut the socket down. Unlike a close, that reaches both sides even if another process still holds it."""
        ctypes.CDLL(None).shutdown(self._socket, _SHUT_RDWR)

    def _watch(self) -> None:
        poller = select.poll()
        poller.register(self._signals, select.POLLIN)
        poller.register(self._output, select.POLLIN)
        poller.register(self._socket, 0)  # This asks only for its hang-up, which comes just before we are an orphan.
        give_up_at = None
        milliseconds = 1000
        while self._worker:
            for fd, _ in poller.poll(milliseconds):
                if fd == self._signals:
                    self._forward(os.read(fd, 256))
                elif fd == self._socket:
                    poller.unregister(fd)
                    milliseconds = 20
                elif not self._relay.pump():
                    poller.unregister(fd)
            if os.getppid() != self._trainer:
                if give_up_at is None:
                    give_up_at = time.monotonic() + _ORPHAN_GRACE
                    self._ask_to_close()
                elif time.monotonic() >= give_up_at:
                    os.kill(self._worker, signal.SIGKILL)
            self._reap()

    def _ask_to_close(self) -> None:
        self._fields[status.CLOSING] = 1
        self._bell.ring(0, 0)
        self._bell.wake(EVERYONE)  # We have not mapped the list of sleepers.
        self._hang_up()

    def _forward(self, numbers: bytes) -> None:
        for number in numbers:
            if number in _FORWARDED:
                os.kill(self._worker, _FORWARDED[signal.Signals(number)])

    def _reap(self) -> bool:
        """Collect the dead, and say whether any child is left."""
        with suppress(ChildProcessError):
            while True:
                pid, ending = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    return True
                if pid == self._worker:
                    self._fields[status.EXIT_CODE] = os.waitstatus_to_exitcode(ending)
                    self._worker = 0
        return False

    def _end_descendants(self, marker: str | None) -> None:
        from safevec._system.process import tree

        tree.end(lambda: tree.descendants() if marker is None else tree.marked(marker))
        self._reap()
