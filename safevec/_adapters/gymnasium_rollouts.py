"""``Rollout``, and how ``SafeVectorEnv.rollout`` fills one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from safevec._adapters.gymnasium_infos import InfoBatcher, InfoPart, Infos, parts_of_step
from safevec._public import Stored, public
from safevec._transport.casting import untensor
from safevec._transport.layout import Layout
from safevec._vector.actions import require_count
from safevec._vector.batch import Batch
from safevec._vector.own_pace import Columns, Index, as_objects


@public
@dataclass(frozen=True, eq=False, repr=False)
class Rollout(Stored):
    """The same number of steps of every environment. Each array has the shape ``[steps, num_envs, ...]``.

    ``observations`` has one step more, since it begins with those on which the first actions were chosen. ``infos`` is
    a list with what ``step`` would have returned at each step. For a nested space there is an array for each part.
    """

    observations: Any
    actions: Any
    rewards: Any
    terminated: Any
    truncated: Any
    infos: list[dict[str, Any]]

    def __repr__(self) -> str:
        steps, count = self.terminated.shape
        return f"Rollout({steps} steps of {count} environments)"


class KeptStep(NamedTuple):
    """One step of all rows, with the names that a ``Batch`` has for these."""

    count: int  # type: ignore[assignment]
    rows: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    from_reset: np.ndarray


class RolloutBuilder:
    """Asks the policy, and keeps the actions and the results, in whatever order they come.

    ``to_columns`` takes Gymnasium's batch of actions apart, and ``for_policy`` moves observations to the device.
    """

    def __init__(
        self,
        policy: Callable[[Any, Index], Any],
        steps: int,
        count: int,
        layouts: tuple[Layout, Layout],
        same_step: bool,
        to_columns: Callable[[Any], Any],
        for_policy: Callable[[Any], Any],
    ) -> None:
        self._policy = policy
        self._length = steps
        self._rows = np.arange(count)
        self._observation_layout, self._action_layout = layouts
        self._same_step = same_step
        self._to_columns = to_columns
        self._for_policy = for_policy
        self._observations = Columns(steps + 1, count)
        # These stay in their order of arrival until the end. Between two steps the processor's caches are cold, and
        # sorting them there takes three times as long.
        self._actions: list[tuple[Index, list[np.ndarray]]] = []
        self._outcomes: list[tuple[Index, list[np.ndarray]]] = []
        self._infos: list[tuple[Index, list[InfoPart]]] = []

    def begin(self, observations: Any) -> None:
        """Keep the observations that the rollout starts from."""
        self._keep_observations((0, self._rows), observations)

    def _keep_observations(self, index: Any, observations: Any) -> None:
        layout = self._observation_layout
        parts = zip(layout.leaves, layout.split(observations, "observations"), strict=True)
        self._observations.put(index, [as_objects(part) if leaf.shape is None else part for leaf, part in parts])

    def act(self, index: Index) -> Any:
        """Ask the policy for the actions of some rows."""
        layout = self._observation_layout
        parts = zip(layout.leaves, self._observations.arrays, strict=True)
        observations = layout.join([tuple(part[index]) if leaf.shape is None else part[index] for leaf, part in parts])
        steps, rows = index
        actions = self._policy(self._for_policy(observations), (steps.copy(), rows.copy()))
        columns = self._to_columns(actions)
        self._keep_actions(index, columns if self._action_layout.nested else [columns])
        return columns

    def _keep_actions(self, index: Index, columns: Sequence[Any]) -> None:
        count = len(index[1])
        batches = []
        for leaf, column in zip(self._action_layout.leaves, map(untensor, columns), strict=True):
            require_count(column, count, leaf.name("the policy's actions"))
            if leaf.shape is None:
                batches.append(as_objects(column))
            else:  # This is a copy, since the policy may use its array again.
                batches.append(np.array(column if isinstance(column, np.ndarray) else list(map(untensor, column))))
        self._actions.append((index, batches))

    def keep(self, observations: Any, batch: Batch, index: Index) -> None:
        """Keep the results of some rows."""
        steps, rows = index
        self._keep_observations((steps + 1, rows), observations)
        outcomes = batch.rewards, batch.terminated, batch.truncated, batch.from_reset
        self._outcomes.append((index, [each.copy() for each in outcomes]))
        self._infos.append((index, [part.copied() for part in parts_of_step(batch, self._same_step)]))

    def steps(self) -> Iterator[tuple[KeptStep, Infos]]:
        """Yield each step of the finished rollout, with its infos as Gymnasium batches them."""
        parts_by_step: list[list[InfoPart]] = [[] for _ in range(self._length)]
        for (steps, rows), parts in self._infos:
            for part in parts:
                steps_of_part = steps.take(part.positions)
                for step in set(steps_of_part.tolist()):
                    parts_by_step[step].append(part.chosen(steps_of_part == step, rows))
        batcher = InfoBatcher(len(self._rows))
        for parts, *outcomes in zip(parts_by_step, *self._in_order(self._outcomes), strict=True):
            yield KeptStep(len(self._rows), self._rows, *outcomes), batcher.join(parts)

    def observations(self) -> Any:
        """Return the observations of the finished rollout."""
        return self._observation_layout.join(self._observations.arrays)

    def actions(self) -> Any:
        """Return the actions of the finished rollout."""
        return self._action_layout.join(self._in_order(self._actions))

    def _in_order(self, arrivals: list[tuple[Index, list[np.ndarray]]]) -> list[np.ndarray]:
        columns = Columns(self._length, len(self._rows))
        for index, batches in arrivals:
            columns.put(index, batches)
        return columns.arrays
