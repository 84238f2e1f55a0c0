import pytest
from hypothesis import given
from hypothesis import strategies as st

from safevec._supervisor.policy import Cause, Crash, derive_seed, next_port_search, pause_before_restart
from safevec._transport.messages import Phase


@pytest.mark.parametrize(
    ("cause", "phase", "ever_built", "served", "pauses"),
    [
        (Cause.SIGNAL, Phase.STEP, True, True, [0, 0, 0, 0, 0]),
        (Cause.EXCEPTION, Phase.BUILD, True, False, [0, 1, 3, 9, 27]),
        (Cause.EXCEPTION, Phase.BUILD, False, False, [0, 1, 3, 9, 27]),
        (Cause.SIGNAL, Phase.BUILD, True, False, [0, 1, 3, 9, 27]),
        (Cause.SIGNAL, Phase.BUILD, False, False, [0, 0, 0, 0, 0]),
        (Cause.TIMEOUT, Phase.BUILD, True, False, [0, 0, 0, 0, 0]),
        (Cause.EXCEPTION, Phase.AUTORESET, True, False, [0, 1, 3, 9, 27]),
        (Cause.EXCEPTION, Phase.AUTORESET, True, True, [0, 0, 0, 0, 0]),
    ],
)
def test_only_an_outage_is_waited_out(cause, phase, ever_built, served, pauses):
    times = [pause_before_restart(Crash(cause, phase, count, ever_built, served), 5) for count in range(1, 7)]
    assert times == [*pauses, None]


def test_pauses_have_a_ceiling_and_zero_restarts_means_none():
    assert pause_before_restart(Crash(Cause.EXCEPTION, Phase.BUILD, 5000, True, False), 10_000) == 30
    assert pause_before_restart(Crash(Cause.SIGNAL, Phase.STEP, 1, True, True), 0) is None


@given(st.integers(0, 2**64), st.integers(0, 2000), st.integers(1, 2000))
def test_a_seed_follows_from_all_three_inputs_and_fits_31_bits(base, index, life):
    seeds = [
        derive_seed(*inputs)
        for inputs in [(base, index, life), (base + 1, index, life), (base, index + 1, life), (base, index, life + 1)]
    ]
    assert len(set(seeds)) == 4 and all(0 <= seed < 2**31 for seed in seeds)


@pytest.mark.parametrize(
    ("after", "base", "first_spare", "expected"),
    [(0, 5005, 5013, 5013), (5020, 5005, 5013, 5021), (15013, 5005, 5013, 5005), (65535, 65000, 65008, 65000)],
)
def test_ports_advance_and_wrap(after, base, first_spare, expected):
    assert next_port_search(after, base, first_spare, 1) == expected
