"""The options that all classes share."""

import difflib
import math
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, replace
from types import ModuleType
from typing import Any, Literal

from safevec._errors import BadTypeError, BadValueError
from safevec._system.ports import DEFAULT_BASE_PORT, LAST_PORT

Variables = Mapping[str, str | int | float | os.PathLike]


@dataclass(frozen=True)
class Options:
    n_workers: int | Literal["auto"] | None = None
    seed: int | None = None
    rerun_main: bool | Literal["auto"] = "auto"
    inherit: Collection[str | ModuleType] = ()
    copy: bool = True
    max_consecutive_restarts: int = 5
    restart_on: type | Collection[type] | Callable[[BaseException], bool] = ()
    crash_reward: float = 0.0
    restart_seed: Callable[[int, int], int | None] | None = None
    replay_methods: Collection[str] = ()
    step_timeout: float | None = 600.0
    start_timeout: float | None = 300.0
    close_timeout: float | None = 60.0
    start_concurrency: int | None = None
    base_port: int = DEFAULT_BASE_PORT
    ports_per_env: int = 1
    env_vars: Variables | Callable[[int], Variables] | None = None
    recycle_after: int | None = None
    max_memory: int | None = None
    spares: int | Literal["auto"] = "auto"
    crash_log: str | os.PathLike | None = None
    backend: Literal["local", "ray"] = "local"
    resources: Mapping[str, float] | None = None
    on_crash: Literal["truncate", "resume"] = "truncate"
    recordings: str | os.PathLike | None = None
    on_nan: Literal["warn", "crash", "ignore"] = "warn"
    name: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any], own_options: Collection[str] = ()) -> "Options":
        known = [field.name for field in fields(cls)]
        for name in given:
            if name not in known:
                nearest = _nearest(name, [*known, *own_options])
                raise BadTypeError(f"unknown option {name!r}.{nearest or f' The options are {known}.'}")
        return cls(**given)

    def __post_init__(self) -> None:
        for name, rule in _RULES.items():
            object.__setattr__(self, name, rule.check(name, getattr(self, name)))
        if self.base_port + self.ports_per_env - 1 > LAST_PORT:
            raise BadValueError(f"base_port + ports_per_env goes past the last port, {LAST_PORT}. Lower one.")
        if self.resources is not None and self.backend != "ray":
            raise BadValueError("resources is for Ray. Pass backend='ray' too, or leave it out.")

    def plain(self) -> "Options":
        """Without the user's own objects, any of which may refer back to the environments."""
        return replace(
            self,
            restart_on=(),
            restart_seed=None,
            env_vars=None,
            inherit=(),
            replay_methods=frozenset(self.replay_methods),
            crash_log=self.crash_log and os.path.abspath(os.path.expanduser(self.crash_log)),
            recordings=self.recordings and os.path.abspath(os.path.expanduser(self.recordings)),
            resources=None if self.resources is None else dict(self.resources),
        )

    def variables_for(self, worker: int) -> dict[str, str]:
        given = self.env_vars(worker) if callable(self.env_vars) else self.env_vars or {}
        if not _is_variables(given):
            raise BadValueError(f"env_vars({worker}) returned {given!r}. It must return {_VARIABLES}.")
        return {name: str(value) for name, value in given.items()}


@dataclass(frozen=True)
class Rule:
    expected: str
    accepts: Callable[[Any], bool]
    also: tuple[Any, ...] = ()

    def check(self, name: str, value: Any) -> Any:
        if (value is None or isinstance(value, str)) and value in self.also:
            return value
        if not self.accepts(value):
            choices = " or ".join(filter(None, [self.expected, *map(repr, self.also)]))
            nearest = _nearest(value, [word for word in self.also if word]) if isinstance(value, str) else ""
            raise BadValueError(f"{name} must be {choices}, not {value!r}.{nearest}")
        return int(value) if _is_number(value, numbers.Integral) else value


def whole_number(least: int, *also: Any) -> Rule:
    return Rule(
        f"an integer of {least} or more",
        lambda value: _is_number(value, numbers.Integral) and value >= least,
        also,
    )


def _nearest(word: str, words: list[str]) -> str:
    matches = difflib.get_close_matches(word.lower(), words, n=1, cutoff=0.5)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def _is_number(value: Any, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _is_exception(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _all_are(values: Any, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(values, list | tuple | set | frozenset) and all(map(accepts, values))


def _is_variables(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str)
        and name
        and "=" not in name
        and isinstance(text, str | int | float | os.PathLike)
        and "\0" not in f"{name}{text}"
        for name, text in value.items()
    )


_VARIABLES = "a dict from names to strings or numbers"
_SECONDS = Rule("a positive number of seconds", lambda value: _is_number(value) and value > 0, (None,))
_PATH = Rule("a path", lambda value: isinstance(value, str | os.PathLike) and value != "", (None,))
PAUSE = Rule("a number of seconds", lambda value: _is_number(value) and value >= 0, (None,))
_RULES = {
    "n_workers": whole_number(1, "auto", None),
    "seed": whole_number(0, None),
    "rerun_main": Rule("True or False", lambda value: isinstance(value, bool), ("auto",)),
    "inherit": Rule(
        "a list of modules or their names, such as ['config']",
        lambda value: _all_are(value, lambda module: isinstance(module, str | ModuleType)),
    ),
    "copy": Rule("True or False", lambda value: isinstance(value, bool)),
    "max_consecutive_restarts": whole_number(0),
    "restart_on": Rule(
        "exception types, or a function from an exception to a bool",
        lambda value: (
            _is_exception(value) or _all_are(value, _is_exception) or (callable(value) and not isinstance(value, type))
        ),
    ),
    "crash_reward": Rule("a finite number", lambda value: _is_number(value) and math.isfinite(value)),
    "restart_seed": Rule("a function of (index, restarts)", callable, (None,)),
    "replay_methods": Rule(
        "a list of names, such as ['set_level']",
        lambda value: _all_are(value, lambda name: isinstance(name, str)),
    ),
    "step_timeout": _SECONDS,
    "start_timeout": _SECONDS,
    "close_timeout": PAUSE,
    "start_concurrency": whole_number(1, None),
    "base_port": whole_number(1),
    "ports_per_env": whole_number(1),
    "env_vars": Rule(
        f"{_VARIABLES}, or a function from a worker's index to one",
        lambda value: callable(value) or _is_variables(value),
        (None,),
    ),
    "recycle_after": whole_number(1, None),
    "max_memory": Rule(
        "a number of bytes, such as 2 * 1024**3", lambda value: _is_number(value) and value >= 2**20, (None,)
    ),
    "spares": whole_number(0, "auto"),
    "crash_log": _PATH,
    "recordings": _PATH,
    "on_crash": Rule("", lambda value: False, ("truncate", "resume")),
    "on_nan": Rule("", lambda value: False, ("warn", "crash", "ignore")),
    "name": Rule("a word, such as 'eval',", lambda value: isinstance(value, str) and value.strip() != "", (None,)),
    "backend": Rule("", lambda value: False, ("local", "ray")),
    "resources": Rule(
        "a dict of amounts, such as {'CPU': 1, 'GPU': 0.25}",
        lambda value: (
            isinstance(value, Mapping)
            and all(isinstance(name, str) and _is_number(amount) and amount >= 0 for name, amount in value.items())
        ),
        (None,),
    ),
}
