"""An episode's recovery, as a table."""

import itertools

import pytest

from safevec._replay.recovery import TABLE, Effect, Event, State, transition


def follow(state, events):
    effects = []
    for event in events.split():
        state, more = transition(state, Event[event])
        effects += more
    return state.name, " ".join(effect.name for effect in effects)


@pytest.mark.parametrize(
    ("events", "end", "effects"),
    [
        ("INTERRUPTED REPLAYED", "RESUMED", ""),
        ("INTERRUPTED REPLAYED GOT_PAST", "RUNNING", "FORGET_ATTEMPTS"),
        ("INTERRUPTED REPLAYED INTERRUPTED", "REPLAYING", ""),
        ("INTERRUPTED GOT_PAST", "REPLAYING", ""),
        ("INTERRUPTED GIVEN_UP REPLAYED", "TRUNCATED", "FORGET_EPISODE FORGET_ATTEMPTS"),
        ("GIVEN_UP GIVEN_UP INTERRUPTED NEW_EPISODE", "RUNNING", "FORGET_EPISODE FORGET_ATTEMPTS"),
        ("LOAD INTERRUPTED REPLAYED", "LOADING", "FORGET_ATTEMPTS"),
        ("LOAD LOAD_ANSWERED", "RUNNING", "FORGET_ATTEMPTS FORGET_CHECKPOINT FORGET_ATTEMPTS"),
        (
            "LOAD GIVEN_UP GIVEN_UP LOAD_ANSWERED",
            "TRUNCATED",
            "FORGET_ATTEMPTS FORGET_EPISODE FORGET_ATTEMPTS WARN_OF_CHECKPOINT FORGET_CHECKPOINT",
        ),
    ],
)
def test_a_history(events, end, effects):
    assert follow(State.RUNNING, events) == (end, effects)


def test_an_episode_that_is_given_up_never_goes_on():
    for state, event in itertools.product((State.TRUNCATED, State.LOADING_TRUNCATED), Event):
        then, _ = transition(state, event)
        assert then in (State.TRUNCATED, State.LOADING_TRUNCATED) or event in (Event.NEW_EPISODE, Event.LOAD)


def test_only_a_replay_that_matched_leads_to_a_resume():
    assert [key for key, (then, _) in TABLE.items() if then is State.RESUMED] == [(State.REPLAYING, Event.REPLAYED)]


def test_every_state_event_and_effect_is_used():
    assert {then for then, _ in TABLE.values()} == set(State)
    assert {event for _, event in TABLE} == set(Event)
    assert {effect for _, effects in TABLE.values() for effect in effects} == set(Effect)
