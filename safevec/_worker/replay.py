"""Brings a successor's environments back to where the learner left them."""

import time
from contextlib import closing
from functools import partial

from safevec._system.status import CLOSING, PHASE, POSITION, TICKS
from safevec._transport.messages import Build, MonitorSizes, NotResumed, Phase, StepPlan
from safevec._transport.recording import CALL, Recording, Start
from safevec._worker import generators, outputs
from safevec._worker.environments import Environments
from safevec._worker.nans import Nans
from safevec._worker.parent import Leaving, Parent
from safevec._worker.player import Player

_SHARE_BEFORE_FORECAST = 0.2  # of the time limit


def replay_all(environments: Environments, parent: Parent, build: Build, plan: StepPlan) -> list[NotResumed]:
    """Oldest episode first, so that the global generators end as the latest reset left them."""
    recordings = {position: each.recording for position, each in enumerate(build.identities) if each.recording}
    failures = []
    for position, recording in sorted(recordings.items(), key=lambda each: each[1].began_at):
        if recording.start is None:
            continue
        status, index, env = environments.status, environments.indices[position], environments.envs[position]
        status[POSITION], status[TICKS], status[PHASE] = position, 0, Phase.REPLAY
        start, before = Start.read(recording.start), generators.save_globals()
        note_seed, nans = partial(environments.note_seed, position), Nans("ignore", parent.warn_once)
        sizes = start.monitor_sizes if recording.began_at else build.identities[position].monitor_sizes_at_load
        if sizes is None:  # the episode began in another run, with other files
            parent.send(MonitorSizes(index, sizes := outputs.monitor_sizes(env)))
        with (
            closing(Player(env, index, plan.for_one(index), parent, note_seed, nans)) as player,
            outputs.counting_nothing_twice(env, sizes),
            outputs.sparing_videos(env),
        ):
            player.begin(start)
            if failure := _play(player, recording, environments, build.replay_seconds):
                failures.append(NotResumed(index, *failure))
                outputs.silence(env)
        if generators.save_globals() == start.global_generators:  # it drew none, so they are a neighbour's
            generators.restore_globals(before)
    return failures


def _play(player: Player, recording: Recording, environments: Environments, limit: float) -> tuple[str, bool] | None:
    """Gives why it failed, and whether that was for a difference."""
    status, began, steps = environments.status, time.monotonic(), recording.steps
    if recording.first and not player.shows(recording.first, of_rewards_too=True):
        return "its replay differs at the reset", True
    for event in recording.events:
        if status[CLOSING]:
            raise Leaving
        done, spent = status[TICKS], time.monotonic() - began
        if spent > limit or (spent > _SHARE_BEFORE_FORECAST * limit and done > 2 and spent * steps > limit * done):
            return f"its replay of {steps} steps would take longer than start_timeout, {limit:g} s", False
        status[TICKS] += event[0] != CALL
        if difference := player.play(event):
            return f"its replay differs at step {status[TICKS]}: {difference}", True
    return None if player.shows(recording.last) else (f"its replay differs by step {steps}, in the observation", True)
