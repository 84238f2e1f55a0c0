"""Reads the few settings of Python's and numpy's that lie in no module's variables, and so are compared by themselves.

A worker lacks those that the main block makes. And it makes a top level's again, though the trainer may have undone it.
"""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from safevec._inheritance.rerun.own_settings import has_run_a_per_process_statement

_DEFAULT_PRINT_OPTIONS = {"precision": 8, "threshold": 1000, "linewidth": 75, "suppress": False}
_DECIMAL = "decimal's context"
_RAISING = "the filter that raises each RuntimeWarning"


def process_settings() -> dict[str, str]:
    """Return the settings that this process has changed, by what a warning calls them."""
    found = {}
    print_options = {name: np.get_printoptions()[name] for name in _DEFAULT_PRINT_OPTIONS}  # type: ignore[literal-required]
    if print_options != _DEFAULT_PRINT_OPTIONS:
        found["numpy's print options"] = str(print_options)
    if (decimal := sys.modules.get("decimal")) is not None:
        context = decimal.getcontext()
        if (context.prec, context.rounding) != (28, decimal.ROUND_HALF_EVEN):
            found[_DECIMAL] = str((context.prec, context.rounding))
    if _action_for(UserWarning) == "ignore":
        found["a filter that ignores all warnings"] = "ignore"
    # If every warning raises, then so would ours, and it would end a program that has worked.
    if _action_for(RuntimeWarning) == "error" and _action_for(UserWarning) != "error":
        found[_RAISING] = "error"
    return found


def _action_for(kind: type[Warning]) -> str:
    """Return what happens to such a warning, whatever its text and its module are."""
    for action, message, category, module, _ in warnings.filters:
        if message is None and module is None and issubclass(kind, category):
            return action
    return "default"


@contextmanager
def comparing_process_settings(
    trainers: Mapping[str, str] | None, warn_once: Callable[[str, str], None]
) -> Iterator[None]:
    """Warn of what differs both before and after the factories run, since a setting of theirs is meant to differ."""
    if trainers is None or has_run_a_per_process_statement():
        yield
        return
    before = set(_differences(trainers))
    yield
    for warning in sorted(before.intersection(_differences(trainers))):
        warn_once(warning, warning)


def _differences(trainers: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning for each setting that is not as in the trainer."""
    workers = process_settings()
    # Nearly every script sets the other two for its own output, so it is no news that workers lack those.
    for name in (_DECIMAL, _RAISING):
        if name in trainers and name not in workers:
            yield f"workers lack {name}, which the trainer has set. Make that setting inside the environment's factory."
    for name, ours in workers.items():
        if trainers.get(name) != ours:
            yield (
                f"workers have {name} as a top level has set it, since they run that code again. The trainer has "
                "changed that setting since. Make it inside the environment's factory."
            )
