"""Reads the few settings of Python's and numpy's that lie in no module's variables, and so are compared by themselves.

A worker makes a top level's setting again, though the trainer may have undone it since.
"""

import sys
import warnings
from collections.abc import Iterator, Mapping

import numpy as np

_DEFAULT_PRINT_OPTIONS = {"precision": 8, "threshold": 1000, "linewidth": 75, "suppress": False}


def process_settings() -> dict[str, str]:
    """Return the settings that this process has changed, by what a warning calls them."""
    found = {}
    print_options = {name: np.get_printoptions()[name] for name in _DEFAULT_PRINT_OPTIONS}  # type: ignore[literal-required]
    if print_options != _DEFAULT_PRINT_OPTIONS:
        found["numpy's print options"] = str(print_options)
    if (decimal := sys.modules.get("decimal")) is not None:
        context = decimal.getcontext()
        if (context.prec, context.rounding) != (28, decimal.ROUND_HALF_EVEN):
            found["decimal's context"] = str((context.prec, context.rounding))
    if (action := _action_for_all_warnings()) in ("ignore", "error"):
        found["the filter for all warnings"] = action
    return found


def _action_for_all_warnings() -> str:
    for action, message, category, module, _ in warnings.filters:
        if message is None and module is None and issubclass(UserWarning, category):
            return action
    return "default"


def undone_settings(trainers: Mapping[str, str]) -> Iterator[str]:
    """In a worker, yield a warning for each setting that a top level has made here, and that the trainer lacks."""
    for name, ours in process_settings().items():
        if trainers.get(name) != ours:
            yield (
                f"workers have {name} as a top level has set it, since they run that code again. The trainer has "
                "changed that setting since. Make it inside the environment's factory."
            )
