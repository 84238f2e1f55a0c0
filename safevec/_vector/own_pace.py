"""Has every environment make the same number of steps, each at its own pace. It is a loop over first-ready batches."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from safevec._errors import MisuseError
from safevec._transport.requests import FIRST_READY, STEP
from safevec._transport.table import Table
from safevec._vector.batch import Batch
from safevec._vector.first_ready import FirstReady
from safevec._vector.requester import NO_TICKET
from safevec._vector.steps import ALL, Steps

Index = tuple[np.ndarray, np.ndarray]  # This has a step and a row for each result.
# This takes some results and their index, and keeps them.
Keep = Callable[[Any, Batch, Index], None]
# This takes the index of some rows' next step, and returns their actions as ``Steps`` takes them.
Act = Callable[[Index], Any]


class OwnPace:
    """Runs rollouts. One that is cut short needs no cleaning up, since the next call waits for what is in flight."""

    def __init__(self, steps: Steps, first_ready: FirstReady, table: Table) -> None:
        self._steps = steps
        self._first_ready = first_ready
        self._table = table
        self._envs = np.arange(len(table.plan.rows))
        self._rows = np.arange(table.rows)

    def current_observations(self) -> Any:
        """Wait for any abandoned step, and return the observation of every row."""
        self._steps.drop_all()
        return self._steps.results(self._envs)[0]

    def run(self, length: int, act: Act, keep: Keep) -> Iterator[int]:
        """Make ``length`` steps of each environment, and yield each step's number once all have made it.

        Nothing may be in flight. While the caller handles a step, the environments that have an action go on.
        """
        steps = self._steps
        count = len(self._envs)
        taken = np.zeros(count, np.int64)
        self._act_and_ask(act, self._envs, taken, steps.step_or_show_crash(self._envs))
        whole_steps = 0
        patience = 0.0
        while whole_steps < length:
            ready = self._first_ready.wait_for_any(patience)
            began = time.perf_counter()
            keep(*steps.results(ready), self._index(ready, taken))
            steps.collect(NO_TICKET, ready)
            taken[ready] += 1
            counts = taken.tolist()  # numpy's own minimum and maximum take several times as long here.
            if max(counts) == length:
                ready = self._envs[ready][taken[ready] < length]
            if ready is ALL or len(ready):
                self._act_and_ask(act, ready, taken, STEP)
            # A turn of this loop costs about the same for any number of environments. So it pays to wait about as long
            # as a turn takes, in case more get ready meanwhile.
            patience = time.perf_counter() - began
            if (fewest := min(counts)) > whole_steps:
                requests = steps.latest_requests()
                yield from range(whole_steps, fewest)
                self._require_untouched(requests)
                whole_steps = fewest

    def _act_and_ask(self, act: Act, envs: Any, taken: np.ndarray, operations: Any) -> None:
        requests = self._steps.latest_requests()
        actions = act(self._index(envs, taken))
        self._require_untouched(requests)
        self._steps.write_actions(actions, envs)
        self._steps.ask(NO_TICKET, envs, operations | FIRST_READY)

    def _require_untouched(self, requests_before: bytes) -> None:
        if self._steps.latest_requests() != requests_before:
            raise MisuseError(
                "the environments were stepped or reset in the middle of a rollout, by the policy or a callback. "
                "Do that between two rollouts, and give an evaluation environments of its own."
            )

    def _index(self, envs: Any, taken: np.ndarray) -> Index:
        rows = self._rows if envs is ALL else self._table.rows_of(envs)
        return taken.take(self._table.owners.take(rows)), rows


class Columns:
    """Some arrays with the shape ``[steps, rows, ...]``. Each gets its dtype from the first values put into it."""

    def __init__(self, steps: int, rows: int) -> None:
        self.arrays: list[np.ndarray] = []
        self._shape = steps, rows

    def put(self, index: Any, batches: Sequence[np.ndarray]) -> None:
        """Write one batch of values into each array. An array that cannot hold them gets a wider dtype."""
        if not self.arrays:
            self.arrays = [np.empty((*self._shape, *batch.shape[1:]), batch.dtype) for batch in batches]
        for number, batch in enumerate(batches):
            array = self.arrays[number]
            if batch.dtype != array.dtype and not np.can_cast(batch.dtype, array.dtype):
                with np.errstate(invalid="ignore"):  # Most of the array has not been written yet.
                    array = self.arrays[number] = array.astype(np.result_type(array, batch))
            array[index] = batch


def as_objects(values: Sequence[Any]) -> np.ndarray:
    """Return an array with one Python object for each value, whatever those are."""
    return np.fromiter(values, object, len(values))
