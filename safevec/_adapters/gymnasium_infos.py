"""Gymnasium's batched infos: for each key an array with a value for every row, and under ``_key`` a mask.

The result is what ``VectorEnv._add_info`` gives when it is called row by row, but a column at a time.
"""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from safevec._transport.messages import CRASH_MARKER
from safevec._transport.records import Column, Columns
from safevec._transport.table import REWARDS
from safevec._vector.batch import Batch

Infos = dict[str, Any]
# Gymnasium batches these in another dtype than their column's. An int has 32 bits in numpy 1 on Windows.
_OWN_RULE = (np.bool_,) if np.dtype(int) == np.int64 else (np.bool_, int)


class InfoPart(NamedTuple):
    """The infos of some rows that have one schema, or of a single row whose info has none."""

    positions: np.ndarray
    columns: Columns | None
    mailboxes: np.ndarray  # These say where in the columns each position's values lie.
    record: Infos | None  # This is the info that has no columns.
    # Only a part with the infos of episodes' last steps has these, one for each position.
    final_observations: np.ndarray | None

    def copied(self) -> "InfoPart":
        """Return this part with columns of its own, which later steps do not overwrite."""
        columns = self.columns and _copied(self.columns, self.mailboxes)
        return InfoPart(self.positions, columns, np.arange(len(self.positions)), self.record, self.final_observations)

    def chosen(self, which: Any, rows: np.ndarray) -> "InfoPart":
        """Return some of this part, as a part of a whole step. ``rows`` has the row of each position of its batch."""
        finals = None if self.final_observations is None else self.final_observations[which]
        return InfoPart(rows.take(self.positions[which]), self.columns, self.mailboxes[which], self.record, finals)


def _copied(columns: Columns, mailboxes: np.ndarray) -> Columns:
    return {
        key: Column(part.array[mailboxes], part.kind) if isinstance(part, Column) else _copied(part, mailboxes)
        for key, part in columns.items()
    }


def parts_of_step(batch: Batch, same_step: bool) -> list[InfoPart]:
    """Return the parts of a step's infos. Those of last steps, after which a reset followed at once, come first."""
    parts = []
    if same_step and np.count_nonzero(batch.from_reset):
        (ended,) = (batch.terminated | batch.truncated).nonzero()
        parts += _parts(batch, ended, batch.rows[ended] + batch.final_infos_at, are_final=True)
    if batch.has_infos():
        parts += _parts(batch, np.arange(batch.count), batch.result_rows, are_final=False)
    return parts


def _parts(batch: Batch, positions: np.ndarray, mailboxes: np.ndarray, are_final: bool) -> list[InfoPart]:
    parts = []
    for group in batch.groups(positions, mailboxes):
        record = batch.records.read(group.mailboxes.item(), {}) if group.columns is None else None
        finals = None
        if are_final:
            rows = batch.rows[group.positions].tolist()
            finals = np.fromiter(map(batch.final_observation, rows), object, len(rows))
        parts.append(InfoPart(group.positions, group.columns, group.mailboxes, record, finals))
    return parts


class InfoBatcher:
    """Builds the infos of a batch of ``count`` rows."""

    _add_info: Any = VectorEnv._add_info  # This is Gymnasium's own rule. It needs only ``num_envs`` of us.

    def __init__(self, count: int) -> None:
        self.num_envs = count
        self._everyone = np.ones(count, bool)

    def of_reset(self, batch: Batch, positions: np.ndarray) -> Infos:
        """Return the infos of the positions that were reset."""
        return self.join(_parts(batch, positions, batch.result_rows[positions], are_final=False))

    def of_step(self, batch: Batch, same_step: bool) -> Infos:
        """Return a step's infos, with ``final_obs`` and ``final_info`` where a reset followed in the same step."""
        return self.join(parts_of_step(batch, same_step)) if same_step or batch.has_infos() else {}

    def join(self, parts: list[InfoPart]) -> Infos:
        """Return the infos that these parts make up. The first row that has a key sets its place and its dtype."""
        infos: Infos = {}
        if len(parts) > 1:
            parts.sort(key=lambda part: part.positions.item(0))
        for positions, columns, mailboxes, record, final_observations in parts:
            content: Any = record if columns is None else columns
            if final_observations is not None:  # The crash marker also stands where the other modes have it.
                content = {"final_info": content, **{key: content[key] for key in content.keys() & {CRASH_MARKER}}}
            if columns is None:
                self._add_info(infos, content, positions.item())
            elif content:
                self._add_columns(infos, content, positions, mailboxes)
            if final_observations is not None:
                self._add_final_observations(infos, positions, final_observations)
        return infos

    def _add_final_observations(self, infos: Infos, positions: np.ndarray, observations: np.ndarray) -> None:
        if "final_obs" not in infos:
            infos["final_obs"] = np.full(self.num_envs, None)
            infos["_final_obs"] = np.zeros(self.num_envs, bool)
        infos["final_obs"][positions] = observations
        infos["_final_obs"][positions] = True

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
