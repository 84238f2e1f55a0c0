"""Which rows belong to which environment. Users count rows, whereas workers, reports and seeds count environments."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from gymnasium import Space

from safevec._errors import BadTypeError, BadValueError
from safevec._transport.messages import Autoreset, Description

_T = TypeVar("_T")


class Rows:
    """Translates between rows and environments. Its ``descriptions`` have the spaces of one row."""

    def __init__(self, descriptions: Sequence[Description], autoreset: Autoreset) -> None:
        first = descriptions[0]
        for env, each in enumerate(descriptions):
            if each.kind != first.kind:
                raise BadTypeError(
                    f"environment {env} is {each.kind}, but environment 0 is {first.kind}. "
                    "All factories must return the same kind."
                )
            _require_exact_autoreset(env, each, autoreset)
        self.descriptions = [
            _of_any_agent(env, each) if each.by_agent else each for env, each in enumerate(descriptions)
        ]
        self.grouped = first.grouped
        self.independent = first.independent_rows
        self.counts = tuple(each.rows for each in descriptions)
        self.count = sum(self.counts)
        self.envs = tuple(range(len(descriptions)))
        self.owners = np.repeat(self.envs, self.counts)  # This has the environment of each row.
        self.firsts: list[int] = np.cumsum([0, *self.counts]).tolist()
        # Independent rows count up from their environment's seed, so the next environment's must lie beyond them.
        self.seed_offsets = self.firsts[:-1] if self.independent else list(self.envs)

    def spread(self, values: Sequence[_T]) -> Sequence[_T]:
        """Turn a value for each environment into one for each row."""
        return [values[env] for env in self.owners.tolist()] if self.grouped else values

    def spread_frames(self, frames: Sequence[Any]) -> Sequence[Any]:
        """Do as ``spread`` does, but take apart what an environment has rendered for each of its rows."""
        rows: list[Any] = []
        for frame, count in zip(frames, self.counts, strict=True):
            is_several = self.independent and (isinstance(frame, list | tuple) or np.ndim(frame) == 4)
            rows += list(frame) if is_several and len(frame) == count else [frame] * count
        return rows

    def gather(self, values: Sequence[_T], name: str) -> Sequence[_T]:
        """Turn a value for each row into one for each environment. ``name`` is what an error calls the values."""
        for row, env in enumerate(self.owners.tolist()):
            if not _same(values[row], values[self.firsts[env]]):
                raise BadValueError(
                    f"rows {self.firsts[env]} and {row} both belong to environment {env}, so they cannot have "
                    f"different {name}. Give them the same."
                )
        return [values[row] for row in self.firsts[:-1]]

    def seeds(self, seed: int) -> list[int]:
        """Return the seed of each row, given one for the whole vector."""
        offsets = range(self.count) if self.independent else self.owners.tolist()
        return [seed + offset for offset in offsets]

    def gather_seeds(self, seeds: Sequence[Any]) -> Sequence[Any]:
        """Return each environment's seed, which is that of its first row."""
        if self.independent:
            for row, env in enumerate(self.owners.tolist()):
                first = seeds[self.firsts[env]]
                if seeds[row] != (None if first is None else first + row - self.firsts[env]):
                    raise BadValueError(
                        f"environment {env} is a batch, which takes one seed and counts up from it, so row {row} "
                        f"cannot have the seed {seeds[row]}. Pass one integer."
                    )
        return [seeds[row] for row in self.firsts[:-1]]

    def envs_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the environments that the user's ``env_ids`` stand for."""
        if not self.grouped:
            return rows
        known = rows[(rows >= 0) & (rows < self.count)]
        envs = self.owners[known[np.isin(known, self.firsts)]]
        if [row for env in envs.tolist() for row in range(self.firsts[env], self.firsts[env + 1])] != rows.tolist():
            raise BadValueError(
                f"env_ids must list all rows of an environment together and in order, not {rows.tolist()!r:.80}. "
                f"The environments begin at the rows {self.firsts[:-1]!r:.80}, of {self.count}."
            )
        return envs

    def envs_in_batch(self, batch_size: int) -> int:
        """Return how many environments a first-ready batch of so many rows has."""
        if batch_size > self.count:
            raise BadValueError(f"batch_size is {batch_size}, but there are only {self.count} environments.")
        if batch_size < self.count and (len(set(self.counts)) > 1 or batch_size % self.counts[0]):
            raise BadValueError(
                f"batch_size is {batch_size}, but an environment's rows come together, and they number "
                f"{sorted(set(self.counts))}. Give all the same number of rows, and batch_size a multiple of it."
            )
        return batch_size * len(self.envs) // self.count


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(value, other[key]) for key, value in one.items())
    return one is other or np.array_equal(one, other)


def equal_spaces(one: Space, other: Space) -> bool:
    """Compare two spaces. Each is a copy from a worker, so those that compare by identity are compared by type."""
    return one is other or one == other or (type(one) is type(other) and type(one).__eq__ is object.__eq__)


def _of_any_agent(env: int, description: Description) -> Description:
    """Replace the spaces by agent with the one space that all agents must share to be rows."""
    shared = {}
    for name in ("observation_space", "action_space"):
        (first_agent, first_space), *others = getattr(description, name).items()
        for agent, space in others:
            if not equal_spaces(space, first_space):
                raise BadValueError(
                    f"environment {env}: agent {agent!r} has the {name} {space}, but {first_agent!r} has "
                    f"{first_space}, so they cannot be rows of one batch. Use SafeParallelVecEnv, which keeps agents "
                    "apart by name."
                )
        shared[name] = first_space
    return description._replace(**shared)


def _require_exact_autoreset(env: int, description: Description, wanted: Autoreset) -> None:
    """A row that is stepped together with others cannot wait for its reset, but it can be reset sooner."""
    own = description.autoreset or wanted
    can_reset_sooner = description.resets_some and wanted is not Autoreset.NEXT_STEP and own is not Autoreset.SAME_STEP
    if own is not wanted and not can_reset_sooner:
        raise BadValueError(
            f"environment {env} is a batch whose autoreset mode is {own.name}, which cannot be turned into "
            f"{wanted.name} exactly. Use SafeVectorEnv(..., autoreset_mode=AutoresetMode.{own.name}), or make the "
            f"batch with autoreset_mode=AutoresetMode.{wanted.name}."
        )
