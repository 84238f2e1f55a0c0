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

from safevec._system import status
from safevec._system.bell import EVERYONE, Bell
from safevec._system.job_signals import JOB_SIGNALS
from safevec._system.ordering import fence
from safevec._system.shared_file import SharedFile
from safevec._system.streams import fill_closed_streams

KILL_REQUEST = signal.SIGQUIT
_FORWARDED = {
    KILL_REQUEST: signal.SIGKILL,
    signal.SIGTERM: signal.SIGTERM,
    signal.SIGURG: signal.SIGURG,
    signal.SIGVTALRM: signal.SIGVTALRM,
}
_HANDLED = {*_FORWARDED, *JOB_SIGNALS, signal.SIGCHLD, signal.SIGINT}
_ORPHAN_GRACE = 3.0  # for the worker to close its environments once the trainer is gone
_SHUT_RDWR = 2
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36


def split(trainer: int, socket_fd: int, status_fd: int, bell_fd: int, workers_fds: list[int]) -> None:
    """Return in the worker. The keeper never returns."""
    fill_closed_streams()
    _leave_the_terminal()
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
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
        signal.pthread_sigmask(signal.SIG_SETMASK, JOB_SIGNALS)  # until the worker knows what to do with them
        return
    try:
        libc.prctl(_PR_SET_NAME, b"safevec-keeper")
        for fd in {workers_stderr, *workers_fds} - {socket_fd, status_fd, bell_fd}:
            os.close(fd)
        bell = Bell(memoryview(SharedFile(bell_fd).map(Bell.size(0))))
        _Keeper(trainer, worker, socket_fd, output, status.StatusPage(SharedFile(status_fd)), bell).run()
    finally:
        os._exit(0)


def _leave_the_terminal() -> None:
    """So that neither Ctrl-C nor job control reaches a worker.

    A new session would do that too, but Linux schedules each session as a group: workers would take cores
    from other jobs, and a yield would no longer hand the core to a neighbour.
    """
    os.setpgid(0, 0)
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)


class _Keeper:
    def __init__(
        self, trainer: int, worker: int, socket_fd: int, output: int, page: status.StatusPage, bell: Bell
    ) -> None:
        from safevec._system.relay import Relay  # after the fork, so that only the keeper pays

        self._trainer, self._worker, self._output, self._words = trainer, worker, output, page.words
        self._socket, self._bell = socket_fd, bell
        self._relay = Relay(output, page)
        self._signals, wake = os.pipe2(os.O_NONBLOCK)
        os.set_blocking(output, False)
        signal.set_wakeup_fd(wake)
        for number in _HANDLED:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def run(self) -> None:
        self._watch()
        if self._reap():
            self._end_descendants()
        self._relay.drain()
        fence()
        self._words[status.EXITED] = 1
        self._hang_up()
        self._relay.finish()

    def _hang_up(self) -> None:
        """Unlike a close, this reaches both sides even if some other process still holds the socket."""
        ctypes.CDLL(None).shutdown(self._socket, _SHUT_RDWR)

    def _watch(self) -> None:
        poller = select.poll()
        poller.register(self._signals, select.POLLIN)
        poller.register(self._output, select.POLLIN)
        poller.register(self._socket, 0)  # only its hang-up, which comes a moment before we are an orphan
        give_up_at, milliseconds = None, 1000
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
        self._words[status.CLOSING] = 1
        self._bell.ring(0, 0)
        self._bell.wake(EVERYONE)  # we have not mapped the list of sleepers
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
                    self._words[status.EXIT_CODE] = os.waitstatus_to_exitcode(ending)
                    self._worker = 0
        return False

    def _end_descendants(self) -> None:
        from safevec._system import tree

        tree.end(tree.descendants)
        self._reap()
