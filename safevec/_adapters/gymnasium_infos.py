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
    """Builds the infos of a batch of ``count`` rows."""

    _add_info: Any = VectorEnv._add_info  # This is Gymnasium's own rule. It needs only ``num_envs`` of us.

    def __init__(self, count: int) -> None:
        self.num_envs = count
        self._all = np.arange(count)
        self._everyone = np.ones(count, bool)

    def of_reset(self, batch: Batch, positions: np.ndarray) -> Infos:
        """Return the infos of the positions that were reset."""
        return self._merge(
            batch, [(group, False) for group in batch.groups(positions, batch.result_rows[positions])], {}
        )

    def of_step(self, batch: Batch, same_step: bool) -> Infos:
        """Return a step's infos, with ``final_obs`` and ``final_info`` where a reset followed in the same step."""
        groups = [(group, False) for group in batch.groups(self._all, batch.result_rows)] if batch.has_infos() else []
        if same_step and np.count_nonzero(batch.from_reset):
            (ended,) = (batch.terminated | batch.truncated).nonzero()
            if len(ended):
                rows = batch.rows[ended]
                finals = np.full(self.num_envs, None)
                finals[ended] = np.fromiter(map(batch.final_observation, rows.tolist()), object, len(rows))
                groups[:0] = [(group, True) for group in batch.groups(ended, rows + batch.final_infos_at)]
                return self._merge(batch, groups, {"final_obs": finals, "_final_obs": self._mask(ended).copy()})
        return self._merge(batch, groups, {}) if groups else {}

    @staticmethod
    def of_each_row(batch: Batch, same_step: bool) -> list[Infos]:
        """Return each row's part of a step's infos, for rows that are batched only later, by ``of_rows``."""
        infos = batch.infos({})
        if same_step:
            for position in (batch.terminated | batch.truncated).nonzero()[0].tolist():
                row = batch.rows.item(position)
                last_info = batch.final_info(row, {})
                marker = {key: last_info[key] for key in last_info.keys() & {CRASH_MARKER}}
                finals = {"final_obs": batch.final_observation(row), "final_info": last_info}
                infos[position] = {**finals, **marker, **infos[position]}
        return infos

    def of_rows(self, rows: list[Infos | None]) -> Infos:
        """Return the infos of a step, from those of its rows."""
        infos: Infos = {}
        for position, info in enumerate(rows):
            if info:
                self._add_info(infos, info, position)
        return infos

    def _merge(self, batch: Batch, groups: list[tuple[Group, bool]], finals: Infos) -> Infos:
        """Join groups, each with whether it is of last steps. The first row that has a key sets its place and dtype."""
        infos: Infos = {}
        if len(groups) > 1:
            groups.sort(key=lambda entry: entry[0].positions.item(0))
        for (positions, mailboxes, columns), is_final in groups:
            content: Any = batch.records.read(mailboxes.item(), {}) if columns is None else columns
            if is_final:  # The crash marker also stands where the other modes have it.
                infos.update(finals)
                content = {"final_info": content, **{key: content[key] for key in content.keys() & {CRASH_MARKER}}}
            if columns is None:
                self._add_info(infos, content, positions.item())
            elif content:
                self._add_columns(infos, content, positions, mailboxes)
        return infos

    def _mask(self, positions: np.ndarray) -> np.ndarray:
        if len(positions) == self.num_envs:
            return self._everyone
        mask = np.zeros(self.num_envs, bool)
        mask[positions] = True
        return mask

    def _add_columns(self, infos: Infos, columns: Columns, positions: np.ndarray, mailboxes: np.ndarray) -> None:
        mask = self._mask(positions)
        for key, column in columns.items():
            if key == "final_obs":
                self._add_each(infos, key, column, positions, mailboxes)
            elif not isinstance(column, Column):
                self._add_columns(infos.setdefault(key, {}), column, positions, mailboxes)
            elif key in infos or column.kind in _OWN_RULE:
                self._add_to_existing(infos, key, column, positions, mailboxes)
            elif mask is self._everyone:
                infos[key] = column.take(mailboxes)
            else:
                values = column.take(mailboxes)
                shape = (self.num_envs, *values.shape[1:])
                infos[key] = np.full(shape, None) if column.kind is str else np.zeros(shape, values.dtype)
                infos[key][positions] = values
            if (name := f"_{key}") in infos:
                infos[name][positions] = True
            else:
                infos[name] = mask.copy()

    def _add_to_existing(
        self, infos: Infos, key: str, column: Column, positions: np.ndarray, mailboxes: np.ndarray
    ) -> None:
        if key not in infos:
            self._add_each(infos, key, column, positions[:1], mailboxes[:1])
        target = infos[key]
        values = column.take(mailboxes)
        if type(target) is np.ndarray and (target.dtype, target.shape[1:]) == (values.dtype, values.shape[1:]):
            target[positions] = values
        elif type(target) is np.ndarray and target.dtype == object and column.kind is np.bool_:
            target[positions] = np.fromiter(values.flat, object, len(mailboxes))
        else:  # This is a cast, which must change values, or fail, just as Gymnasium's would.
            self._add_each(infos, key, column, positions, mailboxes)

    def _add_each(self, infos: Infos, key: str, column: Any, positions: np.ndarray, mailboxes: np.ndarray) -> None:
        for position, mailbox in zip(positions.tolist(), mailboxes.tolist(), strict=True):
            self._add_info(infos, {key: _value(column, mailbox)}, position)


def take_rewards(infos: Infos, count: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Remove the rewards that have crossed in the infos. Return them, with zeros for the other rows, and their mask."""
    found = [
        (part.pop(REWARDS), part.pop(f"_{REWARDS}")) for part in (infos, infos.get("final_info", {})) if REWARDS in part
    ]
    rewards, given = found[0] if found else (np.zeros((count, *shape)), np.zeros(count, bool))
    for more, mask in found[1:]:
        rewards[mask] = more[mask]
        given = given | mask
    return rewards, given


def _value(column: Column | Columns, mailbox: int) -> Any:
    if isinstance(column, Column) and column.kind is str:
        return column.array.item(mailbox).decode()
    if isinstance(column, Column):
        return column.array[mailbox].copy() if column.kind is np.ndarray else column.kind(column.array[mailbox])
    return {key: _value(part, mailbox) for key, part in column.items()}
