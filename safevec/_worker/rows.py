"""A worker's own rows of the shared buffers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from safevec._transport.buffers import Buffers, Slot
from safevec._transport.layout import Layout
from safevec._transport.messages import Step
from safevec._worker.returns import Conformer

_ALL = slice(None)


class ResultRows:
    write: Callable[[int, Any], None]

    def __init__(
        self, slot: Slot, mine: slice, layout: Layout, conformer: Conformer, loose: dict[int, list[Any]]
    ) -> None:
        # A store through a memoryview takes a fraction of the time of one through numpy.
        self.rewards: Any = slot.rewards[mine].data
        self.terminated: Any = slot.terminated[mine].data
        self.truncated: Any = slot.truncated[mine].data
        self._arrays: list[Any] = [None if array is None else array[mine] for array in slot.observations]
        self._first, self._layout, self._conformer = mine.start, layout, conformer
        self._loose = loose
        self._has_loose = not layout.fixed
        self._no_flags = np.zeros(len(self.rewards), bool).data
        if not layout.plain:
            self.write = self._write_leaves
        elif self._arrays[0].ndim == 2:
            self._vectors = [row.data for row in self._arrays[0]]
            self.write = self._write_vector
        else:
            self.write = self._array_writer()

    def clear_flags(self, positions: Sequence[int]) -> None:
        if type(positions) is range:
            self.terminated[_ALL] = self.truncated[_ALL] = self._no_flags
        else:
            for position in positions:
                self.terminated[position] = self.truncated[position] = False

    def write_reset(self, position: int, observation: Any) -> None:
        self.write(position, observation)
        self.rewards[position], self.terminated[position], self.truncated[position] = 0.0, False, False

    def outcome(self, position: int) -> tuple[float, bool, bool]:
        return self.rewards[position], self.terminated[position], self.truncated[position]

    def read(self, position: int) -> Any:
        loose = self._loose.get(self._first + position, [])
        return self._layout.join(
            [loose[leaf] if array is None else array[position] for leaf, array in enumerate(self._arrays)]
        )

    def _write_vector(self, position: int, observation: Any) -> None:
        try:
            self._vectors[position][_ALL] = observation  # a memoryview refuses any other length or dtype
        except Exception:
            self.write = self._array_writer()  # more of its kind will follow
        else:
            return
        self.write(position, observation)

    def _array_writer(self) -> Callable[[int, Any], None]:
        array: Any = self._arrays[0]
        # numpy keeps one object for each built-in dtype, but an unpickled one is a copy.
        shape, dtype, ndarray = array.shape[1:], np.dtype(array.dtype.str), np.ndarray
        # Discrete observations are mostly plain ints.
        scalars = (int, np.int64) if shape == () and dtype == np.int64 else ()

        def write(position: int, observation: Any) -> None:
            kind = type(observation)
            if (kind is ndarray and observation.shape == shape and observation.dtype is dtype) or kind in scalars:
                array[position] = observation
            else:
                self._write_leaves(position, observation)

        return write

    def _write_leaves(self, position: int, observation: Any) -> None:
        parts = self._conformer.leaves(observation, self._first + position)
        for leaf, array in enumerate(self._arrays):
            if array is not None:
                array[position], parts[leaf] = parts[leaf], None
        if self._has_loose:
            self._loose[self._first + position] = parts


class ActionRows:
    def __init__(self, buffers: Buffers, mine: slice, layout: Layout) -> None:
        self._buffers, self._mine, self._layout, self._nested = buffers, mine, layout, layout.nested
        self._views: dict[tuple[str | None, ...], list[Any]] = {}

    def plain_view(self, request: Step) -> np.ndarray | None:
        """The actions in shared memory, if they are one whole array."""
        return None if self._nested or request.envs is not None else self._views_of(request.dtypes)[0]

    def read(self, request: Step, positions: Sequence[int]) -> list[Any]:
        """The actions, in memory that an environment may keep."""
        loose, views = request.loose or {}, self._views_of(request.dtypes)
        columns = [loose[leaf] if view is None else view[list(positions)] for leaf, view in enumerate(views)]
        return [self._layout.join([column[row] for column in columns]) for row in range(len(positions))]

    def _views_of(self, dtypes: tuple[str | None, ...]) -> list[Any]:
        views = self._views.get(dtypes)
        if views is None:
            views = self._views[dtypes] = [
                None if dtype is None else self._buffers.actions(leaf, dtype)[self._mine]
                for leaf, dtype in enumerate(dtypes)
            ]
        return views
