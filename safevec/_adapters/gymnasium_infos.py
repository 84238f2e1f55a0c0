"""Gymnasium's batched infos: for each key an array with a value for every row, and under ``_key`` a mask.

The result is what ``VectorEnv._add_info`` gives when it is called row by row, but a column at a time.
"""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from safevec._transport.messages import CRASH_MARKER
from safevec._transport.records import Column, Columns, Group
from safevec._vector.batch import Batch

Infos = dict[str, Any]


def step_infos(batch: Batch, count: int, ended: np.ndarray | None) -> Infos:
    """``ended`` has the positions of the rows that were reset in this same step."""
    groups = batch.info_groups()
    if ended is not None and len(ended):
        observations = np.fromiter(batch.final_observations(ended), object, len(ended))
        finals = [Group(ended, {"final_obs": Column(observations, object)})]
        for group in batch.final_info_groups(ended) or [Group(np.arange(len(ended)), {})]:
            finals.append(_as_final(group, ended[group.positions]))
        groups = finals + groups
    return _Batcher(count).merge(groups) if groups else {}


def _as_final(group: Group, positions: np.ndarray) -> Group:
    """The crash marker also stands where the other modes have it."""
    if group.pickled is not None:
        marker = {CRASH_MARKER: True} if CRASH_MARKER in group.pickled else {}
        return Group(positions, {}, {"final_info": group.pickled, **marker})
    column = {CRASH_MARKER: group.columns[CRASH_MARKER]} if CRASH_MARKER in group.columns else {}
    return Group(positions, {"final_info": group.columns, **column})


def reset_infos(batch: Batch, count: int, rows: np.ndarray) -> Infos:
    return _Batcher(count).merge([each._replace(positions=rows[each.positions]) for each in batch.info_groups(rows)])


class _Batcher:
    _add_info: Any = VectorEnv._add_info  # Gymnasium's own rule, for a batch of any size

    def __init__(self, count: int) -> None:
        self.num_envs = count

    def merge(self, groups: list[Group]) -> Infos:
        """A key's place and dtype are set by the first row that has it, so the groups go in order of their first."""
        infos: Infos = {}
        for group in sorted(groups, key=_first_row) if len(groups) > 1 else groups:
            if group.pickled is None:
                self._add_columns(infos, group.columns, group.positions)
            else:
                self._add_info(infos, group.pickled, group.positions.item())
        return infos

    def _add_columns(self, infos: Infos, columns: Columns, positions: np.ndarray) -> None:
        mask = np.zeros(self.num_envs, bool)
        mask[positions] = True
        for key, column in columns.items():
            if not isinstance(column, Column):
                if key == "final_obs":
                    self._add_each(infos, key, Group(positions, column).records({}), positions)
                else:
                    self._add_columns(infos.setdefault(key, {}), column, positions)
            elif key in infos or column.kind in (object, np.bool_) or key == "final_obs":
                self._add_to_existing(infos, key, column, positions)
            elif len(positions) == self.num_envs:
                infos[key] = column.array.copy()
            else:
                infos[key] = np.zeros((self.num_envs, *column.array.shape[1:]), column.array.dtype)
                infos[key][positions] = column.array
            name = f"_{key}"
            infos[name] = infos[name] | mask if name in infos else mask.copy()

    def _add_to_existing(self, infos: Infos, key: str, column: Column, positions: np.ndarray) -> None:
        if key not in infos:
            self._add_each(infos, key, Column(column.array[:1], column.kind).values(), positions[:1])
        target, array = infos[key], column.array
        if type(target) is np.ndarray and (target.dtype, target.shape[1:]) == (array.dtype, array.shape[1:]):
            target[positions] = array
        elif type(target) is np.ndarray and target.dtype == object and target.ndim == 1:
            target[positions] = np.fromiter(column.values(), object, len(positions))
        else:  # a cast, which may also fail
            self._add_each(infos, key, column.values(), positions)

    def _add_each(self, infos: Infos, key: str, values: list[Any], positions: np.ndarray) -> None:
        for position, value in zip(positions.tolist(), values, strict=True):
            self._add_info(infos, {key: value}, position)


def _first_row(group: Group) -> int:
    return group.positions.item(0)
