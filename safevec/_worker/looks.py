"""Looks into a running worker for things that deserve a warning, so rarely that it costs a long run nothing."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from safevec._worker.loop import Serve


class Looks:
    """Calls some functions after 1, 2, 4, 8 steps and so on, and at the close, and others after as many calls."""

    def __init__(self) -> None:
        self._looks: list[Callable[[], None]] = []
        self._after_calls: list[Callable[[], None]] = []
        self._calls = 0

    def add(self, look: Callable[[], None]) -> None:
        """Call this function too."""
        self._looks.append(look)

    def add_after_calls(self, look: Callable[[], None]) -> None:
        """Call this function after calls."""
        self._after_calls.append(look)

    def around(self, step: Serve) -> Serve:
        """Return a function that serves steps as this one does, and looks now and then."""
        steps = 0
        next_look = 1

        def step_and_look(request: int, local_indices: Sequence[int]) -> None:
            nonlocal steps, next_look
            step(request, local_indices)
            steps += 1
            if steps == next_look:
                next_look *= 2
                self.look()

        return step_and_look

    def after_call(self) -> None:
        """Count a call with arguments on one environment."""
        self._calls += 1
        if self._calls.bit_count() == 1:
            _call_each(self._after_calls)

    def look(self) -> None:
        """Look now."""
        _call_each(self._looks)

    def release(self) -> None:
        """Let go of the functions, so that a file which they can reach is closed with its environment."""
        self._looks.clear()
        self._after_calls.clear()


def _call_each(looks: list[Callable[[], None]]) -> None:
    """An environment that cannot be looked into must still run, so every error is passed over."""
    for look in looks:
        with suppress(Exception):
            look()
