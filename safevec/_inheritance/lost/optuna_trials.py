"""Warns if an environment asks an Optuna trial, which its factory has captured, for a new parameter.

``AsyncVectorEnv`` builds one environment in the trainer first, so the study hears of that parameter. A worker has only
a copy of the study. With a seeded sampler, every trial of the sweep then tests the same value.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from safevec._inheritance.rerun.confinement import WarnOnce

_TRIALS_MODULE = "optuna.trial._trial"
_SUGGESTIONS = ("suggest_float", "suggest_int", "suggest_categorical")  # Optuna's older methods call these.


def watch_captured_trials(factories_imports: list[str], warn_once: WarnOnce) -> None:
    """Watch every trial in this worker from now on, if the factories have brought one."""
    if _TRIALS_MODULE not in factories_imports:
        return
    trial_class = sys.modules[_TRIALS_MODULE].Trial
    for method in _SUGGESTIONS:
        setattr(trial_class, method, _warning_first(getattr(trial_class, method), warn_once))


def _warning_first(suggest: Callable[..., Any], warn_once: WarnOnce) -> Callable[..., Any]:
    @functools.wraps(suggest)
    def warn_and_suggest(trial: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if name not in trial.params:
            warn_once(
                "a copied trial",
                f"an environment asks a worker's copy of an Optuna trial for {name!r}. The study may never hear of "
                f"that, and all trials may get the same value. Call {suggest.__name__} in the trainer, and give the "
                "factory its result.",
            )
        return suggest(trial, name, *args, **kwargs)

    return warn_and_suggest
