"""Stops what a top level would do outside the process when it runs again, since the trainer has done that already.

files                                      ``file_guard.py`` pretends that the change was made
programs, connections                      an audit hook refuses them, apart from what ``questions.py`` allows
writable memory maps                       that hook refuses them too
SQLite databases                           ``databases.py`` lets them only be read
file locks that the trainer holds          ``file_locks.py`` passes them
threads, native writers such as OpenCV's   ``replaced_functions.py`` refuses them
handlers for the exit and for signals      they are dropped, and so is an alarm

A refusal ends its statement, unless ``unused_results.py`` finds that the code can go on without that call.
"""

import atexit
import mmap
import os
import signal
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, NamedTuple

from safevec._errors import MisuseError
from safevec._inheritance.rerun import databases, own_settings
from safevec._inheritance.rerun.file_locks import passing_trainers_locks
from safevec._inheritance.rerun.questions import only_asks_git
from safevec._inheritance.rerun.refusals import OutsideError, refusals
from safevec._system.process.job_signals import ignore_outside_interrupts

WarnOnce = Callable[[str, str], None]  # This takes a key and a message, and has the trainer warn.

_REFUSED_EVENTS = {
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"), "starts another program"),
    **dict.fromkeys(("os.spawn", "os.fork", "os.startfile", "webbrowser.open"), "starts another program"),
    "mmap.__new__": "maps a file for writing",
    **dict.fromkeys(("socket.connect", "socket.bind", "socket.sendto"), "uses the network"),
    **dict.fromkeys(("os.kill", "os.killpg"), "signals a process"),
    "sqlite3.connect": "opens a database",
    "os.chdir": "changes the working directory",  # A worker starts in the one that the trainer had changed to.
    "builtins.input": "asks the user",
}
# These run programs only to learn about the machine, or start a thread only to refresh a progress bar.
_HARMLESS_MODULES = ("ctypes.util", "platform", "uuid", "tqdm._monitor")
# These tell a process of its own doings, such as a time-out that it has set. Their handlers are kept.
_OWN_SIGNALS = {getattr(signal, name, None) for name in ("SIGALRM", "SIGPROF", "SIGCHLD", "SIGPIPE")}
_is_rerunning = False
_temporary_folders: list[str] = []


class RerunContext(NamedTuple):
    """What a rerun needs to know of the process that it happens in."""

    trainers_pid: int
    is_first_worker: bool  # The run begins with this process, which is therefore no restart.
    warn_once: WarnOnce


def is_rerunning() -> bool:
    """Return whether the script is running again just now."""
    return _is_rerunning


def temporary_folders() -> list[str]:
    """Return the random name of each folder that ``tempfile`` has made in a rerun so far, without its parents'."""
    return list(_temporary_folders)


def refuse_if_rerunning() -> None:
    """Keep a script that makes environments at its top level from starting workers in a worker."""
    if _is_rerunning:
        raise MisuseError(
            "the script starts environments at its top level, so running it again in a worker would start "
            "more without end. Put that code under `if __name__ == '__main__':`, or pass rerun_main=False."
        )


@contextmanager
def rerunning() -> Iterator[None]:
    """Note that the script runs again for the length of a ``with`` block. This alone stops nothing."""
    global _is_rerunning
    if (multiprocessing := sys.modules.get("multiprocessing")) is not None:
        multiprocessing.set_start_method(None, force=True)  # The script may set one, which can be done only once.
    _is_rerunning = True
    try:
        yield
    finally:
        _is_rerunning = False


@contextmanager
def holding_back(context: RerunContext) -> Iterator[None]:
    """Confine the statements that ``run_confined`` runs in this ``with`` block."""
    from safevec._inheritance.rerun.file_guard import protecting_files
    from safevec._inheritance.rerun.replaced_functions import ReplacedFunctions

    if _is_rerunning:  # This is a helper module, which the script or another helper imports.
        yield
        return
    with (
        rerunning(),
        protecting_files(context.warn_once, context.is_first_worker, is_rerunning, _repeats_the_trainer),
        passing_trainers_locks(context.trainers_pid, is_rerunning),
        databases.only_reading(is_the_scripts_doing),
        ReplacedFunctions(is_the_scripts_doing, run_confined.__code__),
        _dropping_handlers(),
    ):
        _add_audit_hook()
        yield


def run_confined(code: types.CodeType, names: dict[str, Any]) -> list[str]:
    """Run one statement inside ``holding_back``. Return the refusals that it has caught, and gone on from."""
    from safevec._inheritance.rerun.file_guard import show_removed_files

    outer = list(refusals)  # A statement may import a helper module, whose own statements then run in its middle.
    refusals.clear()
    try:
        exec(code, names)
    except BaseException:
        show_removed_files()
        raise
    else:
        if refusals:
            show_removed_files()
        return list(refusals)
    finally:
        refusals[:] = outer


def is_the_scripts_doing() -> bool:
    """Return whether a statement of a rerun has led to this call, with no import in between.

    An import does not count, since a module needs it in order to work, and it happens with no rerun too.
    """
    if not _is_rerunning:  # A wrapper may outlive the rerun, and need not search the stack at each call then.
        return False
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not run_confined.__code__:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("importlib._bootstrap", "_frozen_importlib")) or module in _HARMLESS_MODULES:
            return False
        frame = frame.f_back
    return frame is not None


def _repeats_the_trainer() -> bool:
    """Return whether the running code is a top level's own, and is not meant to differ by process."""
    return is_the_scripts_doing() and not own_settings.is_per_process_statement_running()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _is_rerunning:
        return
    if event == "tempfile.mkdtemp":
        _temporary_folders.append(os.path.basename(os.fsdecode(arguments[0])))
    if event not in _REFUSED_EVENTS or databases.is_connecting():
        return
    is_harmless = _changes_no_file(event, arguments) or only_asks_git(event, arguments)
    if not is_harmless and is_the_scripts_doing():
        raise OutsideError(_REFUSED_EVENTS[event])


def _changes_no_file(event: str, arguments: tuple[Any, ...]) -> bool:
    """Return whether a database or a memory map is only read, or lies in memory or in a scratch file."""
    if event == "mmap.__new__":
        fd, _, access, _ = arguments
        return fd < 0 or access in (mmap.ACCESS_READ, mmap.ACCESS_COPY) or os.fstat(fd).st_nlink == 0
    return event == "sqlite3.connect" and (arguments[0] == ":memory:" or "mode=ro" in str(arguments[0]))


@cache
def _add_audit_hook() -> None:
    """Add it once, since it can never be removed."""
    sys.addaudithook(_audit)


@contextmanager
def _dropping_handlers() -> Iterator[None]:
    """The script's handlers would save or delete the trainer's results when a worker ends."""
    register: Any = atexit.register
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals() - _OWN_SIGNALS}
    finalizers: Any = weakref.finalize._registry  # type: ignore[attr-defined]
    earlier = set(finalizers)

    @wraps(register)
    def register_unless_the_scripts(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_pythons = str(getattr(function, "__module__", "")) == "weakref"
        is_dropped = not is_pythons and is_the_scripts_doing()
        return function if is_dropped else register(function, *args, **kwargs)

    atexit.register = register_unless_the_scripts  # type: ignore[assignment]
    try:
        yield
    finally:
        atexit.register = register
        if hasattr(signal, "alarm"):
            signal.alarm(0)
        for finalizer in set(finalizers) - earlier:
            is_own_temporary_folder = getattr(finalizers[finalizer].func, "__module__", "") == "tempfile"
            finalizer.atexit = finalizer.atexit and is_own_temporary_folder
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
                if number == signal.SIGINT:
                    ignore_outside_interrupts()
