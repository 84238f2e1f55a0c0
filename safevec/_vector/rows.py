"""Which rows belong to which environment. Users count rows; workers, reports and seeds count environments."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from gymnasium import Space

from safevec._errors import BadTypeError, BadValueError
from safevec._transport.messages import Autoreset, Description, Kind

_T = TypeVar("_T")
_MODES = {Autoreset.NEXT_STEP: "NEXT_STEP", Autoreset.SAME_STEP: "SAME_STEP", Autoreset.DISABLED: "DISABLED"}


class Rows:
    """``descriptions`` are then those of one row of each environment."""

    def __init__(self, descriptions: Sequence[Description], autoreset: Autoreset) -> None:
        self.kind = descriptions[0].kind
        for env, each in enumerate(descriptions):
            if each.kind is not self.kind:
                raise BadTypeError(
                    f"environment {env} is {each.kind.value}, but environment 0 is {self.kind.value}. "
                    "All factories must return the same kind."
                )
            if self.kind is Kind.BATCH:
                _require_exact(env, each, autoreset)
        agents = self.kind is Kind.AGENTS
        self.descriptions = [_of_any_agent(env, each) if agents else each for env, each in enumerate(descriptions)]
        self.grouped, self.counts = self.kind is not Kind.SINGLE, tuple(each.rows for each in descriptions)
        self.envs, self.count = tuple(range(len(descriptions))), sum(self.counts)
        self.owners = np.repeat(self.envs, self.counts)
        self.firsts: list[int] = np.cumsum([0, *self.counts]).tolist()
        self.seed_offsets = self.firsts[:-1] if self.kind is Kind.BATCH else list(self.envs)

    def spread(self, values: Sequence[_T]) -> Sequence[_T]:
        """From a value for each environment to one for each row."""
        return [values[env] for env in self.owners.tolist()] if self.grouped else values

    def spread_frames(self, frames: Sequence[Any]) -> Sequence[Any]:
        """A batch may render each of its rows."""
        rows: list[Any] = []
        for frame, count in zip(frames, self.counts, strict=True):
            each = self.kind is Kind.BATCH and (isinstance(frame, list | tuple) or np.ndim(frame) == 4)
            rows += list(frame) if each and len(frame) == count else [frame] * count
        return rows

    def gather(self, values: Sequence[_T], name: str) -> Sequence[_T]:
        """From a value for each row to one for each environment."""
        for row, env in enumerate(self.owners.tolist()) if self.grouped else ():
            if not _same(values[row], values[self.firsts[env]]):
                raise BadValueError(
                    f"rows {self.firsts[env]} and {row} both belong to environment {env}, so they cannot have "
                    f"different {name}. Give them the same."
                )
        return [values[row] for row in self.firsts[:-1]]

    def seeds(self, seed: int) -> list[int]:
        """For each row."""
        return [seed + offset for offset in (range(self.count) if self.kind is Kind.BATCH else self.owners.tolist())]

    def gather_seeds(self, seeds: Sequence[Any]) -> Sequence[Any]:
        """Agents share the seed of their first row. A batch counts up from it."""
        for row, env in enumerate(self.owners.tolist()) if self.kind is Kind.BATCH else ():
            first = seeds[self.firsts[env]]
            if seeds[row] != (None if first is None else first + row - self.firsts[env]):
                raise BadValueError(
                    f"environment {env} is a batch, which takes one seed and counts up from it, so row {row} cannot "
                    f"have the seed {seeds[row]}. Pass one integer."
                )
        return [seeds[row] for row in self.firsts[:-1]]

    def envs_of(self, ids: np.ndarray) -> np.ndarray:
        """``ids`` are rows."""
        if not self.grouped:
            return ids
        known = ids[(ids >= 0) & (ids < self.count)]
        envs = self.owners[known[np.isin(known, self.firsts)]]
        if [row for env in envs.tolist() for row in range(self.firsts[env], self.firsts[env + 1])] != ids.tolist():
            raise BadValueError(
                f"env_ids must list all rows of an environment together and in order, not {ids.tolist()!r:.80}. "
                f"The environments begin at the rows {self.firsts[:-1]!r:.80}, of {self.count}."
            )
        return envs

    def envs_in_batch(self, batch_size: int) -> int:
        if batch_size > self.count:
            raise BadValueError(f"batch_size is {batch_size}, but there are only {self.count} environments.")
        if batch_size < self.count and (len(set(self.counts)) > 1 or batch_size % self.counts[0]):
            raise BadValueError(
                f"batch_size is {batch_size}, but an environment's rows come together, and they number "
                f"{sorted(set(self.counts))}. Give all the same number of rows, and batch_size a multiple of it."
            )
        return batch_size * len(self.envs) // self.count


def _same(one: Any, other: Any) -> bool:
    return one is other or np.array_equal(one, other)


def equal_spaces(one: Space, other: Space) -> bool:
    """Each space here is a copy from a worker, so one that compares by identity is compared by type."""
    return one is other or one == other or (type(one) is type(other) and type(one).__eq__ is object.__eq__)


def _of_any_agent(env: int, description: Description) -> Description:
    chosen = {}
    for name in ("observation_space", "action_space"):
        (first, chosen[name]), *others = getattr(description, name).items()
        for agent, space in others:
            if not equal_spaces(space, chosen[name]):
                raise BadValueError(
                    f"environment {env}: agent {agent!r} has the {name} {space}, but {first!r} has {chosen[name]}, "
                    "so they cannot be rows of one batch. Use SafeParallelVecEnv, which keeps agents apart by name."
                )
    return description._replace(**chosen)


def _require_exact(env: int, batch: Description, outer: Autoreset) -> None:
    """A row that is stepped with the others cannot wait for its reset, but it can be reset sooner."""
    inner = batch.autoreset or outer
    if inner is outer or (batch.resets_some and outer is not Autoreset.NEXT_STEP and inner is not Autoreset.SAME_STEP):
        return
    raise BadValueError(
        f"environment {env} is a batch whose autoreset mode is {_MODES[inner]}, which cannot be turned into "
        f"{_MODES[outer]} exactly. Use SafeVectorEnv(..., autoreset_mode=AutoresetMode.{_MODES[inner]}), or make the "
        f"batch with autoreset_mode=AutoresetMode.{_MODES[outer]}."
    )
