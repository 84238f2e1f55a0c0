"""Makes ``multiprocessing`` and its fork behave in a worker as in a child of theirs, through their private fields."""

from functools import partial
from typing import Any

from safevec._system.imports import when_imported
from safevec._system.waiting import wait_until

_LIBRARIES = ("multiprocessing", "multiprocess")
WORKER_NAME = "SafevecWorker"


def become_child(trainer: int, authkey: bytes) -> None:
    """Make this process look like a child of the trainer's. Libraries ask, so as to print only once.

    Manager proxies need the ``authkey``.
    """
    for library in _LIBRARIES:
        when_imported(library, partial(_become_child, trainer, authkey))
        when_imported(f"{library}.shared_memory", _track_only_own_blocks)


def _become_child(trainer: int, authkey: bytes, library: Any) -> None:
    class Trainer(library.process._ParentProcess):  # type: ignore[misc]
        def is_alive(self) -> bool:
            import psutil

            from safevec._system.process.tree import running

            return psutil.pid_exists(trainer) and running(psutil.Process(trainer))

        def join(self, timeout: float | None = None) -> None:
            wait_until(lambda: not self.is_alive(), float("inf") if timeout is None else timeout)

    library.process._parent_process = Trainer("MainProcess", trainer, None)
    library.current_process().name = WORKER_NAME
    library.current_process().authkey = authkey


def next_child_identity() -> tuple[int, ...]:
    """In the trainer, take the numbers that ``multiprocessing`` would give its next child.

    They go on counting through all vectors, so that a file which is named after its process is that one's alone.
    """
    import multiprocessing

    never_started: Any = multiprocessing.Process()
    return never_started._identity


def name_child(identity: tuple[int, ...]) -> None:
    """Give this process its numbers, by which libraries such as tqdm tell workers apart."""

    def name(library: Any) -> None:
        process = library.current_process()
        process.name = f"{WORKER_NAME}-{':'.join(map(str, identity))}"
        process._identity = identity

    for library in _LIBRARIES:
        when_imported(library, name)


def _track_only_own_blocks(module: Any) -> None:
    """Keep this worker's resource tracker from unlinking blocks of ``SharedMemory`` that it has only attached."""
    tracker = getattr(module, "resource_tracker", None)
    initialise = module.SharedMemory.__init__

    class OwnBlocks:
        @staticmethod
        def register(name: str, kind: str) -> None:
            """The constructor below does that, when it has made the block."""

        @staticmethod
        def unregister(name: str, kind: str) -> None:
            if tracker is not None and name in created:
                created.remove(name)
                tracker.unregister(name, kind)

    def __init__(self: Any, name: str | None = None, create: bool = False, *args: Any, **kwargs: Any) -> None:
        initialise(self, name, create, *args, **kwargs)
        if tracker is not None and create and kwargs.get("track", True):
            created.add(self._name)
            tracker.register(self._name, "shared_memory")

    created: set[str] = set()
    module.resource_tracker = OwnBlocks
    module.SharedMemory.__init__ = __init__
