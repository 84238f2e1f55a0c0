"""Warns if environments draw from a global generator that is not seeded as the script means it to be.

    the script seeds           a forked worker                 safevec's worker, and SubprocVecEnv's
    numpy or torch, in main    has that state                  is not seeded, so the run does not repeat
    numpy, at its top and main has the later state             has the top's, so a sweep over seeds repeats one run
    ``random``, at its top     is seeded anew by Python        has that seed, so all draw the same numbers

In ``DummyVecEnv``, all environments draw from the trainer's generators in turn. So where ``make_vec_env`` replaces that
class, each of these cases is a difference for every generator.

Nearly every script seeds, and most environments use a generator of their own. So the warning waits for a draw.
"""

import random
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from safevec._inheritance.carried import global_generators

_NAMES = {"numpy": "np.random", "torch": "torch's global generator", "random": "`random`"}
_Twister = tuple[int, ...]  # This is a Mersenne Twister's block of numbers, and then its position in that block.
_BITS_IN_A_BLOCK = 624 * 32  # The Mersenne Twister makes so many at once.
_MOST_BLOCKS = 50  # A generator that has gone further between two looks is taken for one that was seeded anew.


class Draws(NamedTuple):
    """A worker's message that its environments have drawn from a global generator."""

    env: int  # This is its first environment.
    unseeded: list[str]  # Nothing in the worker has seeded these.
    streams: dict[str, int]  # Workers with the same checksum here draw the same numbers from that generator.
    # If numpy's draws go on from a seed that a top level has set, this is a checksum of the state that they began at.
    top_levels_numpy: int | None = None


def _seeded_generators() -> set[str]:
    """Return which of numpy's and torch's generators have been given a seed in this process."""
    seeded = set()
    # ``np.random.seed`` drops the sequence from which the generator took its entropy. Its public name needs numpy 1.25.
    if np.random.get_bit_generator()._seed_seq is None:  # type: ignore[attr-defined]
        seeded.add("numpy")
    # torch seeds itself with 64 bits.
    if (torch := sys.modules.get("torch")) is not None and torch.initial_seed() < 2**32:
        seeded.add("torch")
    return seeded


class DrawWatch:
    """Watches the generators in a worker. It is made after the imports, and before any factory runs."""

    def __init__(self, env: int, seed: int | None, replaces_dummy_vec_env: bool, send: Callable[[Draws], None]) -> None:
        self._env = env
        self._replaces_dummy_vec_env = replaces_dummy_vec_env
        self._send = send
        self._untouched = global_generators.save()  # A generator is dropped from this once it has been used.
        self._top_levels_numpy = _numpys_twister() if _is_seeded_by_a_top_level(seed) else None

    def look(self) -> None:
        """Tell the trainer of each generator that has been used since the last look."""
        used = {name: self._untouched.pop(name) for name in global_generators.drawn_from_since(self._untouched)}
        seeded = _seeded_generators()
        unseeded = [name for name in used if name != "random" and name not in seeded]
        streams = {}
        is_random_as_it_began = "random" in used and _comes_from(used["random"][1], random.getstate()[1])
        if is_random_as_it_began:
            streams["random"] = _checksum(used["random"])
        if self._replaces_dummy_vec_env:
            streams = {**_present_blocks(used), **streams}
            if is_random_as_it_began and "numpy" not in seeded:  # A worker's seed would have reached both.
                unseeded.append("random")
        began_at = self._top_levels_numpy if "numpy" in used else None
        if began_at is not None and _comes_from(began_at, _numpys_twister()):
            self._send(Draws(self._env, unseeded, streams, top_levels_numpy=_checksum(began_at)))
        elif unseeded or streams:
            self._send(Draws(self._env, unseeded, streams))


def _is_seeded_by_a_top_level(workers_seed: int | None) -> bool:
    """Return whether numpy has a seed by now, and another than the one that safevec has given this worker."""
    if "numpy" not in _seeded_generators():
        return False
    if workers_seed is None:
        return True
    return not _comes_from(_numpys_twister(np.random.RandomState(workers_seed % 2**32)), _numpys_twister())


def _numpys_twister(generator: Any = np.random) -> _Twister:
    """Return the state of numpy's Mersenne Twister, or () if the script has put another algorithm in its place."""
    state = generator.get_state(legacy=False)["state"]
    return (*state["key"].tolist(), state["pos"]) if "pos" in state else ()


def _present_blocks(generators: Collection[str]) -> dict[str, int]:
    """Return a checksum of the block of numbers that each of these Mersenne Twisters is drawing from."""
    twisters = {"random": random.getstate()[1], "numpy": _numpys_twister()}
    return {name: _checksum(state[:-1]) for name, state in twisters.items() if name in generators and state}


def _checksum(state: object) -> int:
    return zlib.crc32(repr(state).encode())


def _comes_from(earlier: _Twister, later: _Twister) -> bool:
    """Return whether a generator has only been drawn from between these states, and has not been seeded anew."""
    if not earlier:
        return False
    block = later[:-1]
    clone = random.Random()
    clone.setstate((random.Random.VERSION, earlier, None))
    for _ in range(_MOST_BLOCKS):
        if clone.getstate()[1][:-1] == block:
            return True
        clone.getrandbits(_BITS_IN_A_BLOCK)
    return False


class SeedCheck:
    """Judges the workers' draws in the trainer.

    ``checks_seeds`` is False where the trainer's seeds may not be the user's, as under pytest.
    """

    def __init__(self, checks_seeds: bool) -> None:
        self._checks_seeds = checks_seeds
        self._trainers_numpy = _checksum(_numpys_twister())  # A forked worker would begin at this state.
        self._first_to_draw: dict[tuple[str, int], int] = {}  # For each generator's stream, this has an environment.

    def warnings(self, draws: Draws) -> Iterator[tuple[str, str]]:
        """Yield the topic and the text of each warning that these draws deserve."""
        # This is asked only now, since a learner may seed after the start, as PPO does.
        seeded = _seeded_generators() if self._checks_seeds else set()
        if "numpy" in seeded:  # `random` cannot be asked, and is seeded along with numpy by SB3 and most scripts.
            seeded.add("random")
        for name in seeded.intersection(draws.unseeded):
            text = (
                f"environment {draws.env} draws from {_NAMES[name]}, which is seeded in the trainer alone. "
                "This run may therefore not repeat. Pass the option seed=, or draw from self.np_random."
            )
            yield f"unseeded {name}", text
        if self._checks_seeds and draws.top_levels_numpy not in (None, self._trainers_numpy):
            text = (
                f"environment {draws.env} draws from np.random, which a top level seeds again in each worker. So the "
                "main block's seed and draws do not reach it. Move that call into the script's "
                "`if __name__ == '__main__':` block and pass the option seed=, or draw from self.np_random."
            )
            yield "numpy's seed at a top level", text
        for name, stream in draws.streams.items():
            first, second = sorted([self._first_to_draw.setdefault((name, stream), draws.env), draws.env])
            if first != second:
                text = (
                    f"environments {first} and {second} draw the same numbers from {_NAMES[name]}, since each worker "
                    "runs the code that seeds it. Move that call into the script's `if __name__ == '__main__':` block "
                    "and pass the option seed=, or draw from self.np_random."
                )
                yield f"same draws from {name}", text
