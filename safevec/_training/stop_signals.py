"""Catches the signals with which a scheduler asks a job to stop, so that the run can be saved first."""

import signal
import sys
import threading
from types import FrameType
from typing import Any

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class StopSignals:
    """Has the handlers for as long as ``model.learn`` runs. Outside the main thread, Python allows none."""

    def __init__(self, model: Any) -> None:
        self.received: int | None = None
        self._model_id = id(model)
        self._users_handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                earlier = signal.signal(number, self._on_signal)
                if isinstance(owner := getattr(earlier, "__self__", None), StopSignals):
                    earlier = owner._users_handlers[number]  # An exception had ended that call of ``learn``.
                self._users_handlers[number] = signal.SIG_DFL if earlier is None else earlier

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_learning(frame):
            self.received = self.received or number
            return
        # SB3 tells no callback when an exception ends ``learn``, so we find out only now.
        self.release()
        signal.raise_signal(number)

    def _is_learning(self, frame: FrameType | None) -> bool:
        while frame is not None:
            if frame.f_code.co_name == "learn" and id(frame.f_locals.get("self")) == self._model_id:
                return True
            frame = frame.f_back
        return False

    def release(self) -> None:
        """Put the user's handlers back, unless the user has set others meanwhile."""
        for number, handler in self._users_handlers.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, handler)

    def exit(self, number: int) -> None:
        """Call the user's own handler, and exit. That comes after the save, since the handler may end the job."""
        self.release()
        if callable(handler := self._users_handlers[number]):
            handler(number, sys._getframe())
        raise SystemExit(128 + number)
