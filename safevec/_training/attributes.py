"""Saves the attributes of an object in the trainer, such as a model or a callback, and puts them back.

The script makes these objects anew each time it starts. So only what has *changed* since the run began is put back, and
whatever the script now sets differently wins.
"""

import collections
import inspect
import io
import logging
import pickle
import types
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import VecEnv

from safevec._replay.state import generators
from safevec._replay.state.plain_data import is_python_class

# These are saved in their own right. An attribute that only refers to one needs nothing.
_SAVED_ELSEWHERE = (BaseAlgorithm, BaseBuffer, BaseCallback, VecEnv, Logger, KVWriter, logging.Logger, types.ModuleType)
_HAS_STATE_DICT = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
_SAME = "the same function"

Saved = dict[str, Any]


class _Pickler(pickle.Pickler):
    """Refuses an object that holds a part of the run, of which a copy would be made."""

    root: Any = None  # This is the value that is being pickled.

    def reducer_override(self, value: Any) -> Any:
        """Raise an error for a part of the run. Pickle a tensor so that equal tensors give equal bytes."""
        if isinstance(value, _SAVED_ELSEWHERE):
            raise pickle.PicklingError(f"it holds a {type(value).__name__}")
        if isinstance(value, torch.nn.Parameter) and value is not self.root:  # A copy would leave its optimiser.
            raise pickle.PicklingError("it holds a parameter")
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and value.dtype != torch.bfloat16:
            return torch.from_numpy, (value.detach().numpy().copy(),)
        return NotImplemented


def _dumps(value: Any) -> bytes | None:
    """Return a value's pickle, or None if it has none."""
    file = io.BytesIO()
    pickler = _Pickler(file, 5)
    pickler.root = value
    try:
        pickler.dump(value.state_dict() if isinstance(value, _HAS_STATE_DICT) else value)
    except Exception:
        return None
    return file.getvalue()


def _fingerprint(name: str, value: Any) -> Any:
    """Return something small that differs if the script gives another value. A schedule is known by three values."""
    if name in _SCHEDULES and callable(value):
        return [float(value(remaining)) for remaining in (1.0, 0.5, 0.0)]
    if inspect.isroutine(value):
        return _SAME
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if type(value) is dict:
        return {str(key): _fingerprint("", part) for key, part in value.items()}
    if isinstance(value, set | frozenset):  # The order of a set of strings differs from one process to the next.
        return sorted(map(repr, value))
    return zlib.crc32(_dumps(value) or b"")


def _parameters_of(cls: type) -> set[str]:
    """Return the names of the constructor's parameters, with those of the base classes."""
    constructors = (vars(base).get("__init__") for base in cls.__mro__)
    return {name for each in constructors if inspect.isfunction(each) for name in inspect.signature(each).parameters}


class Attributes:
    """Knows an object's attributes as the script has made them. ``title`` is what a warning calls the object."""

    def __init__(self, owner: Any, title: str, skipped: Collection[str] = (), always: Collection[str] = ()) -> None:
        self._owner = owner
        self._title = title
        self._skipped = skipped
        self._always = always  # These are saved even if they are as they were at first.
        self._parameters = _parameters_of(type(owner))
        self._at_first = {name: self._mark_of(value, _dumps(value)) for name, value in self._items()}
        self._given = {name: _fingerprint(name, value) for name, value in self._items() if name in self._parameters}

    def _items(self) -> Iterator[tuple[str, Any]]:
        for name, value in list(vars(self._owner).items()):
            if name not in self._skipped and not isinstance(value, _SAVED_ELSEWHERE):
                yield name, value

    @staticmethod
    def _mark_of(value: Any, pickled: bytes | None) -> int:
        """Return a number that changes with the value. Of a container that cannot be pickled, each part counts."""
        if pickled is not None:
            return zlib.crc32(pickled)
        parts = list(value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ())
        return hash((id(value), *(zlib.crc32(_dumps(part) or b"") for part in parts)))

    def save(self) -> Saved:
        """Return what has changed, and what the script gave at first."""
        changed = {}
        lost = []
        for name, value in self._items():
            pickled = _dumps(value)
            is_unchanged = self._mark_of(value, pickled) == self._at_first.get(name)
            if pickled is None and not (is_unchanged and _is_stateless(value)):
                lost.append(name)
            elif pickled is not None and (not is_unchanged or name in self._always):
                changed[name] = pickled
        with_state_dict = [name for name, value in self._items() if isinstance(value, _HAS_STATE_DICT)]
        return {"given": self._given, "changed": changed, "lost": lost, "with_state_dict": with_state_dict}

    def changed_by_script(self, saved: Saved) -> list[str]:
        """Return the names of the parameters for which the script now gives another value."""
        return [name for name, given in self._given.items() if saved["given"].get(name, given) != given]

    def restore(self, saved: Saved) -> list[str]:
        """Put back what had changed. Return the full names of the attributes that could not be."""
        lost = list(saved["lost"])
        overruled = self.changed_by_script(saved)
        for name, pickled in saved["changed"].items():
            if name in saved["with_state_dict"] and not isinstance(vars(self._owner).get(name), _HAS_STATE_DICT):
                lost.append(name)  # The object is made only later, so there is nothing to load its state into.
            elif name not in overruled:
                try:
                    self._put(name, pickle.loads(pickled))
                except Exception:  # Its class is gone, say.
                    lost.append(name)
        return self.full_names(lost)

    def full_names(self, names: list[str]) -> list[str]:
        """Return names as a warning shows them."""
        return [f"{self._title}.{name}" for name in names]

    def _put(self, name: str, value: Any) -> None:
        """Change the present value in place where that is possible, since the script may hold it too."""
        present = vars(self._owner).get(name)
        # An array that the script did not pass in, such as the last observation, may be a view of another's memory.
        may_refill = name in self._parameters or not isinstance(present, np.ndarray)
        if not (may_refill and _refill(present, value)):
            setattr(self._owner, name, value)


def _is_stateless(value: Any) -> bool:
    """Return whether a value that cannot be pickled is only code, or only refers to other parts of the run."""
    if isinstance(value, dict):
        return all(map(_is_stateless, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_stateless, value))
    return callable(value) or isinstance(value, _SAVED_ELSEWHERE) or _dumps(value) is not None


def _refill(present: Any, value: Any) -> bool:
    """Give ``present`` the content of ``value``. Return False if that cannot be done."""
    if isinstance(present, _HAS_STATE_DICT):
        present.load_state_dict(value)
    elif isinstance(present, torch.Tensor) and isinstance(value, torch.Tensor) and present.shape == value.shape:
        present.detach().copy_(value)
    elif type(present) is not type(value):
        return False
    elif kind := generators.kind_of(type(value)):
        generators.KINDS[kind].restore(present, generators.KINDS[kind].save(value))
    elif isinstance(value, np.ndarray) and (present.shape, present.dtype) == (value.shape, value.dtype):
        present[...] = value
    elif isinstance(value, list | collections.deque):
        present.clear()
        present.extend(value)
    elif isinstance(value, dict | set):
        present.clear()
        present.update(value)
    elif is_python_class(type(value)) and hasattr(value, "__dict__"):
        vars(present).update(vars(value))
    else:
        return False
    return True
