"""Windows: a worker's process, in a job object that ends all it starts, and the two ways to get its stack.

The trainer holds the job's only handle, so the system ends the job when the trainer dies, however that happens.
"""

import sys

assert sys.platform == "win32"

import _winapi
import ctypes
import faulthandler
import msvcrt
import os
import pickle
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ctypes import wintypes
from typing import Any

from safevec._system.process.relay import Relay
from safevec._system.process.spawn import Surroundings, interpreter_flags
from safevec._system.process.status import StatusPage
from safevec._system.waiting import wait_until

KILLED = 0x10000  # ``multiprocessing`` gives this exit code too.
_ACCOUNTING = 1
_EXTENDED_LIMITS = 9
_DIE_ON_UNHANDLED_EXCEPTION = 0x400  # Without this, a crash opens a dialog that waits for a click.
_KILL_ON_JOB_CLOSE = 0x2000
_PATIENCE = 5.0

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = _kernel.CreateEventW.restype = wintypes.HANDLE
_Callback = ctypes.WINFUNCTYPE(None, wintypes.LPVOID, wintypes.BOOLEAN)
_callbacks: list[Any] = []


class _Limits(ctypes.Structure):
    """Windows' ``JOBOBJECT_EXTENDED_LIMIT_INFORMATION``."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class _Accounting(ctypes.Structure):
    """Windows' ``JOBOBJECT_BASIC_ACCOUNTING_INFORMATION``."""

    _fields_ = (
        ("times", ctypes.c_int64 * 4),
        *((name, wintypes.DWORD) for name in ("faults", "total", "active", "ended")),
    )


def _checked(result: Any) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class Job:
    """A job whose first process runs ``target(socket)``. Two threads here pass on its stderr and collect its stacks."""

    def __init__(
        self,
        target: Callable[[socket.socket], None],
        surroundings: Surroundings,
        theirs: socket.socket,
        page: StatusPage,
    ) -> None:
        with ExitStack() as resources:
            self._job = wintypes.HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
            # These two events stand in for signals.
            self._abort = wintypes.HANDLE(_checked(_kernel.CreateEventW(None, 0, 0, None)))
            self._dump = wintypes.HANDLE(_checked(_kernel.CreateEventW(None, 0, 0, None)))
            for handle in (self._job, self._abort, self._dump):
                resources.callback(_kernel.CloseHandle, handle)
            limits = _Limits(flags=_DIE_ON_UNHANDLED_EXCEPTION | _KILL_ON_JOB_CLOSE)
            _checked(
                _kernel.SetInformationJobObject(
                    self._job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
                )
            )
            self._process = resources.enter_context(_start(surroundings))
            self.pid = self._process.pid
            process = int(self._process._handle)  # type: ignore[attr-defined]
            stacks, writer = os.pipe()
            resources.callback(os.close, stacks)
            assert self._process.stdin is not None and self._process.stderr is not None
            try:
                # It waits for its orders, so it has started nothing yet.
                _checked(_kernel.AssignProcessToJobObject(self._job, wintypes.HANDLE(process)))
                with suppress(OSError), self._process.stdin as orders:  # An early death is noticed later.
                    handles = [
                        _winapi.DuplicateHandle(
                            _winapi.GetCurrentProcess(), handle or 0, process, 0, False, _winapi.DUPLICATE_SAME_ACCESS
                        )
                        for handle in (msvcrt.get_osfhandle(writer), self._abort.value, self._dump.value)
                    ]
                    orders.write(pickle.dumps(surroundings.sys_path))
                    orders.write(pickle.dumps((surroundings.argv, theirs.share(self.pid), handles, target)))
            finally:
                os.close(writer)
            self._relay = Relay(self._process.stderr.fileno(), page)
            self._readers = [
                threading.Thread(target=self._relay.drain, daemon=True),
                threading.Thread(target=_collect, args=(stacks, page), daemon=True),
            ]
            for reader in self._readers:
                reader.start()
            self._resources = resources.pop_all()

    def poll(self) -> int | None:
        """Return the first process's exit code, or None while it runs."""
        return self._process.poll()

    def request_stack(self) -> None:
        """Have the worker write its stacks."""
        _kernel.SetEvent(self._dump)

    def abort(self) -> None:
        """Have the worker write its stacks and die."""
        _kernel.SetEvent(self._abort)

    def kill(self) -> None:
        """End every process of the job."""
        _kernel.TerminateJobObject(self._job, KILLED)

    def finish(self) -> None:
        """End the job, and wait until its processes are gone and what they wrote has been read."""
        self.kill()
        wait_until(lambda: not self._active() and self.poll() is not None, _PATIENCE)
        for reader in self._readers:
            reader.join(_PATIENCE)
        self._relay.finish()

    def _active(self) -> int:
        counts = _Accounting()
        _kernel.QueryInformationJobObject(self._job, _ACCOUNTING, ctypes.byref(counts), ctypes.sizeof(counts), None)
        return counts.active

    def close(self) -> None:
        """Let go of the handles."""
        self._resources.close()


def _start(surroundings: Surroundings) -> subprocess.Popen[bytes]:
    # A virtual environment's python.exe only launches the real one, whose id and handles we need.
    python = getattr(sys, "_base_executable", sys.executable)
    environ = dict(surroundings.environ)
    if os.path.normcase(python) != os.path.normcase(sys.executable):
        environ["__PYVENV_LAUNCHER__"] = sys.executable
    code = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from {__name__} import run; run()"
    return subprocess.Popen(
        [python, *interpreter_flags(), "-c", code, "--multiprocessing-fork"],
        env=environ,
        cwd=surroundings.restore_directory(),
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # Ctrl-C does not reach a new group.
    )


def _collect(stacks: int, page: StatusPage) -> None:
    with suppress(OSError, ValueError):
        while chunk := os.read(stacks, 65536):
            page.add_stacks(chunk)


def run() -> None:
    """In the new process, read the orders from stdin, listen for the two events, and run the target."""
    sys.argv, shared, (stacks, abort, dump), target = pickle.load(sys.stdin.buffer)
    fd = msvcrt.open_osfhandle(stacks, os.O_WRONLY | os.O_BINARY | os.O_NOINHERIT)
    StatusPage.stacks_fd = fd
    # The system's own thread calls C's ``raise``, which needs no GIL, so even a hang in native code gives its stack.
    _callbacks.append(_Callback(lambda *_: faulthandler.dump_traceback(fd)))
    for event, callback in ((abort, getattr(ctypes.CDLL("ucrtbase"), "raise")), (dump, _callbacks[0])):
        wait = wintypes.HANDLE()
        argument = wintypes.LPVOID(signal.SIGABRT)
        _checked(
            _kernel.RegisterWaitForSingleObject(ctypes.byref(wait), wintypes.HANDLE(event), callback, argument, -1, 0)
        )
    connection = socket.fromshare(shared)
    connection.set_inheritable(False)
    target(connection)
