"""Runs once in a successor, and decides what the learner sees of each episode that the predecessor left.

All that it needs lies in the table: the last good result, and the last step of an episode that had really ended when
the predecessor died. There are four cases:

    the episode was resumed         nothing is shown, and it goes on
    it had really ended             the next step gives its real last step
    it was due for a reset anyway   the next step is that reset
    otherwise                       the next step is *invented*: a truncation at the last good observation
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from safevec._transport.messages import ABSENT, ALIVE, CRASH_MARKER, Autoreset, Build, StepPlan
from safevec._transport.requests import Counters, slot_of
from safevec._transport.table import REWARDS
from safevec._worker.drivers.rows import Info, Outcome, OwnRows, Row
from safevec._worker.stepping.episodes import ServedEpisodes
from safevec._worker.stepping.neutral_values import dict_like, neutral
from safevec._worker.stepping.stepper import Stepper


class Succession(NamedTuple):
    """What replays and checkpoints have done to a successor's environments, by local index."""

    resumed: Collection[int] = ()
    already_reset: Collection[int] = ()  # These are the resumed ones, but for any that had never been reset.
    loaded_results: Mapping[int, list[tuple[Any, float, int, Info]]] = {}  # These are the arguments of ``Row.write``.


class Takeover:
    """Sets a successor's stepper to go on from where its predecessor stopped."""

    def __init__(self, build: Build, plan: StepPlan, rows: OwnRows, stepper: Stepper, episodes: ServedEpisodes) -> None:
        self._build = build
        self._rows = rows
        self._stepper = stepper
        self._episodes = episodes
        self._next_step = plan.autoreset is Autoreset.NEXT_STEP
        self._crash_reward = plan.crash_reward if build.after_crash else 0.0

    def run(self, counters: Counters, succession: Succession, ends_own_episodes: bool) -> None:
        """Take over every environment."""
        for local_index, env in enumerate(self._build.envs):
            rows = self._rows.by_env[local_index]
            good_slot = slot_of(counters.answered.item(env))
            if local_index in succession.loaded_results:
                for row, result in zip(rows, succession.loaded_results[local_index], strict=True):
                    row.write(good_slot, *result)
                self._rows.table.crashed[env] = 0
            if local_index not in succession.resumed:
                has_ended = counters.is_in_flight(env) and self._rows.table.ended[env] == counters.asked[env]
                self._revive(local_index, good_slot, has_ended)
            elif self._next_step and not ends_own_episodes and rows[0].is_done(good_slot):
                self._stepper.reset_at_next_step(local_index)

    def _revive(self, local_index: int, good_slot: int, has_ended: bool) -> None:
        rows = self._rows.by_env[local_index]
        was_ever_reset = rows[0].was_written(good_slot)
        was_due_for_reset = self._next_step and all(row.is_done(good_slot) for row in rows)
        if was_ever_reset and not has_ended and not was_due_for_reset:
            self.truncate(local_index, good_slot)
            return
        self._episodes.revive(local_index, self._build.identities[local_index].seed, was_ever_reset)
        if has_ended:
            self._stepper.end_at_next_step(local_index, [_real_last_step(row, self._build.after_crash) for row in rows])
        else:
            self._stepper.reset_at_next_step(local_index)

    def truncate(self, local_index: int, good_slot: int) -> None:
        """Have the environment's next step be an invented one."""
        rows = self._rows.by_env[local_index]
        last_step = [_invented_last_step(row, good_slot, self._crash_reward, alone=len(rows) == 1) for row in rows]
        self._episodes.revive(local_index, self._build.identities[local_index].seed, was_ever_reset=True)
        self._stepper.end_at_next_step(local_index, last_step)


def _real_last_step(row: Row, crashed: bool) -> Outcome:
    outcome = row.read_final()
    return outcome._replace(info=_with_crash_marker(outcome.info)) if crashed else outcome


def _invented_last_step(row: Row, good_slot: int, reward: float, alone: bool) -> Outcome:
    good = row.read(good_slot)
    info = _without_outcome(keys_so_far(row, good_slot))
    if ABSENT in good.info or row.agent_has_left(good_slot):
        info[ABSENT] = True
        reward = 0.0
    elif not alone and row.is_from_step(good_slot) and row.is_done(good_slot):  # The row was waiting for its reset.
        reward = 0.0
    if isinstance(good.observation, dict) and ALIVE in good.observation:
        _mark_absent_agents(info, good.observation)
    return Outcome(good.observation, reward, False, True, _with_crash_marker(info))


def _with_crash_marker(info: Info) -> Info:
    return dict_like(info, {**info, CRASH_MARKER: True})


def keys_so_far(row: Row, good_slot: int) -> Info:
    """Return an info with every key that a learner may read from a last step.

    ``VecMonitor`` and HER read keys that only last steps have, so those of an earlier episode are included. They get
    neutral values, or else that episode's success would be counted twice.
    """
    latest = row.info(good_slot)  # Before an episode's first step, this is its reset's.
    is_last_step = row.is_done(good_slot) or row.agent_has_left(good_slot)
    if is_last_step and row.is_from_step(good_slot):  # The learner has counted that step already.
        latest = neutral(latest)
    info = _merged(row.final_info(), latest)
    info.pop(CRASH_MARKER, None)
    return info


def _merged(earlier: Info, latest: Info) -> Info:
    merged = {key: neutral(value) for key, value in earlier.items()}
    for key, value in latest.items():
        both_are_dicts = isinstance(value, dict) and isinstance(earlier.get(key), dict)
        merged[key] = _merged(earlier[key], value) if both_are_dicts else value
    return dict_like(latest or earlier, merged)


def _without_outcome(info: Info) -> Info:
    """Drop, at any depth, what would make a learner count the cut episode as finished or as a success."""
    kept: Info = {}
    for key, value in info.items():
        if key == "is_success":
            kept[key] = False
        elif key not in ("episode", REWARDS, ABSENT):
            kept[key] = _without_outcome(value) if isinstance(value, dict) else value
    return dict_like(info, kept)


def _mark_absent_agents(info: Info, observation: dict[Any, Any]) -> None:
    """Mark those agents of a row with agents by name that no longer act."""
    agents = [agent for agent in observation if agent != ALIVE]
    for agent, is_alive in zip(agents, observation[ALIVE], strict=True):
        if not is_alive:
            info[agent] = {**neutral(info.get(agent, {})), ABSENT: True}
