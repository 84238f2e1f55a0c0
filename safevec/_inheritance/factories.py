"""Pickles the factories once, for every life of every worker."""

import io
import mmap
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from safevec._errors import BadTypeError
from safevec._inheritance.lost.unique_objects import UniqueObjects
from safevec._inheritance.plan import in_import_order
from safevec._inheritance.values import is_mapped
from safevec._system.imports import module_of
from safevec._system.process.spawn import as_if_spawning, spawning_reducers
from safevec._transport.code_pickler import CodePickler, copy_the_script_by_value
from safevec._transport.codec import USE_A_MANAGER
from safevec._transport.memory import round_up
from safevec._transport.messages import Factories
from safevec._warnings import warn

_LARGE = 1 << 20


class _CannotCrossError(Exception):
    """A factory holds a lock, a queue or the like that cannot reach a spawned worker."""

    pass


class _Pickler(CodePickler):
    """Refuses a lock that only a fork could use, and warns of what else would work only in a fork."""

    def __init__(self, *args: Any, classes: set[str], unique: UniqueObjects, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self._classes = classes  # This collects the names of the script's.
        self._unique = unique

    def reducer_override(self, value: Any) -> Any:
        """See the class."""
        if isinstance(value, type) and module_of(value) == "__main__":
            self._classes.add(value.__qualname__)
        lock = vars(value).get("_semlock") if type(value).__module__.endswith(".synchronize") else None
        if lock is not None and lock.name is None:  # It was made for a fork, so no other process can open it.
            raise _CannotCrossError
        if name := self._unique.name_of(value):
            warn(
                f"a factory captures `{name}`, and a worker gets a copy that is not equal to the module's own. Make it "
                f"an enum, or write `{name}` inside the factory."
            )
        if _is_shared_for_writing(value):
            warn(
                f"a factory captures data of type {type(value).__name__} that lies in shared memory or in a writable "
                "file. Each worker gets a copy of it, so neither side sees what the other writes. If they must, open "
                "the file or attach the SharedMemory inside the factory, or send new values with set_attr."
            )
        if issubclass(type(value), EzPickle):
            warn(
                f"a factory captures an environment that is already built, of the class {type(value).__name__}. Each "
                "worker builds it again from its constructor's arguments alone, so whatever you have changed in it "
                "since is lost. Build it, and change it, inside the factory."
            )
        return super().reducer_override(value)


def _is_shared_for_writing(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        is_private = getattr(value, "mode", None) == "c"  # numpy's mode "c" maps a file copy-on-write.
        return value.flags.writeable and is_mapped(value) and not is_private
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())) and value.is_cpu and value.is_shared()


class PickledFactories:
    """Has one pickle for each worker, so that neighbours share what they would share in one process.

    Large arrays stay out of the pickles. Each is written once to a file that all workers map.
    """

    def __init__(self, factories: Sequence[Callable[[], Any]], groups: list[range], passes_descriptors: bool) -> None:
        copy_the_script_by_value()
        self._factories = factories
        self._passes_descriptors = passes_descriptors
        self._arrays: dict[tuple[int, int], tuple[slice, memoryview]] = {}  # These go by address and size.
        self._end = 0
        self._functions: list[types.FunctionType] = []
        self.copied_classes: set[str] = set()
        self._unique = UniqueObjects()
        known: dict[tuple[int, ...], Factories] = {}
        keys = [tuple(id(factories[index]) for index in group) for group in groups]
        with as_if_spawning() as self.descriptors:
            for key, group in zip(keys, groups, strict=True):
                if key not in known:
                    known[key] = self._pickle(group)
        self.by_worker = [known[key] for key in keys]
        self._factories = ()  # A bound method or a closure among these would keep its owner alive.

    def take_functions(self) -> list[types.FunctionType]:
        """Return the functions that the pickles have copies of, and forget them."""
        functions = self._functions
        self._functions = []
        return functions

    def imports(self) -> set[str]:
        """Return the modules that any worker imports before it unpickles its factories."""
        return {name for each in self.by_worker for name in each.imports}

    def add_imports(self, names: list[str], order: list[str]) -> None:
        """Have every worker import these modules too, and all of its modules in this order."""
        self.by_worker = [
            each._replace(imports=in_import_order([*each.imports, *names], order)) for each in self.by_worker
        ]

    def take_arrays(self) -> list[tuple[int, memoryview]]:
        """Return each large array with its offset in that file, and forget them."""
        arrays = self._arrays
        self._arrays = {}
        return [(span.start, content) for span, content in arrays.values()]

    def _pickle(self, group: range) -> Factories:
        file = io.BytesIO()
        spans = []

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _LARGE:
                spans.append(self._place(raw))
            return raw.nbytes < _LARGE

        modules: dict[str, None] = {}
        try:
            pickler = _Pickler(
                file,
                keep_in_band,
                classes=self.copied_classes,
                unique=self._unique,
                functions=self._functions,
                refresh=True,
                fills_rerun=True,
                reducers=spawning_reducers(),
                modules=modules,
            )
            before = len(self.descriptors)
            pickler.dump([self._factories[index] for index in group])
            if len(self.descriptors) > before and not self._passes_descriptors:
                raise _CannotCrossError
            return Factories(file.getvalue(), spans, in_import_order(modules))
        except Exception as error:
            if len(group) > 1:  # Find out which factory it is.
                for index in group:
                    self._pickle(range(index, index + 1))
            raise _explain(group[0], error) from error

    def _place(self, raw: memoryview) -> slice:
        key = np.frombuffer(raw, np.uint8).ctypes.data, raw.nbytes
        if key not in self._arrays:
            self._arrays[key] = slice(self._end, self._end + raw.nbytes), raw
            self._end = round_up(self._end + raw.nbytes, mmap.PAGESIZE)
        return self._arrays[key][0]


def _explain(env: int, error: Exception) -> BadTypeError:
    if isinstance(error, _CannotCrossError):
        return BadTypeError(
            f"environment {env}: its factory captures a multiprocessing queue, pipe, value, event or lock, which "
            f"cannot reach these workers. {USE_A_MANAGER}"
        )
    return BadTypeError(
        f"environment {env}: its factory cannot be pickled ({error}). It captures something that "
        "lives only in this process, such as a running environment. Create that inside the factory: "
        "`lambda: MyEnv()`, not `lambda: env`."
    )
