"""An environment that advances a counter in another module, which it reaches in one of several ways."""

import pytest

from tests.support import write_modules

CLOCK = """
    TICKS = 0
    SQUARES = {}

    def advance():
        global TICKS
        TICKS += 1

    def square(number):
        return SQUARES.setdefault(int(number), number**2)

    class Clock:
        def tick(self):
            advance()
"""
WORLD = """
    from tests.envs import Echo
    {top_level}

    class World(Echo):
        def __init__(self, render_mode=None):
            super().__init__()

        def step(self, action):
            {method}
            {advance}
            return super().step(action)
"""
WAYS_TO_A_MODULE = [
    pytest.param("import clock", "", "clock.advance()", id="module"),
    pytest.param("from clock import advance", "", "advance()", id="function"),
    pytest.param("from clock import Clock", "", "Clock().tick()", id="class"),
    pytest.param("from relay import pass_on", "", "pass_on()", id="through another module"),
    pytest.param("", "from clock import advance", "advance()", id="imported in step"),
]


def write_ticking_world(folder, top_level, method, advance):
    """Write the module ``world``, with these lines at its top level and in its ``step``, and what it may import."""
    relay = "from clock import advance\ndef pass_on(): advance()"
    world = WORLD.format(top_level=top_level, method=method, advance=advance)
    write_modules(folder, clock=CLOCK, relay=relay, world=world)
