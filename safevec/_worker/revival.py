"""A rebuilt environment, until the learner has seen the old episode end and a new one begin.

All that it needs of its predecessor lies in the table: the last good result, and the last step of an episode that had
really ended when the worker died.
"""

from collections.abc import Callable

from safevec._transport.messages import ABSENT, CRASH_MARKER
from safevec._transport.table import REWARDS
from safevec._worker.rows import Beginning, Info, Outcome, Row


class Revived:
    """Stands in for the environment once, so that a crash follows each autoreset mode's ordinary rules.

    With no ``last_step`` to show, the predecessor was due for a reset.
    """

    def __init__(
        self,
        reset: Callable[..., Beginning],
        rows: list[Row],
        seed: int | None,
        last_step: list[Outcome],
        ever_reset: bool,
    ) -> None:
        self.seed, self.ever_reset = seed, ever_reset
        self._reset, self._rows, self._last_step = reset, rows, last_step
        self._beginning: Beginning | None = None

    def step(self, slot: int) -> list[Outcome]:
        """The action was meant for the old episode, and is dropped."""
        for row, outcome in zip(self._rows, self._last_step, strict=True):
            row.write_step(slot, outcome)
        return self._last_step

    def begin(self) -> Beginning:
        """The first reset. A call such as ``render`` may need it before the learner does."""
        if self._beginning is None:
            self._beginning = self._reset(seed=self.seed)
        return self._beginning

    def begin_again(self) -> None:
        """A call has changed the environment, and the next episode must start from that."""
        self._beginning = None


def real_last_step(row: Row, crashed: bool) -> Outcome:
    outcome = row.read_final()
    return outcome._replace(info={**outcome.info, CRASH_MARKER: True}) if crashed else outcome


def invented_last_step(row: Row, good_slot: int, reward: float, alone: bool) -> Outcome:
    good = row.read(good_slot)
    info = keys_so_far(row, good_slot) or good.info
    for key in ("episode", REWARDS, ABSENT):
        info.pop(key, None)
    if ABSENT in good.info:
        info[ABSENT], reward = True, 0.0
    elif not alone and row.is_from_step(good_slot) and row.is_done(good_slot):  # it was waiting for its reset
        reward = 0.0
    if "is_success" in info:
        info["is_success"] = False
    return Outcome(good.observation, reward, False, True, {**info, CRASH_MARKER: True})


def keys_so_far(row: Row, good_slot: int) -> Info:
    """Learners read keys from every last step, some of which only a last step has."""
    info = {**row.final_info(), **(row.info(good_slot) if row.is_from_step(good_slot) else {})}
    info.pop(CRASH_MARKER, None)
    return info
