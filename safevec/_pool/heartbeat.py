"""Shows the trainer that a long task is alive, and stops a task that is cancelled, at each step and reset.

So ``step_timeout`` bounds one step of a Gymnasium environment, however long the task. Any other object gives no such
sign, and there it bounds the whole task.
"""

import time
from typing import Any

from safevec._system.process.status import CLOSING, PHASE, REQUEST, TICKS
from safevec._transport.messages import Phase
from safevec._transport.requests import CANCELLED
from safevec._transport.tallies import Tally
from safevec._worker.environments import StandIn

TASK, _RESET, _CLOSE = int(Phase.TASK), int(Phase.RESET), int(Phase.CLOSE)


class Cancelled(BaseException):
    """Ends a task that the trainer no longer wants.

    It is no ``Exception``, so that the user's code does not catch it.
    """


class Heartbeat:
    """``status`` is the worker's status page, and ``control`` is ``Requests.control``."""

    def __init__(self, status: Any, control: Any, tally: Tally) -> None:
        self._status = status
        self._control = control
        self._tally = tally
        self._is_timing = False

    def beat(self, phase: int) -> None:
        """Say what the worker does next, or raise ``Cancelled``."""
        status = self._status
        if status[PHASE] == _CLOSE:  # The environment's own close may step or reset it.
            return
        if status[REQUEST] < self._control[CANCELLED] or status[CLOSING]:
            raise Cancelled
        status[TICKS] += 1
        status[PHASE] = phase

    def call(self, method: Any, phase: int, args: Any, kwargs: Any) -> Any:
        """Call ``step`` or ``reset`` between two beats, and add it to the tally."""
        self.beat(phase)
        # If a call is being timed, a wrapper has made this one, and is counted already.
        result = method(*args, **kwargs) if self._is_timing else self._timed(method, phase, args, kwargs)
        self.beat(TASK)
        return result

    def _timed(self, method: Any, phase: int, args: Any, kwargs: Any) -> Any:
        began = time.perf_counter()
        self._is_timing = True
        try:
            result = method(*args, **kwargs)
        finally:
            self._is_timing = False
        if phase == _RESET:
            self._tally.add_reset(0, time.perf_counter() - began)
        else:
            self._tally.add_step_time(0, time.perf_counter() - began)
            self._tally.add_step((0,))
        return result


# This is a global so that an environment can still be pickled. In the trainer, where a task may send it, there is none.
_heartbeat: Heartbeat | None = None


def start(status: Any, control: Any, tally: Tally) -> Heartbeat:
    """Create this worker's heartbeat."""
    global _heartbeat
    _heartbeat = Heartbeat(status, control, tally)
    return _heartbeat


class _Beating(StandIn):
    """Beats around each call of the method.

    A wrapper would hide the environment's type and attributes from the user's function, and a closure would make a
    ``deepcopy`` of the environment step the original.
    """

    def __init__(self, method: Any, phase: Phase) -> None:
        self._method = method
        self._phase = int(phase)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _heartbeat is None:
            return self._method(*args, **kwargs)
        return _heartbeat.call(self._method, self._phase, args, kwargs)


def attach(env: Any) -> None:
    """Make this environment's ``step`` and ``reset`` beat."""
    if not isinstance(env.step, _Beating):
        vars(env).update(step=_Beating(env.step, Phase.STEP), reset=_Beating(env.reset, Phase.RESET))
