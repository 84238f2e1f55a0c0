"""A module of the user's whose state an environment reaches only through a class that it imports by name."""

import random

GENERATOR = random.Random(5)


class Sampler:
    @staticmethod
    def sample():
        return GENERATOR.random()
