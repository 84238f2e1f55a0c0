"""Leaves the state at each episode's start in the table. The trainer's journal has the rest of the recording."""

import operator
import os
import pickle
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import gymnasium

from safevec._transport.codec import encode
from safevec._transport.table import Table
from safevec._worker import generators, wrapper_state
from safevec._worker.environments import Environments
from safevec._worker.layers import all_layers, innermost, layers_of
from safevec._worker.rows import Beginning

Reset = Callable[..., Beginning]
_call: Any = getattr(operator, "call", None) or operator.methodcaller("__call__")  # Python 3.10 has no call
_LONGEST_GAP = 4096  # resets between two searches for generators
_PASS_RESETS_ON = ("gymnasium.", "pettingzoo.", "stable_baselines3.common.monitor")


class _Noticing:
    """In place of the innermost ``reset``. A wrapper may go on without it, as after a lost life in Atari."""

    def __init__(self, method: Any) -> None:
        self.__wrapped__, self.called = method, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.called = True
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()


class _GlobalUse:
    """Saving the global generators is slow, so that is done only once they are seen to change."""

    def __init__(self) -> None:
        self.seen, self._states = False, generators.save_globals()

    def look(self) -> None:
        self.seen = self.seen or generators.save_globals() != self._states


class Recorder:
    """For one environment. All of its resets go through here."""

    def __init__(self, environments: Environments, position: int, table: Table, use: _GlobalUse, reset: Reset) -> None:
        self._environments, self._position, self._use, self._reset = environments, position, use, reset
        index, self._contexts = environments.indices[position], environments.contexts
        self._words, self._boxes = table.start_words[index].data, list(table.start_boxes(index))
        self._env, self._put = environments.envs[position], table.mailboxes.put
        self._resets = self._next_search = 0
        self._noticing: _Noticing | None = None
        self._start: bytes | None = None  # of a reset that the learner has not yet been given

    def _search(self, seeded: bool) -> None:
        """Find what is to be saved. A reset may bring new generators, so this is done again now and then."""
        layers, own = all_layers(self._env), layers_of(self._env)
        self._core = layers[-1]
        if isinstance(layers[-1], gymnasium.Env) and not seeded:
            getattr(layers[-1], "np_random", None)  # it is made on first use, from entropy
        found, attributes = generators.find(layers), wrapper_state.outliving_resets(layers)
        sizes = [partial(os.path.getsize, file.fileno()) for _, file in wrapper_state.monitors(layers)]
        self._savers = [*found.values(), *(partial(getattr, layer, key[1]) for key, layer in attributes), *sizes]
        contents = (
            list(found),
            [key for key, _ in attributes],
            len(sizes),
            self._environments.builds[self._position],
        )
        self._contents = pickle.dumps(contents, 5)
        if not all(str(type(layer).reset.__module__).startswith(_PASS_RESETS_ON) for layer in own[:-1]):
            inner = layers[-1].reset
            self._noticing = layers[-1].reset = inner if isinstance(inner, _Noticing) else _Noticing(inner)
        self._use.look()
        self._next_search = self._resets + min(max(1, 5 * self._resets), _LONGEST_GAP)

    def reset(self, arguments: dict[str, Any]) -> tuple[Beginning, float]:
        """And the seconds that it took."""
        try:
            if self._resets >= self._next_search:
                self._search(arguments.get("seed") is not None)
            try:
                saved = list(map(_call, self._savers))
            except Exception:  # one has gone
                self._search(arguments.get("seed") is not None)
                saved = list(map(_call, self._savers))
            values = (
                encode(arguments) if arguments and arguments.get("options") else arguments,
                generators.save_globals() if self._use.seen or self._resets < 2 else None,
                self._contexts[self._position].seed,
                saved,
            )
            start = self._contents + pickle.dumps(values, 5)
        except Exception:  # recording must never be what stops a run
            start, self._next_search = b"", 0
        if (noticing := self._noticing) is not None:
            noticing.called = False
        began = perf_counter()
        beginning = self._reset(self._position, **arguments)
        if noticing is not None and innermost(self._env) is not self._core:  # a wrapper has built a new one
            noticing, self._next_search = None, 0
        # One that only goes on, or that leaves some rows of a batch alone, is part of the recording so far.
        if None not in beginning and (noticing is None or noticing.called):
            self._start, self._resets = start, self._resets + 1
        return beginning, perf_counter() - began

    def commit(self, word: int) -> None:
        """The start before it stays, until this request is answered."""
        if self._start is not None:
            which = self._words[0] > self._words[1]
            self._put(self._boxes[which], self._start)
            self._words[which], self._start = word, None

    def spoil(self, word: int) -> None:
        """After an exception, nobody knows what state the environment is in."""
        self._words[0] = self._words[1] = 0
        self._start = b""
        self.commit(word)


def recorders(environments: Environments, table: Table, reset: Reset) -> list[Recorder]:
    use = _GlobalUse()
    return [Recorder(environments, position, table, use, reset) for position in range(len(environments.envs))]
