"""Makes the standard ``multiprocessing`` in a worker behave as in a child of its own. This uses its private fields."""

import multiprocessing
import multiprocessing.process
from typing import Any

from safevec._system.imports import when_imported
from safevec._system.waiting import wait_until


class _Trainer(multiprocessing.process._ParentProcess):  # type: ignore[name-defined, misc]
    def is_alive(self) -> bool:
        import psutil

        from safevec._system.tree import running

        return psutil.pid_exists(self.pid) and running(psutil.Process(self.pid))

    def join(self, timeout: float | None = None) -> None:
        wait_until(lambda: not self.is_alive(), float("inf") if timeout is None else timeout)


def become_child(trainer: int, authkey: bytes) -> None:
    """Libraries ask, so as to print or log only once. Manager proxies need the key."""
    multiprocessing.process._parent_process = _Trainer("MainProcess", trainer, None)  # type: ignore[attr-defined]
    multiprocessing.current_process().name = "SafevecWorker"
    multiprocessing.current_process().authkey = authkey
    for name in ("multiprocessing.shared_memory", "multiprocess.shared_memory"):
        when_imported(name, _track_only_own_blocks)


def name_child(worker: int) -> None:
    process: Any = multiprocessing.current_process()
    process.name, process._identity = f"SafevecWorker-{worker + 1}", (worker + 1,)


def _track_only_own_blocks(module: Any) -> None:
    """A worker has a resource tracker of its own, which would unlink every block that the worker ever attached."""
    tracker, initialise = getattr(module, "resource_tracker", None), module.SharedMemory.__init__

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
    module.resource_tracker, module.SharedMemory.__init__ = OwnBlocks, __init__
