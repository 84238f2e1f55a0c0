"""What a string in the info, a list of actions or a Dict space costs: ``python -m benchmarks.ordinary_cases``."""

import functools
import itertools

import numpy as np

from benchmarks.contender import gym

COUNT = 256


def with_lists(work, count, learner, convert):
    def listed_actions(space, count):
        actions = itertools.cycle([convert(np.array([space.sample() for _ in range(count)])) for _ in range(7)])
        return lambda observations: next(actions)

    return gym("SafeVectorEnv", work, count, listed_actions, n_workers=1)


CONTENDERS = {
    "one worker": functools.partial(gym, "SafeVectorEnv", n_workers=1),
    "one worker, tolist": functools.partial(with_lists, convert=np.ndarray.tolist),
    "one worker, list": functools.partial(with_lists, convert=list),
}
CASES = {
    "plain": ("one worker", "free"),
    "a string in the info": ("one worker", "text"),
    "a Dict of three arrays": ("one worker", "dict"),
    "actions as a list of integers": ("one worker, tolist", "choice"),
    "actions as a list of arrays": ("one worker, list", "free"),
    "actions as a list of lists of 6 floats": ("one worker, tolist", "free"),
}


def measure(rounds=15, seconds=0.2):
    from benchmarks.measuring import print_table, race, ratio, shown  # The peers' environment lacks what that needs.

    figures = race({label: (*entry, COUNT) for label, entry in CASES.items()}, rounds, seconds)
    costs = {label: ratio(figures["plain"]["steps_per_s"], own["steps_per_s"]) for label, own in figures.items()}
    lines = [[label, shown(figures[label]["steps_per_s"]), shown(own, ".2f")] for label, own in costs.items()]
    print_table(f"{COUNT} free environments in one worker", ["", "steps/s", "time / the plain case's"], lines)
    return costs


if __name__ == "__main__":
    measure()
