"""Holding signals back leaves no trace."""

import faulthandler
import os
import signal
import threading

import pytest

from safevec._system.interrupts import signals_held


@pytest.mark.posix
def test_every_handler_runs_at_the_end_and_a_native_one_stays(tmp_path):
    calls = []
    before = signal.signal(signal.SIGUSR1, lambda *_: 1 / 0), signal.signal(signal.SIGUSR2, lambda *_: calls.append(2))
    try:
        with open(tmp_path / "stacks", "w") as stacks:
            faulthandler.register(signal.SIGUSR2, stacks, chain=True)
            with pytest.raises(ZeroDivisionError), signals_held():
                signal.raise_signal(signal.SIGUSR1), signal.raise_signal(signal.SIGUSR2)
                calls.append(1)
            signal.raise_signal(signal.SIGUSR2)
            faulthandler.unregister(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR1, before[0]), signal.signal(signal.SIGUSR2, before[1])
    assert calls == [1, 2, 2] and (tmp_path / "stacks").read_text().count("Current thread") == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.posix
def test_a_fork_from_another_thread_is_not_held():
    statuses = []

    def fork():
        if (child := os.fork()) == 0:
            os._exit(signal.getsignal(signal.SIGUSR1) is not print)
        statuses.append(os.waitpid(child, 0)[1])

    before = signal.signal(signal.SIGUSR1, print)
    with signals_held():
        thread = threading.Thread(target=fork)
        thread.start(), thread.join()
    signal.signal(signal.SIGUSR1, before)
    assert statuses == [0]
