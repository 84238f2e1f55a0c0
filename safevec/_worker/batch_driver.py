"""Simulators that hold many environments: a Gymnasium ``VectorEnv`` or an SB3 ``VecEnv``.

They end their own episodes, row by row.
"""

import zlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safevec._errors import BadValueError
from safevec._system.status import POSITION
from safevec._transport.casting import as_numbers
from safevec._transport.messages import Autoreset, Began, StepPlan
from safevec._transport.table import FROM_RESET, REWARDS, flag_columns
from safevec._worker.batch_infos import BatchInfoWriter, info_of_row
from safevec._worker.drivers import StandIn
from safevec._worker.kinds import is_envpool, is_sb3s, own_autoreset
from safevec._worker.nans import Nans
from safevec._worker.parent import Parent
from safevec._worker.returns import Conformer, checked_info, checked_reset, five_values
from safevec._worker.rows import Beginning, Info, Outcome, OwnRows

_FINAL_KEYS = ("final_obs", "_final_obs", "final_info", "_final_info")
_SB3_KEYS = ("terminal_observation", "TimeLimit.truncated")
_ROWS_COMPARED = 64


class BatchDriver:
    def __init__(
        self,
        envs: Sequence[Any],
        first: int,
        rows: OwnRows,
        status: Any,
        plan: StepPlan,
        parent: Parent,
        nans: Nans,
        count_episodes: Callable[[int, int], None],
        under_way: Container[int],
    ) -> None:
        self._batches = [
            (_SB3Batch if is_sb3s(env) else _GymnasiumBatch)(env, first + position, rows, position, plan, parent, nans)
            for position, env in enumerate(envs)
        ]
        for position, batch in enumerate(self._batches):
            batch.began = position in under_way
        self._status, self._count_episodes = status, count_episodes

    def step(
        self, actions: Iterator[tuple[int, Any]], slot: int, stand_ins: Mapping[int, StandIn]
    ) -> list[Outcome] | None:
        for position, action in actions:
            self._status[POSITION] = position
            if position in stand_ins:
                if last_step := stand_ins[position](slot):
                    return last_step
            elif ended := self._batches[position].step(action, slot):
                self._count_episodes(position, ended)
        return None

    def reset(self, position: int, **arguments: Any) -> Beginning:
        return self._batches[position].reset(**arguments)


@dataclass
class _Block:
    """A batch's rows in one slot."""

    places: slice
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    from_reset: np.ndarray


class _Batch:
    def __init__(
        self, env: Any, index: int, rows: OwnRows, position: int, plan: StepPlan, parent: Parent, nans: Nans
    ) -> None:
        table, span = rows.table, rows.spans[position]
        self._env, self._index, self._rows, self._table, self._plan = env, index, rows.by_env[position], table, plan
        self._count, self._layout, self._parent = len(self._rows), table.plan.observations, parent
        self._conformer = Conformer(self._layout, parent, self._count)
        self._infos = BatchInfoWriter(table.records, rows.writer, self._count, f"environment {index}: info")
        places = [slice(first + span.start, first + span.stop) for first in (0, table.rows)]
        self._blocks = [_Block(each, table.rewards[each], *flag_columns(table.flags[each])) for each in places]
        self._autoreset, self._nans, self.began = own_autoreset(env), nans, False
        self._names = [leaf.name("observation") for leaf in self._layout.leaves]

    def step(self, actions: Any, slot: int) -> int:
        """Gives the number of episodes that have ended."""
        raise NotImplementedError

    def _reset(self, seed: int | None, options: Info | None) -> Beginning:
        raise NotImplementedError

    def reset(self, seed: int | None = None, options: Info | None = None) -> Beginning:
        beginning = self._reset(seed, options)
        if not self.began:
            self.began, firsts = True, filter(None, beginning[:_ROWS_COMPARED])
            digests = [
                zlib.crc32(b"".join(map(_content, self._layout.split(each[0], "observation")))) for each in firsts
            ]
            if len(set(digests)) > 1:
                self._parent.send(Began(self._index, digests))
        return beginning

    def _write(self, slot: int, observations: Any, rewards: Any, terminated: Any, truncated: Any) -> Any:
        """Gives the rewards, if they are not one number for each row."""
        block, columns = self._blocks[slot], self._conformer.leaves(observations, self._index)
        if self._layout.fixed:
            for target, column in zip(self._table.observations, columns, strict=True):
                target[block.places] = column
        else:
            for number, row in enumerate(self._rows):
                row.write_observation(slot, self._layout.row(columns, number))
        block.terminated[:], block.truncated[:] = self._each(terminated, "flags"), self._each(truncated, "flags")
        rewards = as_numbers(rewards, f"environment {self._index}: the reward")
        if self._plan.vector_rewards and rewards.size > self._count and len(rewards) == self._count:
            block.rewards[:] = np.where(np.isnan(rewards).reshape(self._count, -1).any(1), np.nan, 0.0)
            return rewards.astype(np.float64)
        block.rewards[:] = self._each(rewards, "rewards")
        return None

    def _each(self, values: Any, name: str) -> np.ndarray:
        array = values if type(values) is np.ndarray else as_numbers(values, f"environment {self._index}: its {name}")
        if array.size != self._count:
            raise BadValueError(
                f"environment {self._index}: its {name} have shape {array.shape}, but it holds {self._count} "
                "environments. Return one number for each."
            )
        return array.reshape(-1)

    def _ended(self, slot: int) -> np.ndarray:
        return self._blocks[slot].terminated | self._blocks[slot].truncated

    def _write_final(self, slot: int, row: int, observation: Any, info: Info, vectors: Any) -> None:
        block = self._blocks[slot]
        self._nans.check(self._index, zip(self._names, self._layout.split(observation, "observation"), strict=True))
        info = info if vectors is None else {**info, REWARDS: vectors[row]}
        flags = block.terminated.item(row), block.truncated.item(row)
        self._rows[row].write_final(Outcome(observation, block.rewards.item(row), *flags, info))
        block.from_reset[row] = True


def _content(leaf: Any) -> bytes:
    return leaf.tobytes() if isinstance(leaf, np.ndarray | np.generic) else ascii(leaf).encode()


class _GymnasiumBatch(_Batch):
    def step(self, actions: Any, slot: int) -> int:
        layout, block, count = self._table.plan.actions, self._blocks[slot], self._count
        leaves = zip(layout.leaves, layout.split(actions, "actions"), strict=True)
        actions = layout.join([tuple(part) if leaf.shape is None else np.asarray(part) for leaf, part in leaves])
        observations, *numbers, infos = five_values(self._env.step(actions), self._index)
        vectors, infos = self._write(slot, observations, *numbers), checked_info(infos, self._index)
        ended, same_step = self._ended(slot), self._plan.autoreset is Autoreset.SAME_STEP
        shown = {key: value for key, value in infos.items() if key not in _FINAL_KEYS}
        if vectors is not None:
            shown |= {REWARDS: vectors, f"_{REWARDS}": ~ended if same_step else np.ones(count, bool)}
        if shown:
            self._infos.write(block.places.start, shown)
        if self._plan.autoreset is Autoreset.NEXT_STEP:
            block.from_reset[:] = self._ended(1 - slot) & ~ended
        elif same_step and ended.any():
            self._end_in_same_step(slot, ended, observations, infos, vectors)
        return int(np.count_nonzero(ended))

    def _end_in_same_step(self, slot: int, ended: np.ndarray, observations: Any, infos: Info, vectors: Any) -> None:
        rows, count = ended.nonzero()[0].tolist(), self._count
        if self._autoreset is Autoreset.SAME_STEP:
            if "final_obs" not in infos:
                raise BadValueError(
                    f"environment {self._index} resets in the same step, but its info has no 'final_obs'. Add it."
                )
            for row in rows:
                info = info_of_row(infos.get("final_info", {}), row, count)
                self._write_final(slot, row, infos["final_obs"][row], info, vectors)
            return
        columns = self._layout.split(observations, "observation")
        for row in rows:
            self._write_final(slot, row, self._layout.row(columns, row), info_of_row(infos, row, count), vectors)
        block = self._blocks[slot]
        for row, first in enumerate(self._reset(None, {"reset_mask": ended})):
            if first is not None:
                flags = self._table.flags.item(block.places.start + row) | FROM_RESET
                self._rows[row].write(slot, first[0], block.rewards.item(row), flags, first[1])

    def _reset(self, seed: int | None, options: Info | None) -> Beginning:
        options = dict(options or {})
        wanted = options.get("reset_mask", np.ones(self._count, bool))
        if not self.began:  # a new batch has no rows to leave as they are
            options.pop("reset_mask", None)
        only_those = "reset_mask" in options and is_envpool(self._env)
        observations, infos = checked_reset(self._env.reset(seed=seed, options=options or None), self._index)
        rows, beginning = wanted.nonzero()[0].tolist(), list[Any]([None] * self._count)
        count = len(rows) if only_those else self._count
        columns = Conformer(self._layout, self._parent, count).leaves(observations, self._index)
        for row, source in zip(rows, range(count) if only_those else rows, strict=True):
            beginning[row] = self._layout.row(columns, source), info_of_row(infos, source, count)
        return beginning


class _SB3Batch(_Batch):
    def step(self, actions: Any, slot: int) -> int:
        layout = self._table.plan.actions
        columns = layout.split(actions, "actions")
        actions = np.asarray(actions) if layout.plain else [layout.row(columns, row) for row in range(self._count)]
        observations, rewards, dones, infos = self._env.step(actions)
        dones = self._each(dones, "flags").astype(bool)
        truncated = dones & [bool(info.get("TimeLimit.truncated")) for info in infos]
        vectors = self._write(slot, observations, rewards, dones & ~truncated, truncated)
        for row, (done, info) in enumerate(zip(dones.tolist(), infos, strict=True)):
            shown = {key: value for key, value in info.items() if key not in _SB3_KEYS}
            if done and "terminal_observation" not in info:
                raise BadValueError(
                    f"environment {self._index} ended an episode, but its info has no 'terminal_observation'. Add it."
                )
            if done:
                self._write_final(slot, row, info["terminal_observation"], shown, vectors)
                shown = self._reset_infos()[row]
            elif vectors is not None:
                shown[REWARDS] = vectors[row]
            if shown:
                self._rows[row].write_info(slot, shown)
        return int(np.count_nonzero(dones))

    def _reset_infos(self) -> Sequence[Info]:
        return getattr(self._env.unwrapped, "reset_infos", [{}] * self._count)

    def _reset(self, seed: int | None, options: Info | None) -> Beginning:
        if seed is not None:
            self._env.seed(seed)
        if options:
            self._env.set_options(options)
        columns = self._conformer.leaves(self._env.reset(), self._index)
        return [(self._layout.row(columns, row), info) for row, info in enumerate(self._reset_infos())]
