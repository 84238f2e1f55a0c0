"""Polling, for what gives no sign of itself."""

import time
from collections.abc import Callable


def wait_until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    pause = 0.0002
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(1.2 * pause, 0.02)
