"""Gymnasium's batched infos: for each key an array with a value for every row, and under ``_key`` a mask.

The result is what ``VectorEnv._add_info`` gives when it is called row by row, but a column at a time.
"""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from safevec._transport.messages import CRASH_MARKER
from safevec._transport.records import Column, Columns
from safevec._transport.table import REWARDS
from safevec._vector.batch import Batch, Group

Infos = dict[str, Any]
# Gymnasium batches these in another dtype than their column's. An int has 32 bits in numpy 1 on Windows.
_OWN_RULE = (np.bool_,) if np.dtype(int) == np.int64 else (np.bool_, int)


class InfoBatcher:
    _add_info: Any = VectorEnv._add_info  # Gymnasium's own rule, for a batch of any size

    def __init__(self, count: int) -> None:
        self.num_envs, self._all, self._everyone = count, np.arange(count), np.ones(count, bool)

    def of_reset(self, batch: Batch, positions: np.ndarray) -> Infos:
        return self._merge(batch, [(group, False) for group in batch.groups(positions, batch.places[positions])], {})

    def of_step(self, batch: Batch, same_step: bool) -> Infos:
        groups = [(group, False) for group in batch.groups(self._all, batch.places)] if batch.has_infos() else []
        if same_step and 1 in batch.from_reset.tobytes():
            (ended,) = (batch.terminated | batch.truncated).nonzero()
            if len(ended):
                rows, finals = batch.rows[ended], np.full(self.num_envs, None)
                finals[ended] = np.fromiter(map(batch.final_observation, rows.tolist()), object, len(rows))
                groups[:0] = [(group, True) for group in batch.groups(ended, rows + batch.final_infos_at)]
                return self._merge(batch, groups, {"final_obs": finals, "_final_obs": self._mask(ended).copy()})
        return self._merge(batch, groups, {}) if groups else {}

    def _merge(self, batch: Batch, groups: list[tuple[Group, bool]], finals: Infos) -> Infos:
        """A key's place and dtype are set by the first row that has it, so the groups go in order of their first."""
        infos: Infos = {}
        if len(groups) > 1:
            groups.sort(key=lambda entry: entry[0].positions.item(0))
        for (positions, boxes, columns), is_final in groups:
            content: Any = batch.records.read(boxes.item(), {}) if columns is None else columns
            if is_final:  # the marker also stands where the other modes have it
                infos.update(finals)
                content = {"final_info": content, **{key: content[key] for key in content.keys() & {CRASH_MARKER}}}
            if columns is None:
                self._add_info(infos, content, positions.item())
            elif content:
                self._add_columns(infos, content, positions, boxes)
        return infos

    def _mask(self, positions: np.ndarray) -> np.ndarray:
        if len(positions) == self.num_envs:
            return self._everyone
        mask = np.zeros(self.num_envs, bool)
        mask[positions] = True
        return mask

    def _add_columns(self, infos: Infos, columns: Columns, positions: np.ndarray, boxes: np.ndarray) -> None:
        mask = self._mask(positions)
        for key, column in columns.items():
            if key == "final_obs":
                self._add_each(infos, key, column, positions, boxes)
            elif not isinstance(column, Column):
                self._add_columns(infos.setdefault(key, {}), column, positions, boxes)
            elif key in infos or column.kind in _OWN_RULE:
                self._add_to_existing(infos, key, column, positions, boxes)
            elif mask is self._everyone:
                infos[key] = column.array[boxes]
            else:
                infos[key] = np.zeros((self.num_envs, *column.array.shape[1:]), column.array.dtype)
                infos[key][positions] = column.array[boxes]
            name = f"_{key}"
            infos[name] = infos[name] | mask if name in infos else mask.copy()

    def _add_to_existing(
        self, infos: Infos, key: str, column: Column, positions: np.ndarray, boxes: np.ndarray
    ) -> None:
        if key not in infos:
            self._add_each(infos, key, column, positions[:1], boxes[:1])
        target, array = infos[key], column.array
        if type(target) is np.ndarray and (target.dtype, target.shape[1:]) == (array.dtype, array.shape[1:]):
            target[positions] = array[boxes]
        elif type(target) is np.ndarray and target.dtype == object and column.kind is np.bool_:
            target[positions] = np.fromiter(array[boxes].flat, object, len(boxes))
        else:  # a cast, which may also fail
            self._add_each(infos, key, column, positions, boxes)

    def _add_each(self, infos: Infos, key: str, column: Any, positions: np.ndarray, boxes: np.ndarray) -> None:
        for position, box in zip(positions.tolist(), boxes.tolist(), strict=True):
            self._add_info(infos, {key: _value(column, box)}, position)


def take_rewards(infos: Infos, count: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Remove the rewards that have crossed in the infos. Gives them, with zeros for the rest, and their mask."""
    found = [
        (part.pop(REWARDS), part.pop(f"_{REWARDS}")) for part in (infos, infos.get("final_info", {})) if REWARDS in part
    ]
    rewards, given = found[0] if found else (np.zeros((count, *shape)), np.zeros(count, bool))
    for more, mask in found[1:]:
        rewards[mask], given = more[mask], given | mask
    return rewards, given


def _value(column: Column | Columns, box: int) -> Any:
    if isinstance(column, Column):
        return column.array[box].copy() if column.kind is np.ndarray else column.kind(column.array[box])
    return {key: _value(part, box) for key, part in column.items()}
