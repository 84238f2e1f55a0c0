"""What follows from the episodes that a worker finishes: an environment proves stable, or is due for recycling."""

import time
from collections.abc import Collection, Iterable

from safevec._transport.messages import Build, Stable
from safevec._worker.parent import Outbox

STABLE_STEPS = 10_000
_PAUSE_PER_MEASUREMENT = 20  # Measuring memory is slow, and may take a twentieth of the time at most.


class Stability:
    """Tells the trainer when an environment that had crashed runs well again, which clears its crashes in a row.

    A few steps are no proof. If every episode crashed half-way, ``evaluate_policy`` would otherwise never return.
    """

    def __init__(self, outbox: Outbox, build: Build, resumed: Collection[int] = ()) -> None:
        self.unproven = {local_index for local_index, each in enumerate(build.identities) if each.restarts}
        self._resumed = self.unproven.intersection(resumed)
        self._outbox = outbox
        self._envs = build.envs
        self._steps_left = STABLE_STEPS * len(build.envs)

    def note_episode(self, local_index: int) -> None:
        """A finished episode is proof."""
        if local_index in self.unproven:
            self._declare_stable([local_index])

    def note_answers(self, local_indices: Collection[int]) -> None:
        """So is getting past the request that crashed, for an episode that was resumed, and so is a long calm."""
        self._declare_stable(self._resumed.intersection(local_indices))
        self._steps_left -= len(local_indices)
        if self._steps_left <= 0:
            self._declare_stable(list(self.unproven))

    def _declare_stable(self, local_indices: Iterable[int]) -> None:
        for local_index in local_indices:
            self.unproven.remove(local_index)
            self._resumed.discard(local_index)
            self._outbox.send(Stable(self._envs[local_index]))


class Recycler:
    """Says when a worker should make way for a fresh one, by ``recycle_after`` and ``max_memory``.

    ``episodes_at_once`` is how many episodes run side by side in the worker. ``tree_root`` is the process whose
    descendants count towards its memory.
    """

    def __init__(self, build: Build, episodes_at_once: int, tree_root: int) -> None:
        self._episodes_left = float("inf")
        if build.recycle_after is not None:
            finished = sum(identity.episodes_towards_recycling for identity in build.identities)
            self._episodes_left = build.recycle_after * episodes_at_once - finished
        self.is_due = self._episodes_left <= 0
        self._max_memory = build.max_memory
        self._tree_root = tree_root
        self._next_measurement = 0.0

    def note_episodes(self, count: int) -> None:
        """Count finished episodes, and update ``is_due``."""
        self._episodes_left -= count
        if self._episodes_left <= 0 or (self._max_memory is not None and self._uses_more_than(self._max_memory)):
            self.is_due = True

    def _uses_more_than(self, most_bytes: int) -> bool:
        from safevec._system.process.tree import resident_bytes

        began = time.monotonic()
        if began < self._next_measurement:
            return False
        used = resident_bytes(self._tree_root)
        self._next_measurement = began + _PAUSE_PER_MEASUREMENT * (time.monotonic() - began)
        return used > most_bytes
