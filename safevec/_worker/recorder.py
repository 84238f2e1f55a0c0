"""Leaves the state at each episode's start in the table. The trainer's journal has the rest of the recording."""

import os
import pickle
from typing import Any

import gymnasium

from safevec._transport.codec import encode
from safevec._transport.table import Table
from safevec._worker import generators, wrapper_state
from safevec._worker.environments import Environments
from safevec._worker.layers import layers_of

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


class _EnvRecorder:
    def __init__(self, environments: Environments, position: int, table: Table, use: _GlobalUse) -> None:
        self._environments, self._position, self._use = environments, position, use
        self._env, index = environments.envs[position], environments.indices[position]
        self._words, self._boxes = table.start_words[index].data, table.start_boxes(index)
        self._write = table.mailboxes.write
        self._resets = self._next_search = 0
        self._start: bytes | None = None  # of a reset that the learner has not yet been given

    def _search(self, seeded: bool) -> None:
        layers = layers_of(self._env)
        if isinstance(layers[-1], gymnasium.Env) and not seeded:
            getattr(layers[-1], "np_random", None)  # it is made on first use, from entropy
        self._generators, self._attributes = generators.Generators(layers), wrapper_state.outliving_resets(layers)
        self._monitors = [file.fileno() for _, file in wrapper_state.monitors(layers)]
        self._noticing = vars(layers[-1]).get("reset")
        if not isinstance(self._noticing, _Noticing):
            self._noticing = None
            if not all(str(type(layer).reset.__module__).startswith(_PASS_RESETS_ON) for layer in layers[:-1]):
                self._noticing = vars(layers[-1])["reset"] = _Noticing(layers[-1].reset)
        self._use.look()
        self._next_search = self._resets + min(max(1, self._resets), _LONGEST_GAP)

    def before_reset(self, arguments: dict[str, Any]) -> None:
        try:
            if self._resets >= self._next_search:
                self._search(arguments.get("seed") is not None)
            start = (  # a ``Start``
                encode(arguments) if arguments and arguments.get("options") else arguments,
                self._generators.save(),
                {key: own[key[1]] for key, own in self._attributes if key[1] in own},
                generators.save_globals() if self._use.seen or self._resets < 2 else None,
                [os.fstat(fd).st_size for fd in self._monitors] if self._monitors else (),
                self._environments.contexts[self._position].seed,
                self._environments.build_seeds[self._position],
            )
            self._start = pickle.dumps(start, 5)
        except Exception:  # recording must never be what stops a run
            self._start, self._noticing = b"", None
        if self._noticing is not None:
            self._noticing.called = False

    def after_reset(self, whole: bool) -> None:
        """One that only goes on, or that leaves some rows of a batch alone, is part of the recording so far."""
        if whole and (self._noticing is None or self._noticing.called):
            self._resets += 1
        else:
            self._start = None

    def commit(self, word: int) -> None:
        """The start before it stays, until this request is answered."""
        if self._start is not None:
            which = self._words[0] > self._words[1]
            self._write(self._boxes[which], (self._start,))
            self._words[which], self._start = word, None

    def spoil(self, word: int) -> None:
        """After an exception, nobody knows what state the environment is in."""
        self._words[0] = self._words[1] = 0
        self._start = b""
        self.commit(word)


def recorders(environments: Environments, table: Table) -> list[_EnvRecorder]:
    use = _GlobalUse()
    return [_EnvRecorder(environments, position, table, use) for position in range(len(environments.envs))]
