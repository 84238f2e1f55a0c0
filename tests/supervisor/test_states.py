"""A worker's life, as a table."""

import itertools

import pytest

from safevec._supervisor.states import SECONDS, TABLE, Effect, Event, State, transition

WITH_A_PROCESS = set(State) - {State.WAITING, State.DEAD}
RUNNING = {State.STARTING, State.BUILDING, State.READY}


def follow(state, events):
    effects = []
    for event in events.split():
        state, more = transition(state, Event[event])
        effects += more
    return state.name, " ".join(effect.name for effect in effects)


@pytest.mark.parametrize(
    ("start", "events", "end", "effects"),
    [
        ("DEAD", "RESTART DUE LAUNCHED BUILD_BEGAN BUILT", "READY", "LAUNCH"),
        ("READY", "DIED", "DEAD", "BLAME REAP"),
        ("WAITING", "DUE DIED", "DEAD", "LAUNCH BLAME REAP"),
        ("READY", "RAISED CLOSE_BEGAN CLOSED DIED", "DEAD", "BLAME ASK_TO_CLOSE REAP"),
        ("READY", "RAISED DUE DUE DUE", "DEAD", "BLAME ASK_TO_CLOSE TERMINATE KILL REAP"),
        ("BUILDING", "HUNG DIED", "DEAD", "BLAME ABORT REAP"),
        ("READY", "HUNG DUE DIED", "DEAD", "BLAME ABORT KILL REAP"),
        ("READY", "HUNG CLOSE_BEGAN DUE DIED", "DEAD", "BLAME ABORT KILL REAP"),
        ("READY", "RETIRED CLOSE_BEGAN CLOSED DIED", "DEAD", "BLAME_CLOSE REAP"),
        ("READY", "CLOSE CLOSED DUE DIED", "DEAD", "ASK_TO_CLOSE BLAME_CLOSE WARN_OF_SLOW_EXIT TERMINATE REAP"),
        ("READY", "CLOSE CLOSED TIDIED DUE DIED", "DEAD", "ASK_TO_CLOSE BLAME_CLOSE TERMINATE REAP"),
        ("READY", "CLOSE DIED", "DEAD", "ASK_TO_CLOSE BLAME_CLOSE REAP"),
        ("READY", "CLOSE DUE DIED", "DEAD", "ASK_TO_CLOSE WARN_OF_SLOW_CLOSE TERMINATE REAP"),
        ("READY", "CLOSE_WHILE_BUSY DUE DIED", "DEAD", "ASK_TO_CLOSE TERMINATE REAP"),
        ("READY", "CLOSE_WHILE_BUSY RETIRED CLOSE_BEGAN", "CLOSING", "ASK_TO_CLOSE"),
        ("BUILDING", "CLOSE BUILT CLOSE_BEGAN", "CLOSING", "ASK_TO_CLOSE"),
        ("READY", "RETIRED CLOSE", "CLOSING", "HURRY"),
        ("STARTING", "CLOSE BUILD_BEGAN DIED", "DEAD", "KILL REAP"),
        ("WAITING", "CLOSE DUE", "DEAD", ""),
        ("READY", "DISMISS RAISED DIED", "DEAD", "KILL REAP"),
    ],
)
def test_a_life(start, events, end, effects):
    assert follow(State[start], events) == (end, effects)


@pytest.mark.parametrize("state", sorted(WITH_A_PROCESS, key=str))
def test_every_process_is_reaped_once_even_if_it_never_answers(state):
    assert transition(state, Event.DIED)[0] is State.DEAD
    for events in ("DIED DIED DUE", "CLOSE DUE DUE DUE DUE DUE", "CLOSE_WHILE_BUSY DUE DUE DUE DUE DUE"):
        end, effects = follow(state, events)
        assert end == "DEAD" and effects.split().count("REAP") == 1


def test_every_end_has_a_deadline():
    assert WITH_A_PROCESS - RUNNING - {State.CLOSING} == SECONDS.keys()  # close_timeout bounds CLOSING


def test_a_worker_that_is_ending_never_runs_again_and_is_blamed_once():
    for state, event in itertools.product(WITH_A_PROCESS - RUNNING, Event):
        then, effects = transition(state, event)
        assert then not in RUNNING | {State.WAITING}
        assert Effect.BLAME not in effects or state is State.FINISHING


def test_every_state_event_and_effect_is_used():
    assert {then for then, _ in TABLE.values()} == set(State) and {event for _, event in TABLE} == set(Event)
    assert {effect for _, effects in TABLE.values() for effect in effects} == set(Effect)
