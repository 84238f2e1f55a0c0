"""Reads some results out of the table, into arrays and dicts that are the caller's own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from safevec._transport.layout import Leaf
from safevec._transport.records import Group, Record
from safevec._transport.table import Table

StackLeaf = Callable[[Leaf, list[Any]], Any]  # a framework's way to batch values that have no fixed shape


class Batch:
    """The results in ``places``, which belong to ``rows``. A *position* counts within them."""

    __slots__ = ("_places", "_rows", "_stack", "_table")

    def __init__(self, table: Table, places: np.ndarray, rows: np.ndarray, stack: StackLeaf) -> None:
        self._table, self._places, self._rows, self._stack = table, places, rows, stack

    def views(self) -> dict[int, np.ndarray]:
        """The fixed leaves in shared memory, if the places are one block."""
        block = slice(self._places.item(0), self._places.item(-1) + 1)
        return {leaf: column[block] for leaf, column in enumerate(self._table.observations) if column is not None}

    def observations(self, given: dict[int, np.ndarray]) -> Any:
        """``given`` has the leaves that need no copy."""
        table, places = self._table, self._places
        layout = table.plan.observations
        pickled = [] if layout.fixed else table.records.read(places + table.leaves_at)
        parts = []
        for leaf, column in enumerate(table.observations):
            if column is None:
                parts.append(self._stack(layout.leaves[leaf], [own[leaf] for own in pickled]))
            else:
                parts.append(given[leaf] if leaf in given else column.take(places, 0))
        return layout.join(parts) if layout.nested else parts[0]

    def outcomes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rewards, terminated and truncated."""
        table, places = self._table, self._places
        return table.rewards.take(places), table.terminated.take(places), table.truncated.take(places)

    def info_groups(self, positions: Any = ...) -> list[Group]:
        return self._table.records.groups(self._places[positions])

    def infos(self, positions: Any = ...) -> list[Record]:
        return self._table.records.read(self._places[positions])

    # After a same-step reset, the observation and the info above are the reset's, and these are the last step's.

    def step_infos(self, ended: np.ndarray, extra: Record) -> list[Record]:
        boxes = self._places
        if len(ended):
            boxes = boxes.copy()
            boxes[ended] = self._rows[ended] + self._table.final_infos_at
        return self._table.records.read(boxes, extra)

    def final_info_groups(self, ended: np.ndarray) -> list[Group]:
        return self._table.records.groups(self._rows[ended] + self._table.final_infos_at)

    def final_observations(self, ended: np.ndarray) -> list[Any]:
        records = self._table.records.read(self._rows[ended] + self._table.final_observations_at)
        return [record["final_obs"] for record in records]
