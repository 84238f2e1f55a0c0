"""The options that all classes share. Each is declared once, with its type, default, rule and description.

To add an option, add a line to ``CommonOptions``, and a row to ``docs/reference.md``. Type checkers, ``help()`` and the
check of the user's value all follow from that line. The trainer then reads it as ``options.name``. If workers need it,
give ``Build`` a field with a default, and fill that in ``_supervisor/blueprint.py``. If it is a path or holds the
user's objects, handle it in ``Options.plain``. If it changes how an environment is built or stepped, ``safevec
reproduce`` needs it too: follow ``on_nan`` through ``_replay/archive.py``, ``recording_file.py`` and
``_cli/reproduce.py``.
"""

import copy
import difflib
import inspect
import math
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated, Any, Literal, TypedDict, TypeVar, get_type_hints

from safevec._errors import BadTypeError, BadValueError
from safevec._system.ports import DEFAULT_BASE_PORT, LAST_PORT

Variables = Mapping[str, str | int | float | os.PathLike]
ExceptionFilter = type | Collection[type] | Callable[[BaseException], bool]
_Class = TypeVar("_Class", bound=type)


# Rules for values


@dataclass(frozen=True)
class Rule:
    """Which values an argument may have: those that ``accepts`` takes, and those in ``also``."""

    expected: str
    accepts: Callable[[Any], bool]
    also: tuple[str | None, ...] = ()

    def check(self, name: str, value: Any) -> Any:
        """Return the value, with numpy's integers as Python's, or raise an error that says what is right."""
        if (value is None or isinstance(value, str)) and value in self.also:
            return value
        if not self.accepts(value):
            choices = " or ".join(filter(None, [self.expected, *map(repr, self.also)]))
            nearest = _nearest(value, [word for word in self.also if word]) if isinstance(value, str) else ""
            raise BadValueError(f"{name} must be {choices}, not {value!r}.{nearest}")
        return int(value) if _is_number(value, numbers.Integral) else value


def whole_number(least: int, *also: str | None) -> Rule:
    """Return the rule for an integer of at least ``least``."""
    return Rule(
        f"an integer of {least} or more", lambda value: _is_number(value, numbers.Integral) and value >= least, also
    )


def one_of(*words: str) -> Rule:
    """Return the rule for one of some strings."""
    return Rule("", lambda value: False, words)


def _nearest(word: str, words: list[str]) -> str:
    matches = difflib.get_close_matches(word.lower(), words, n=1, cutoff=0.5)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def _is_number(value: Any, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _is_exception(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _all_are(values: Any, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(values, list | tuple | set | frozenset) and all(map(accepts, values))


def _is_exception_filter(value: Any) -> bool:
    is_function = callable(value) and not isinstance(value, type)
    return is_function or _is_exception(value) or _all_are(value, _is_exception)


def _is_variable(name: Any, text: Any) -> bool:
    has_good_name = isinstance(name, str) and name != "" and "=" not in name
    return has_good_name and isinstance(text, str | int | float | os.PathLike) and "\0" not in f"{name}{text}"


def _is_variables(value: Any) -> bool:
    return isinstance(value, Mapping) and all(_is_variable(name, text) for name, text in value.items())


def _is_resources(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return all(isinstance(name, str) and _is_number(amount) and amount >= 0 for name, amount in value.items())


_VARIABLES_TEXT = "a dict from names to strings or numbers"
PAUSE = Rule("a number of seconds", lambda value: _is_number(value) and value >= 0, (None,))
SECONDS = Rule("a positive number of seconds", lambda value: _is_number(value) and value > 0, (None,))
_PATH = Rule("a path", lambda value: isinstance(value, str | os.PathLike) and value != "", (None,))
_BOOL = Rule("True or False", lambda value: isinstance(value, bool))
_BOOL_OR_AUTO = Rule(_BOOL.expected, _BOOL.accepts, ("auto",))
_FINITE = Rule("a finite number", lambda value: _is_number(value) and math.isfinite(value))
_BYTES = Rule("a number of bytes, such as 2 * 1024**3", lambda value: _is_number(value) and value >= 2**20, (None,))
_WORD = Rule("a word, such as 'eval',", lambda value: isinstance(value, str) and value.strip() != "", (None,))
_EXCEPTIONS = Rule("exception types, or a function from an exception to a bool", _is_exception_filter)
_SEED_FUNCTION = Rule("a function of (index, restarts)", callable, (None,))
_RESOURCES = Rule("a dict of amounts, such as {'CPU': 1, 'GPU': 0.25}", _is_resources, (None,))
_NAMES = Rule(
    "a list of names, such as ['set_level']", lambda value: _all_are(value, lambda name: isinstance(name, str))
)
_MODULES = Rule(
    "a list of modules or their names, such as ['config']",
    lambda value: _all_are(value, lambda module: isinstance(module, str | ModuleType)),
)
_VARIABLES = Rule(
    f"{_VARIABLES_TEXT}, or a function from a worker's index to one",
    lambda value: callable(value) or _is_variables(value),
    (None,),
)


# The options


@dataclass(frozen=True)
class Option:
    """All that is known of an option beside its name and type."""

    default: Any
    rule: Rule
    description: str


class CommonOptions(TypedDict, total=False):
    """The options that no class has among its own parameters. Only a ``TypedDict`` can type ``**options``."""

    seed: Annotated[
        int | None, Option(None, whole_number(0, None), "Environment i gets seed + i if its first reset has no seed.")
    ]
    name: Annotated[str | None, Option(None, _WORD, 'Reports, logs and warnings carry this name, such as "eval".')]
    on_crash: Annotated[
        Literal["truncate", "resume"],
        Option("truncate", one_of("truncate", "resume"), 'With "resume", a crashed episode is played again, unseen.'),
    ]
    on_nan: Annotated[
        Literal["warn", "crash", "ignore"],
        Option("warn", one_of("warn", "crash", "ignore"), "This says what a NaN in an observation or a reward does."),
    ]
    max_consecutive_restarts: Annotated[
        int, Option(5, whole_number(0), "More crashes in a row of one environment raise CrashLoopError.")
    ]
    restart_on: Annotated[ExceptionFilter, Option((), _EXCEPTIONS, "These exceptions also count as crashes.")]
    raise_on: Annotated[
        ExceptionFilter, Option((), _EXCEPTIONS, "These exceptions are raised as ordinary errors, and restart nothing.")
    ]
    restart_seed: Annotated[
        Callable[[int, int], int | None] | None,
        Option(
            None,
            _SEED_FUNCTION,
            "This function of (index, count) chooses the count-th new seed, after a crash or a recycle.",
        ),
    ]
    crash_reward: Annotated[float, Option(0.0, _FINITE, "The step that shows a crash has this reward.")]
    replay_methods: Annotated[
        Collection[str], Option((), _NAMES, "The latest call of each of these methods is repeated after a restart.")
    ]
    crash_log: Annotated[str | os.PathLike | None, Option(None, _PATH, "Each crash adds a line of JSON to this file.")]
    recordings: Annotated[
        str | os.PathLike | None,
        Option(None, _PATH, "Each fault leaves a file for `safevec reproduce` in this folder."),
    ]
    step_timeout: Annotated[
        float | None, Option(600.0, SECONDS, "One call of one environment may take so many seconds.")
    ]
    start_timeout: Annotated[
        float | None, Option(300.0, SECONDS, "A worker's start, a build or a replay may take so many seconds.")
    ]
    close_timeout: Annotated[float | None, Option(60.0, PAUSE, "The environments' own close may take so many seconds.")]
    recycle_after: Annotated[
        int | None, Option(None, whole_number(1, None), "A worker is replaced after so many episodes.")
    ]
    max_memory: Annotated[int | None, Option(None, _BYTES, "A worker is replaced once it uses more bytes than this.")]
    spares: Annotated[
        int | Literal["auto"],
        Option("auto", whole_number(0, "auto"), "So many idle processes wait to make a restart quick."),
    ]
    start_concurrency: Annotated[
        int | None, Option(None, whole_number(1, None), "At most so many workers build their environments at once.")
    ]
    base_port: Annotated[
        int, Option(DEFAULT_BASE_PORT, whole_number(1), "env_context().port is this port or a higher one.")
    ]
    ports_per_env: Annotated[int, Option(1, whole_number(1), "Each environment gets so many ports in a row.")]
    env_vars: Annotated[
        Variables | Callable[[int], Variables] | None,
        Option(None, _VARIABLES, "Workers get these environment variables. A function gets the worker's index."),
    ]
    rerun_main: Annotated[
        bool | Literal["auto"], Option("auto", _BOOL_OR_AUTO, "This says whether workers run your script again.")
    ]
    inherit: Annotated[
        Collection[str | ModuleType], Option((), _MODULES, "The plain data of these modules is copied to the workers.")
    ]
    backend: Annotated[
        Literal["local", "ray"], Option("local", one_of("local", "ray"), 'With "ray", workers spread over a cluster.')
    ]
    resources: Annotated[Mapping[str, float] | None, Option(None, _RESOURCES, "On Ray, each worker reserves these.")]


class GymnasiumOptions(CommonOptions, total=False):
    """``CommonOptions`` and ``n_workers``, for the Gymnasium vectors, whose own parameters have ``copy``."""

    n_workers: Annotated[
        int | Literal["auto"] | None,
        Option(
            None,
            whole_number(1, "auto", None),
            'The environments share so many processes. With None each has its own, and "auto" goes by the cores.',
        ),
    ]


class PoolOptions(CommonOptions, total=False):
    """``CommonOptions`` and ``copy``, for the pool, whose own parameters have ``n_workers``."""

    copy: Annotated[
        bool, Option(True, _BOOL, "With False, observations are views that the second step after overwrites.")
    ]


class AllOptions(GymnasiumOptions, PoolOptions, total=False):
    """Every option."""


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(AllOptions, include_extras=True).items()
}


class Options:
    """The checked value of every option, as attributes. ``own_parameters`` help to suggest a misspelt name."""

    def __init__(self, given: Mapping[str, Any], own_parameters: Collection[str] = ()) -> None:
        for name in given:
            if name not in OPTIONS:
                advice = _nearest(name, [*OPTIONS, *own_parameters]) or f" The options are {list(OPTIONS)}."
                raise BadTypeError(f"unknown option {name!r}.{advice}")
        for name, option in OPTIONS.items():
            setattr(self, name, option.rule.check(name, given.get(name, option.default)))
        if self.base_port + self.ports_per_env - 1 > LAST_PORT:
            raise BadValueError(f"base_port + ports_per_env goes past the last port, {LAST_PORT}. Lower one.")
        if self.resources is not None and self.backend != "ray":
            raise BadValueError("resources is for Ray. Pass backend='ray' too, or leave it out.")

    def __getattr__(self, name: str) -> Any:
        """This is here to tell a type checker that the options are attributes."""
        raise AttributeError(f"there is no option {name!r}")

    def replace(self, **changes: Any) -> "Options":
        """Return a copy with some other values."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def plain(self) -> "Options":
        """Return a copy without the user's own objects, any of which could keep the environments alive."""
        return self.replace(
            restart_on=(),
            raise_on=(),
            restart_seed=None,
            env_vars=None,
            inherit=(),
            replay_methods=frozenset(self.replay_methods),
            crash_log=_absolute(self.crash_log),
            recordings=_absolute(self.recordings),
            resources=None if self.resources is None else dict(self.resources),
        )

    def variables_for(self, worker: int) -> dict[str, str]:
        """Return the environment variables that the user wants one worker to have."""
        given = self.env_vars(worker) if callable(self.env_vars) else self.env_vars or {}
        if not _is_variables(given):
            raise BadValueError(f"env_vars({worker}) returned {given!r}. It must return {_VARIABLES_TEXT}.")
        return {name: str(value) for name, value in given.items()}


def _absolute(path: str | os.PathLike | None) -> str | None:
    """Fix a path now, since the user may change the working directory later."""
    return None if path is None else os.path.abspath(os.path.expanduser(path))


def with_options(cls: _Class) -> _Class:
    """Spell out ``**options`` in a class's signature and docstring, for ``help()`` and editors."""
    constructor: Any = vars(cls)["__init__"]
    signature = inspect.signature(constructor)
    *own, _ = signature.parameters.values()
    options = {name: option for name, option in OPTIONS.items() if name not in signature.parameters}
    keyword = inspect.Parameter.KEYWORD_ONLY
    added = [inspect.Parameter(name, keyword, default=option.default) for name, option in options.items()]
    constructor.__signature__ = signature.replace(parameters=[*own, *added])
    text = inspect.cleandoc(cls.__doc__ or "")
    separator = "\n" if ":param" in text else "\n\n"
    cls.__doc__ = text + separator + "\n".join(f":param {name}: {each.description}" for name, each in options.items())
    return cls
