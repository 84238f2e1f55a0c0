"""Stops what a top level would do outside the process when it runs again, since the trainer has done that already.

files                                      ``file_guard.py`` pretends that the change was made
programs, connections                      an audit hook refuses them, apart from what ``questions.py`` allows
writable memory maps                       that hook refuses them too
SQLite databases                           ``databases.py`` lets them only be read
file locks that the trainer holds          ``file_locks.py`` passes them
threads, native writers such as OpenCV's   they are replaced by functions that refuse
handlers for the exit and for signals      they are dropped, and so is an alarm

A refusal ends its statement, unless ``unused_results.py`` finds that the code can go on without that call.
"""

import atexit
import mmap
import os
import signal
import subprocess
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, reduce, wraps
from typing import Any

from safevec._errors import MisuseError
from safevec._inheritance.rerun import databases, own_settings
from safevec._inheritance.rerun.file_locks import passing_trainers_locks
from safevec._inheritance.rerun.questions import only_asks_git
from safevec._inheritance.rerun.unused_results import can_go_on
from safevec._system.imports import when_imported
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
# These write from native code, where no audit hook sees it, or begin a run of an experiment tracker.
_NATIVE_WRITERS = {
    "cv2": ("VideoWriter", "imwrite", "FileStorage"),
    "torch": ("save",),
    "torch.jit": ("save",),
    "torch.onnx": ("export",),
    "torch.utils.tensorboard": ("SummaryWriter.__init__",),
    "tensorboardX": ("SummaryWriter.__init__",),
    "h5py": ("File.__init__",),
    "lmdb": ("open",),
    "duckdb": ("connect",),
    "dbm": ("open",),
    "pyarrow.parquet": ("write_table",),
    "safetensors.torch": ("save_file",),
    "wandb": ("init",),
    "mlflow": ("start_run",),
}
# These do their whole work on a file within the call, and so may be left out.
_SAVERS = ("imwrite", "save", "export", "write_table", "save_file")
_PROGRAM_RUNNERS = ((os, "system"), (subprocess, "run"), (subprocess, "call"), (subprocess, "check_call"))
STARTS_A_THREAD = "starts a thread"
# These run programs only to learn about the machine, or start a thread only to refresh a progress bar.
_HARMLESS_MODULES = ("ctypes.util", "platform", "uuid", "tqdm._monitor")
# These tell a process of its own doings, such as a time-out that it has set. Their handlers are kept.
_OWN_SIGNALS = {getattr(signal, name, None) for name in ("SIGALRM", "SIGPROF", "SIGCHLD", "SIGPIPE")}
_is_rerunning = False
_refusals: list[str] = []  # These are of the statement that is running.


class OutsideError(PermissionError):
    """The script has tried to reach outside the process."""

    def __init__(self, deed: str) -> None:
        super().__init__(deed)
        _refusals.append(deed)  # The script may catch this error, and go on with a wrong answer.

    def is_direct(self) -> bool:
        """Return whether only Python's own library ran between the statement and the refusal."""
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(self.__traceback__)]
        packages = [module.partition(".")[0] for module in modules]
        _statements_own, *called = [package for package in packages if package != "safevec"]
        return sys.stdlib_module_names.issuperset(called)


def is_rerunning() -> bool:
    """Return whether the script is running again just now."""
    return _is_rerunning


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
def holding_back(warn_once: WarnOnce, trainers_pid: int) -> Iterator[None]:
    """Confine the statements that ``run_confined`` runs in this ``with`` block."""
    from safevec._inheritance.rerun.file_guard import protecting_files

    if _is_rerunning:  # This is a helper module, which the script or another helper imports.
        yield
        return
    with (
        rerunning(),
        protecting_files(warn_once, is_rerunning, _repeats_the_trainer),
        passing_trainers_locks(trainers_pid, is_rerunning),
        _staying_inside(),
        _dropping_handlers(),
    ):
        yield


def run_confined(code: types.CodeType, names: dict[str, Any]) -> list[str]:
    """Run one statement inside ``holding_back``. Return the refusals that it has caught, and gone on from."""
    from safevec._inheritance.rerun.file_guard import show_removed_files

    outer = list(_refusals)  # A statement may import a helper module, whose own statements then run in its middle.
    _refusals.clear()
    try:
        exec(code, names)
    except BaseException:
        show_removed_files()
        raise
    else:
        if _refusals:
            show_removed_files()
        return list(_refusals)
    finally:
        _refusals[:] = outer


def _is_the_scripts_doing() -> bool:
    """Return False inside an import, which a module needs in order to work, and which happens with no rerun too."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not run_confined.__code__:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("importlib._bootstrap", "_frozen_importlib")) or module in _HARMLESS_MODULES:
            return False
        frame = frame.f_back
    return frame is not None


def _repeats_the_trainer() -> bool:
    """Return whether the running code is a top level's own, and is not meant to differ by process."""
    return _is_the_scripts_doing() and not own_settings.is_per_process_statement_running()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _is_rerunning or event not in _REFUSED_EVENTS or databases.is_connecting():
        return
    is_harmless = _changes_no_file(event, arguments) or only_asks_git(event, arguments)
    if not is_harmless and _is_the_scripts_doing():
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
def _staying_inside() -> Iterator[None]:
    _add_audit_hook()
    with ExitStack() as replacements, databases.only_reading(_is_the_scripts_doing):
        # Before Python 3.12, no audit hook sees a thread start.
        _replace(replacements, threading.Thread, "start", partial(_refusing, STARTS_A_THREAD))
        for holder, name in _PROGRAM_RUNNERS:
            _replace(replacements, holder, name, _left_out_if_unused)
        for module, writers in _NATIVE_WRITERS.items():
            when_imported(module, partial(_replace_writers, replacements, writers))
        yield


def _replace_writers(replacements: ExitStack, writers: tuple[str, ...], module: Any) -> None:
    for dotted in writers:
        *owners, name = dotted.split(".")
        holder = reduce(lambda value, key: getattr(value, key, None), owners, module)
        if _is_rerunning and hasattr(holder, name):
            deed = f"calls {module.__name__}.{dotted.removesuffix('.__init__')}"
            _replace(replacements, holder, name, partial(_refusing, deed))
            if name in _SAVERS:
                _replace(replacements, holder, name, _left_out_if_unused)


def _replace(replacements: ExitStack, holder: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    real = getattr(holder, name)
    replacement = wrap(real)

    def put_back() -> None:
        if getattr(holder, name) is replacement:  # Otherwise the script has patched it, which is a setting.
            setattr(holder, name, real)

    replacements.callback(put_back)
    setattr(holder, name, replacement)


def _left_out_if_unused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that is refused as this one is, but lets its caller go on where that is safe."""
    from safevec._inheritance.rerun.file_guard import show_removed_files

    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except OutsideError:
            # The trainer's output is in a file that has a name, but not in one that this process has opened.
            writes_to_an_open_file = any(hasattr(each, "write") for each in (*args, *kwargs.values()))
            if writes_to_an_open_file or not can_go_on(sys._getframe(1), run_confined.__code__):
                raise
            show_removed_files()
            return None

    return call


def _refusing(deed: str, real: Callable[..., Any]) -> Callable[..., Any]:
    """A module that is imported meanwhile may keep the replacement. Afterwards it does what the real one does."""

    @wraps(real, updated=())
    def refuse(*args: Any, **kwargs: Any) -> Any:
        only_reads = deed == "calls h5py.File" and kwargs.get("mode", args[2] if len(args) > 2 else "r") == "r"
        if _is_rerunning and not only_reads and _is_the_scripts_doing():
            raise OutsideError(deed)
        return real(*args, **kwargs)

    return refuse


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
        is_dropped = _is_rerunning and not is_pythons and _is_the_scripts_doing()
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
