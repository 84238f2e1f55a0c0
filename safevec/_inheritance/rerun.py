"""Runs the top level of the user's script, or of a helper module, again in a worker, for the settings that it makes.

Every statement runs. What would reach outside the process is stopped, since the trainer has done that already:

    files                                      ``file_guard.py`` pretends that the change was made
    programs, connections                      an audit hook refuses them, and writable memory maps too
    SQLite databases                           they can only be read
    file locks that the trainer holds          they are passed
    threads, native writers such as OpenCV's   they are replaced by functions that refuse
    handlers for the exit and for signals      they are dropped, and so is an alarm

A statement that is refused something is cut short, and the user is warned, unless nothing can have been lost.
"""

import atexit
import datetime
import marshal
import mmap
import os
import pickle
import signal
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial, reduce
from typing import Any

from safevec._errors import MisuseError
from safevec._inheritance import databases, per_process
from safevec._inheritance.command_line import TrainersLists
from safevec._inheritance.file_locks import passing_trainers_locks
from safevec._inheritance.statements import Statement, TopLevel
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
_STARTS_A_THREAD = "starts a thread"
# These run programs only to learn about the machine, or start a thread only to refresh a progress bar.
_HARMLESS_MODULES = ("ctypes.util", "platform", "uuid", "tqdm._monitor")
# These tell a process of its own doings, such as a time-out that it has set. Their handlers are kept.
_OWN_SIGNALS = {getattr(signal, name, None) for name in ("SIGALRM", "SIGPROF", "SIGCHLD", "SIGPIPE")}
_print = print  # The script may replace the built-in one.
_is_rerunning = False
_refusals: list[str] = []  # These are of the statement that is running.


class _RefusedError(PermissionError):
    """The script has tried to reach outside the process."""

    def __init__(self, deed: str) -> None:
        super().__init__(deed)
        _refusals.append(deed)  # The script may catch this error, and go on with a wrong answer.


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
def _rerunning() -> Iterator[None]:
    global _is_rerunning
    if (multiprocessing := sys.modules.get("multiprocessing")) is not None:
        multiprocessing.set_start_method(None, force=True)  # The script may set one, which can be done only once.
    _is_rerunning = True
    try:
        yield
    finally:
        _is_rerunning = False


def run_whole(main: dict[str, str]) -> None:
    """Run the script as the stock classes do, with nothing stopped. The user has asked for that."""
    from multiprocess.spawn import prepare

    with _rerunning():
        prepare(main)


def run_top_level(script: TopLevel, trainers_pid: int, warn_once: WarnOnce) -> None:
    """Run the statements in a new ``__main__``, under the name that keeps the script's main block from running."""
    main = types.ModuleType("__mp_main__")
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    vars(main).update(__file__=script.path, __package__=script.package)
    run_statements(script, vars(main), warn_once, trainers_pid)


def run_statements(
    top_level: TopLevel, names: dict[str, Any], warn_once: WarnOnce, trainers_pid: int
) -> list[Statement]:
    """Run a top level with these globals, and warn if a setting may be lost. Return the statements that are missing."""
    names["print"] = _print_nothing
    environ = dict(os.environ)
    problems = []
    missing = []
    lists = TrainersLists()
    if top_level.arguments is not None:
        sys.argv[1:] = top_level.arguments
    with _holding_back(warn_once, trainers_pid):
        for statement in top_level.statements:
            with _keeping(statement, environ, lists), _refusals_of_one_statement():
                problem = _run_statement(statement, names, top_level.trainers_values, trainers_pid)
            if problem is None:
                continue
            _take_trainers_values(statement.only_assigns, names, top_level.trainers_values)
            is_made_good = statement.only_assigns and all(name in names for name in statement.only_assigns)
            if not is_made_good:
                missing.append(statement)
                problems.append(f"line {statement.line}: {problem}")
    if not _is_rerunning:  # Otherwise this is a helper, and the statements after its import may need its changes.
        lists.put_back()
    if names.get("print") is _print_nothing:
        del names["print"]
    if not all(statement.only_assigns for statement in missing):
        warn_once(
            f"rerun {top_level.path}",
            f"workers run the top level of {top_level.path} again, for its settings, and these statements were cut "
            "short there:\n  " + "\n  ".join(problems) + "\nMove what the environments do not need into the script's "
            "`if __name__ == '__main__':` block, and what they do need into the factory.",
        )
    return missing


@contextmanager
def _keeping(statement: Statement, environ: dict[str, str], lists: TrainersLists) -> Iterator[None]:
    """Keep the trainer's surroundings through this statement, or its own if it is per-process."""
    if statement.is_per_process:
        with per_process.keeping_its_settings(environ), lists.giving_up_what_changes():
            yield
    else:
        with keeping_surroundings(environ):
            yield


def _take_trainers_values(wanted: tuple[str, ...], names: dict[str, Any], trainers_values: dict[str, bytes]) -> None:
    """Give these variables the trainer's values.

    Any that has none is removed, so that nothing is invented. A setting that needs one then fails, and is warned of.
    """
    for name in wanted:
        names.pop(name, None)
        if name in trainers_values:
            names[name] = pickle.loads(trainers_values[name])


@contextmanager
def _holding_back(warn_once: WarnOnce, trainers_pid: int) -> Iterator[None]:
    from safevec._inheritance.file_guard import protecting_files

    if _is_rerunning:  # This is a helper module, which the script or another helper imports.
        yield
        return
    with (
        _rerunning(),
        protecting_files(warn_once, is_rerunning, _repeats_the_trainer),
        passing_trainers_locks(trainers_pid, is_rerunning),
        _staying_inside(),
        _dropping_handlers(),
    ):
        yield


@contextmanager
def _refusals_of_one_statement() -> Iterator[None]:
    """A statement may import a helper module, whose own statements then run in the middle of it."""
    outer = list(_refusals)
    _refusals.clear()
    yield
    _refusals[:] = outer


@contextmanager
def keeping_surroundings(environ: dict[str, str]) -> Iterator[None]:
    """Afterwards, put back these variables and the working directory.

    A worker starts with those that the script had set by the end, and with ``env_vars`` over them. Code that the
    trainer ran before that must not undo them.
    """
    directory = _working_directory()
    yield
    os.environ.update({name: text for name, text in environ.items() if os.environ.get(name) != text})
    if directory is not None and _working_directory() != directory:
        os.chdir(directory)


def _working_directory() -> str | None:
    with suppress(FileNotFoundError):
        return os.getcwd()
    return None


def _print_nothing(*values: Any, **settings: Any) -> None:
    """Stand in for the script's ``print``. The script may keep this in a wrapper of its own, so later it does print."""
    if not _is_rerunning or settings.get("file") not in (None, sys.stdout, sys.stderr):
        _print(*values, **settings)


def _run_statement(
    statement: Statement, names: dict[str, Any], trainers_values: dict[str, bytes], trainers_pid: int
) -> str | None:
    """Return why the statement was cut short, if a setting may have been lost by that."""
    problem = None
    try:
        exec(marshal.loads(statement.code), names)
    except _RefusedError as error:
        assigned = statement.assigns_call_to
        # If the call did nothing else, and the trainer has its results, then nothing is lost and nothing is invented.
        if str(error) == _STARTS_A_THREAD:  # The trainer's thread does nothing for this process.
            problem = f"it {error}, which runs only in the trainer"
        elif assigned is None or not _is_direct(error) or not all(name in trainers_values for name in assigned):
            problem = f"it {error}, which the trainer has done already"
        names.update({name: pickle.loads(trainers_values[name]) for name in assigned or () if name in trainers_values})
    except (Exception, SystemExit) as error:
        problem = f"it raised {error!r:.200}"
    else:
        if _refusals:
            problem = f"it {_refusals[0]}, was refused that, and went on without it"
    # A time or a random name is the trainer's, or else each worker would make folders and settings of its own from it.
    # A number stays the worker's own, since it may be a seed, which would make all environments draw alike.
    for name in statement.binds:
        if name in trainers_values and isinstance(names.get(name), str | os.PathLike | datetime.date):
            trainers = pickle.loads(trainers_values[name])
            # A name that differs only by the process id is meant to be each process's own.
            if str(names[name]).replace(str(os.getpid()), str(trainers_pid)) != str(trainers):
                names[name] = trainers
    return problem


def _is_direct(error: BaseException) -> bool:
    """Return whether only Python's own library ran between the statement and the refusal."""
    # The first is ours, and then the script's.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][2:]
    packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}
    return packages <= {*sys.stdlib_module_names, "safevec"}


def _is_the_scripts_doing() -> bool:
    """Return False inside an import, which a module needs in order to work, and which happens with no rerun too."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _run_statement.__code__:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("importlib._bootstrap", "_frozen_importlib")) or module in _HARMLESS_MODULES:
            return False
        frame = frame.f_back
    return frame is not None


def _repeats_the_trainer() -> bool:
    """Return whether the running code is a top level's own, and is not meant to differ by process."""
    return _is_the_scripts_doing() and not per_process.is_running()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _is_rerunning or event not in _REFUSED_EVENTS or databases.is_connecting():
        return
    if not _changes_no_file(event, arguments) and _is_the_scripts_doing():
        raise _RefusedError(_REFUSED_EVENTS[event])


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
        _replace(replacements, threading.Thread, "start", _STARTS_A_THREAD)
        for module, writers in _NATIVE_WRITERS.items():
            when_imported(module, partial(_replace_writers, replacements, writers))
        yield


def _replace_writers(replacements: ExitStack, writers: tuple[str, ...], module: Any) -> None:
    for dotted in writers:
        *owners, name = dotted.split(".")
        holder = reduce(lambda value, key: getattr(value, key, None), owners, module)
        if _is_rerunning and hasattr(holder, name):
            _replace(replacements, holder, name, f"calls {module.__name__}.{dotted.removesuffix('.__init__')}")


def _replace(replacements: ExitStack, holder: Any, name: str, deed: str) -> None:
    real = getattr(holder, name)
    replacements.callback(setattr, holder, name, real)
    setattr(holder, name, _refusing(real, deed))


def _refusing(real: Callable[..., Any], deed: str) -> Callable[..., Any]:
    """A module that is imported meanwhile may keep the replacement. Afterwards it does what the real one does."""

    def refuse(*args: Any, **kwargs: Any) -> Any:
        only_reads = deed == "calls h5py.File" and kwargs.get("mode", args[2] if len(args) > 2 else "r") == "r"
        if _is_rerunning and not only_reads and _is_the_scripts_doing():
            raise _RefusedError(deed)
        return real(*args, **kwargs)

    return refuse


@contextmanager
def _dropping_handlers() -> Iterator[None]:
    """The script's handlers would save or delete the trainer's results when a worker ends."""
    register = atexit.register
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals() - _OWN_SIGNALS}
    finalizers: Any = weakref.finalize._registry  # type: ignore[attr-defined]
    earlier = set(finalizers)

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
