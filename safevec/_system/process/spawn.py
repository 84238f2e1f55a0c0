"""Spawns a process without running the user's script again.

``multiprocess`` has no public switch for that, nor for a child's environment, so this file uses its private ``Popen``
classes and preparation data. No other file does. Linux does without it, which saves a sixth of a worker's start.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

_patching = threading.Lock()
# Before 3.11 the keeper's own setpgid has to do, a few milliseconds later.
_OWN_GROUP: dict[str, Any] = {"process_group": 0} if sys.version_info >= (3, 11) else {}


class Spawned(Protocol):
    """What we need of a child process, however it was started."""

    pid: int

    def poll(self) -> int | None:
        """Return the exit code, or None while it runs."""


@dataclass(frozen=True)
class Surroundings:
    """What a worker inherits. It is captured once, so that a restart sees what the first start saw."""

    environ: dict[str, str]
    directory: str | None  # This is None if it was deleted already.
    sys_path: list[str]
    argv: list[str]
    is_trainer: bool = True  # It is False for a Ray node's agent, whose signal handlers are Ray's.

    @classmethod
    def capture(cls) -> "Surroundings":
        """Return this process's own."""
        # With these set, importing mpi4py in a worker waits for a launcher that never answers.
        environ = {name: text for name, text in os.environ.items() if not name.startswith(("OMPI_", "PMI_"))}
        directory = None
        with suppress(FileNotFoundError):
            directory = os.getcwd()
        return cls(environ, directory, [os.fspath(entry) or directory or "" for entry in sys.path], list(sys.argv))

    def restore_directory(self) -> str | None:
        """Return the working directory, made again if it was deleted.

        In any other, a relative path could harm a file.
        """
        with suppress(OSError):
            if self.directory is not None:
                os.makedirs(self.directory, exist_ok=True)
                return self.directory
        return None


def interpreter_flags() -> list[str]:
    """Return the flags that this Python was started with. Python's own list has only some of the ``-X`` options."""
    options = [name if value is True else f"{name}={value}" for name, value in sys._xoptions.items()]
    return [*subprocess._args_from_interpreter_flags(), *(f"-X{option}" for option in options)]  # type: ignore[attr-defined]


def spawn_with_prelude(
    target: Callable[[], None], surroundings: Surroundings, prelude: Callable[[list[int]], str], fds: Sequence[int]
) -> subprocess.Popen[bytes]:
    """On POSIX, start ``target`` in a new process group, with ``fds``. ``prelude(fds)`` gives code that runs first."""
    reader, writer = os.pipe()
    with suppress(BrokenPipeError), open(writer, "wb") as pipe:  # An early death is noticed later.
        code = (
            f"import sys; sys.path[:] = {surroundings.sys_path!r}; {prelude([reader, *fds])}; "
            f"from {__name__} import run_spawned; run_spawned({reader})"
        )
        try:
            child = subprocess.Popen(
                # Libraries look for the last argument to tell whether they are in a worker.
                [sys.executable, *interpreter_flags(), "-c", code, "--multiprocessing-fork"],
                env=surroundings.environ,
                cwd=surroundings.restore_directory(),
                stdin=subprocess.DEVNULL,
                pass_fds=[reader, *fds],
                **_OWN_GROUP,
            )
        finally:
            os.close(reader)
        pipe.write(pickle.dumps((surroundings.argv, target)))
    return child


def run_spawned(reader: int) -> None:
    """In the new process, read the target from the pipe, and run it."""
    with open(reader, "rb") as pipe:
        sys.argv, target = pickle.load(pipe)
    target()


def spawn_portably(target: Callable[[], None], surroundings: Surroundings) -> Spawned:
    """On POSIX, start ``target`` with ``multiprocess``'s own launcher, whose inputs are swapped meanwhile."""
    import multiprocess.connection  # This teaches its pickler to pass sockets.
    from multiprocess import context, resource_tracker, spawn

    resource_tracker.ensure_running()  # Any later, it would inherit the worker's marker, and be ended with it.
    data = {"sys_path": surroundings.sys_path, "sys_argv": surroundings.argv, "dir": surroundings.restore_directory()}
    data |= {"start_method": multiprocess.get_start_method(allow_none=True)}
    with _patching, _environ(surroundings.environ):
        usual = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: {key: value for key, value in data.items() if value is not None}
        try:
            # Not ``start()``, which would list the child for a join without a bound at exit.
            return context.SpawnProcess._Popen(context.SpawnProcess(target=target, daemon=False))
        finally:
            spawn.get_preparation_data = usual


@contextmanager
def _environ(wanted: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    _set_environ(wanted)
    try:
        yield
    finally:
        _set_environ(before)


def _set_environ(wanted: dict[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update({name: text for name, text in wanted.items() if os.environ.get(name) != text})


class _Descriptor:
    """Stands for an inherited descriptor in a pickle, where ``multiprocessing`` has a ``DupFd``."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def detach(self) -> int:
        return self._fd


class _Handover:
    """Stands where a ``Popen`` would while pickling, and lists the descriptors that the child needs."""

    DupFd = _Descriptor

    def __init__(self) -> None:
        self.fds: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return fd


def _loaded(part: str) -> list[Any]:
    """Return this part of each of the two libraries that is imported. Nothing can be an object of one that is not."""
    return [sys.modules[name] for name in (f"multiprocessing.{part}", f"multiprocess.{part}") if name in sys.modules]


@contextmanager
def as_if_spawning() -> Iterator[list[int]]:
    """Let events, queues and manager proxies be pickled, and yield the list of the descriptors that they need."""
    handover = _Handover()
    modules = _loaded("context")
    for module in modules:
        module.set_spawning_popen(handover)
    try:
        yield handover.fds
    finally:
        for module in modules:
            module.set_spawning_popen(None)


def spawning_reducers() -> dict[type, Any]:
    """Return how ``multiprocessing`` pickles its connections and shared values. torch's entries are left out."""
    tables = [module.ForkingPickler._extra_reducers for module in _loaded("reduction")]
    return {
        kind: reducer
        for table in tables
        for kind, reducer in table.items()
        if reducer.__name__ in ("reduce_connection", "reduce_ctype", "reduce_arena")
    }
