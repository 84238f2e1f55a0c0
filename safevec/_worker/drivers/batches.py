"""The driver for simulators that hold many environments: a Gymnasium ``VectorEnv`` or an SB3 ``VecEnv``.

Such a *batch* ends and resets its own episodes, row by row.
"""

import inspect
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from safevec._errors import BadValueError
from safevec._system.process.status import LOCAL_INDEX
from safevec._transport.casting import as_numbers
from safevec._transport.messages import Autoreset, Began, Description
from safevec._transport.table import FROM_RESET, REWARDS, flag_columns
from safevec._worker.drivers.base import DriverSetup, StandIn, checked_space, derives_from
from safevec._worker.drivers.batch_infos import BatchInfoWriter, info_of_row
from safevec._worker.drivers.returns import Conformer, checked_info, checked_reset, five_values
from safevec._worker.drivers.rows import Beginning, Info, Outcome
from safevec._worker.layers import find

_FINAL_KEYS = ("final_obs", "_final_obs", "final_info", "_final_info")
_SB3_KEYS = ("terminal_observation", "TimeLimit.truncated")
_ROWS_COMPARED = 64


def describe(env: Any, index: int) -> Description:
    """Return what the trainer must know of this batch."""
    prefix = "" if _is_sb3s(env) else "single_"
    observation_space, action_space = (
        checked_space(getattr(env, prefix + name, None), prefix + name, index)
        for name in ("observation_space", "action_space")
    )
    return Description(
        observation_space,
        action_space,
        dict(getattr(env, "metadata", {})),
        find(env, "render_mode"),
        kind="a batch of environments",
        rows=int(env.num_envs),
        grouped=True,
        independent_rows=True,
        autoreset=_own_autoreset(env),
        resets_some=_resets_some(env),
    )


def _is_sb3s(env: Any) -> bool:
    return derives_from(env, "VecEnv")


def _is_envpool(env: Any) -> bool:
    return derives_from(env, "EnvPoolMixin")


def _own_autoreset(batch: Any) -> Autoreset:
    if _is_sb3s(batch):
        return Autoreset.SAME_STEP
    # The attribute comes first, since Gymnasium's classes write the mode into metadata that all their instances share.
    mode = getattr(batch.unwrapped, "autoreset_mode", None) or batch.metadata.get("autoreset_mode")
    return Autoreset(getattr(mode, "value", mode) or Autoreset.NEXT_STEP)


def _resets_some(batch: Any) -> bool:
    """Trust only known classes: others may take a ``reset_mask`` and still reset every row, or reset rows twice."""
    if _own_autoreset(batch) is Autoreset.DISABLED:
        return True
    return _is_envpool(batch) or type(batch) is gymnasium.vector.SyncVectorEnv


class BatchDriver:
    """A ``Driver`` that leaves autoreset to the batches themselves."""

    ends_own_episodes = True

    def __init__(self, setup: DriverSetup) -> None:
        self._batches = [
            (_SB3Batch if _is_sb3s(env) else _GymnasiumBatch)(setup, local_index)
            for local_index, env in enumerate(setup.envs)
        ]
        self._status = setup.status
        self._count_episodes = setup.count_episodes

    def step(
        self, actions: Iterator[tuple[int, Any]], slot: int, stand_ins: Mapping[int, StandIn]
    ) -> list[Outcome] | None:
        """See ``Driver.step``. Only a crash or a recycle ends all of a batch's episodes together."""
        for local_index, action in actions:
            self._status[LOCAL_INDEX] = local_index
            if local_index in stand_ins:
                if last_step := stand_ins[local_index](slot):
                    return last_step
                continue
            ended = self._batches[local_index].step(action, slot)
            if ended and self._count_episodes is not None:
                self._count_episodes(local_index, ended)
        return None

    def reset(self, local_index: int, **arguments: Any) -> Beginning:
        """See ``Driver.reset``."""
        return self._batches[local_index].reset(**arguments)


make_driver = BatchDriver


@dataclass
class _Block:
    """Views of a batch's rows in one slot."""

    result_rows: slice
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    from_reset: np.ndarray


class _Batch:
    """What Gymnasium's and SB3's batches have in common: results are written a column at a time."""

    def __init__(self, setup: DriverSetup, local_index: int) -> None:
        table = setup.rows.table
        self._env = setup.envs[local_index]
        self._index = setup.first_index + local_index
        self._rows = setup.rows.by_env[local_index]
        self._count = len(self._rows)
        self._table = table
        self._plan = setup.plan
        self._outbox = setup.outbox
        self._nans = setup.nans
        self._layout = table.plan.observations
        self._conformer = Conformer(self._layout, setup.outbox, self._count)
        self._infos = BatchInfoWriter(table.records, setup.rows.writer, self._count, f"environment {self._index}: info")
        self._blocks = []
        span = setup.rows.spans[local_index]
        for first in (0, table.rows):
            rows = slice(first + span.start, first + span.stop)
            self._blocks.append(_Block(rows, table.rewards[rows], *flag_columns(table.flags[rows])))
        self._autoreset = _own_autoreset(self._env)
        self._was_reset = local_index in setup.already_reset
        self._leaf_names = [leaf.name("observation") for leaf in self._layout.leaves]

    def step(self, actions: Any, slot: int) -> int:
        """Step all rows, write their results, and return the number of episodes that have ended."""
        raise NotImplementedError

    def _reset(self, seed: int | None, options: Info | None) -> Beginning:
        raise NotImplementedError

    def reset(self, seed: int | None = None, options: Info | None = None) -> Beginning:
        """Reset the batch, or those of its rows that ``options["reset_mask"]`` names."""
        beginning = self._reset(seed, options)
        if not self._was_reset:
            self._was_reset = True
            self._report_first_observations(beginning)
        return beginning

    def _report_first_observations(self, beginning: Beginning) -> None:
        """Let the trainer notice batches that are copies of each other, as those of one EnvPool seed are."""
        checksums = []
        for observation, _ in filter(None, beginning[:_ROWS_COMPARED]):
            leaves = self._layout.split(observation, "observation")
            checksums.append(zlib.crc32(b"".join(map(_content, leaves))))
        if len(set(checksums)) > 1:  # If all rows start alike, the start is not random, and says nothing.
            self._outbox.send(Began(self._index, checksums))

    def _write(self, slot: int, observations: Any, rewards: Any, terminated: Any, truncated: Any) -> Any:
        """Write all but the infos. Return the rewards if they are vectors, which must go into the infos."""
        block = self._blocks[slot]
        columns = self._conformer.leaves(observations, self._index)
        if self._layout.fixed:
            for target, column in zip(self._table.observations, columns, strict=True):
                target[block.result_rows] = column
        else:
            for number, row in enumerate(self._rows):
                row.write_observation(slot, self._layout.row(columns, number))
        block.terminated[:] = self._one_for_each_row(terminated, "flags")
        block.truncated[:] = self._one_for_each_row(truncated, "flags")
        rewards = as_numbers(rewards, f"environment {self._index}: the reward")
        if self._plan.vector_rewards and rewards.size > self._count and len(rewards) == self._count:
            has_nan = np.isnan(rewards).reshape(self._count, -1).any(1)
            block.rewards[:] = np.where(has_nan, np.nan, 0.0)  # See ``placeholder_reward``.
            return rewards.astype(np.float64)
        block.rewards[:] = self._one_for_each_row(rewards, "rewards")
        return None

    def _one_for_each_row(self, values: Any, name: str) -> np.ndarray:
        array = values if type(values) is np.ndarray else as_numbers(values, f"environment {self._index}: its {name}")
        if array.size != self._count:
            raise BadValueError(
                f"environment {self._index}: its {name} have shape {array.shape}, but it holds {self._count} "
                "environments. Return one number for each."
            )
        return array.reshape(-1)

    def _ended(self, slot: int) -> np.ndarray:
        return self._blocks[slot].terminated | self._blocks[slot].truncated

    def _write_final(self, slot: int, row: int, observation: Any, info: Info, vector_rewards: Any) -> None:
        """Keep the last step of a row that is reset in this same step."""
        block = self._blocks[slot]
        leaves = self._layout.split(observation, "observation")
        self._nans.check(self._index, zip(self._leaf_names, leaves, strict=True))
        if vector_rewards is not None:
            info = {**info, REWARDS: vector_rewards[row]}
        reward = block.rewards.item(row)
        self._rows[row].write_final(
            Outcome(observation, reward, block.terminated.item(row), block.truncated.item(row), info)
        )
        block.from_reset[row] = True


def _content(leaf: Any) -> bytes:
    return leaf.tobytes() if isinstance(leaf, np.ndarray | np.generic) else ascii(leaf).encode()


class _GymnasiumBatch(_Batch):
    """A Gymnasium ``VectorEnv``, or an EnvPool."""

    def step(self, actions: Any, slot: int) -> int:
        """See ``_Batch.step``."""
        block = self._blocks[slot]
        result = five_values(self._env.step(self._as_batch(actions)), self._index)
        observations, rewards, terminated, truncated, infos = result
        vector_rewards = self._write(slot, observations, rewards, terminated, truncated)
        infos = self._with_our_rows(checked_info(infos, self._index))
        ended = self._ended(slot)
        same_step = self._plan.autoreset is Autoreset.SAME_STEP
        shown = {key: value for key, value in infos.items() if key not in _FINAL_KEYS}
        if vector_rewards is not None:
            shown[REWARDS] = vector_rewards
            shown[f"_{REWARDS}"] = ~ended if same_step else np.ones(self._count, bool)
        if shown:
            self._infos.write(block.result_rows.start, shown)
        if self._plan.autoreset is Autoreset.NEXT_STEP:
            block.from_reset[:] = self._ended(1 - slot) & ~ended
        elif same_step and ended.any():
            if self._autoreset is Autoreset.SAME_STEP:
                self._keep_its_last_steps(slot, ended, infos, vector_rewards)
            else:
                self._reset_ended_rows(slot, ended, observations, infos, vector_rewards)
        return int(np.count_nonzero(ended))

    def _as_batch(self, actions: Any) -> Any:
        layout = self._table.plan.actions
        leaves = zip(layout.leaves, layout.split(actions, "actions"), strict=True)
        return layout.join([tuple(part) if leaf.shape is None else np.asarray(part) for leaf, part in leaves])

    def _with_our_rows(self, infos: Info) -> Info:
        """Shift EnvPool's ``env_id``, which counts from 0 in each pool, so that it counts the user's rows."""
        if "env_id" not in infos or not _is_envpool(self._env):
            return infos
        first_row = self._blocks[0].result_rows.start
        shifted = {**infos, "env_id": infos["env_id"] + first_row}
        if "env_id" in infos.get("players", ()):
            shifted["players"] = {**infos["players"], "env_id": infos["players"]["env_id"] + first_row}
        return shifted

    def _keep_its_last_steps(self, slot: int, ended: np.ndarray, infos: Info, vector_rewards: Any) -> None:
        """The batch has reset these rows itself, and has their last steps in its infos."""
        if "final_obs" not in infos:
            raise BadValueError(
                f"environment {self._index} resets in the same step, but its info has no 'final_obs'. Add it."
            )
        for row in ended.nonzero()[0].tolist():
            info = info_of_row(infos.get("final_info", {}), row, self._count)
            self._write_final(slot, row, infos["final_obs"][row], info, vector_rewards)

    def _reset_ended_rows(
        self, slot: int, ended: np.ndarray, observations: Any, infos: Info, vector_rewards: Any
    ) -> None:
        """The batch would reset these rows later or never, and the learner wants them reset in this step."""
        block = self._blocks[slot]
        columns = self._layout.split(observations, "observation")
        for row in ended.nonzero()[0].tolist():
            info = info_of_row(infos, row, self._count)
            self._write_final(slot, row, self._layout.row(columns, row), info, vector_rewards)
        for row, first in enumerate(self._reset(None, {"reset_mask": ended})):
            if first is not None:
                observation, info = first
                flags = self._table.flags.item(block.result_rows.start + row) | FROM_RESET
                self._rows[row].write(slot, observation, block.rewards.item(row), flags, info)

    def _reset(self, seed: int | None, options: Info | None) -> Beginning:
        options = dict(options or {})
        rows = options.get("reset_mask", np.ones(self._count, bool)).nonzero()[0].tolist()
        if not self._was_reset:  # A new batch has no rows that it could leave as they are.
            options.pop("reset_mask", None)
        returns_only_those = "reset_mask" in options and _is_envpool(self._env)
        observations, infos = checked_reset(self._env.reset(seed=seed, options=options or None), self._index)
        infos = self._with_our_rows(infos)
        count = len(rows) if returns_only_those else self._count
        columns = Conformer(self._layout, self._outbox, count).leaves(observations, self._index)
        beginning: list[Any] = [None] * self._count
        for row, source in zip(rows, range(count) if returns_only_those else rows, strict=True):
            beginning[row] = self._layout.row(columns, source), info_of_row(infos, source, count)
        return beginning


class _SB3Batch(_Batch):
    """An SB3 ``VecEnv``, which always resets in the same step."""

    def step(self, actions: Any, slot: int) -> int:
        """See ``_Batch.step``."""
        layout = self._table.plan.actions
        columns = layout.split(actions, "actions")
        actions = np.asarray(actions) if layout.plain else [layout.row(columns, row) for row in range(self._count)]
        observations, rewards, dones, infos = self._env.step(actions)
        dones = self._one_for_each_row(dones, "flags").astype(bool)
        truncated = dones & [bool(info.get("TimeLimit.truncated")) for info in infos]
        vector_rewards = self._write(slot, observations, rewards, dones & ~truncated, truncated)
        for row, (done, info) in enumerate(zip(dones.tolist(), infos, strict=True)):
            shown = {key: value for key, value in info.items() if key not in _SB3_KEYS}
            if done and "terminal_observation" not in info:
                raise BadValueError(
                    f"environment {self._index} ended an episode, but its info has no 'terminal_observation'. Add it."
                )
            if done:
                self._write_final(slot, row, info["terminal_observation"], shown, vector_rewards)
                shown = self._reset_infos()[row]
            elif vector_rewards is not None:
                shown[REWARDS] = vector_rewards[row]
            if shown:
                self._rows[row].write_info(slot, shown)
        return int(np.count_nonzero(dones))

    def _reset_infos(self) -> Sequence[Info]:
        return getattr(self._env.unwrapped, "reset_infos", [{}] * self._count)

    def _reset(self, seed: int | None, options: Info | None) -> Beginning:
        if options:
            self._env.set_options(options)
        observations = self._env.reset() if seed is None else self._reset_with_seed(seed)
        columns = self._conformer.leaves(observations, self._index)
        return [(self._layout.row(columns, row), info) for row, info in enumerate(self._reset_infos())]

    def _reset_with_seed(self, seed: int) -> Any:
        try:
            self._env.seed(seed)
        except (AttributeError, NotImplementedError) as error:
            # SuperSuit's ``VecEnv`` has a ``seed`` that always fails. The vector inside it takes a seed in ``reset``.
            core = self._env
            while "venv" in vars(core):
                core = core.venv
            if "seed" in inspect.signature(core.reset).parameters:
                core.reset(seed=seed)
            else:
                self._outbox.warn_once(
                    "no seed", f"environment {self._index} cannot be seeded, since its seed method raises {error!r}."
                )
        return self._env.reset()
