"""``start_concurrency`` covers each environment's first ``reset`` and ``render``, where drivers make their contexts."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from safevec._worker.layers import innermost

_turn: Callable[[], AbstractContextManager[None]] = nullcontext  # global, so that an environment can still be pickled


class _FirstInTurn:
    def __init__(self, method: Any) -> None:
        self._method, self._used = method, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._used:
            return self._method(*args, **kwargs)
        self._used = True
        with _turn():
            return self._method(*args, **kwargs)


def take_turns_at_first(env: Any, turn: Callable[[], AbstractContextManager[None]]) -> None:
    """``render`` is the innermost one, which wrappers such as ``RecordVideo`` call by themselves."""
    global _turn
    _turn = turn
    vars(env)["reset"] = _FirstInTurn(env.reset)
    if hasattr(core := innermost(env), "render"):
        vars(core)["render"] = _FirstInTurn(core.render)
