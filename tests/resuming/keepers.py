"""Small environments that keep state across resets, in the ways that users' environments do.

In each, that state shows only in the *next* episode, so a replay that matches proves nothing.
"""

import collections
import ctypes
import dataclasses
import functools
import io
import itertools
import os
import random
import sys
import tempfile
import threading

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.resuming.level_lists import next_level
from tests.resuming.samplers import Sampler

MODULES_GENERATOR = np.random.default_rng(1)


class Keeper(gymnasium.Env):
    """Observes what ``draw`` gave at the reset before the latest, and a random number."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3)
    shown = drawn = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.drawn
        self.drawn = float(self.draw())
        self.steps = 0
        return np.array([self.shown, self.np_random.random()]), {}

    def step(self, action):
        self.steps += 1
        self.note(action)
        return np.array([self.shown, self.np_random.random()]), 1.0, self.steps == 4, False, {}

    def note(self, action):
        pass


class Counts(Keeper):
    episodes = 0

    def draw(self):
        self.episodes += 1
        return self.episodes


class Cursor(Keeper):
    def __init__(self):
        self.rows = itertools.cycle(range(7))

    def draw(self):
        return next(self.rows)


class Levels(Keeper):
    def __init__(self):
        self.levels = []

    def draw(self):
        self.levels = self.levels or self.np_random.permutation(5).tolist()
        return self.levels.pop()


@dataclasses.dataclass(slots=True)
class Memory:
    visits: collections.Counter
    generator: random.Random


class Visits(Keeper):
    def __init__(self):
        self.memory = Memory(collections.Counter(), random.Random(3))

    def note(self, action):
        self.memory.visits[int(action)] += 1

    def draw(self):
        return self.memory.visits[1] + self.memory.generator.random()


class Hidden(Keeper):
    """Holds generators in a closure, a bound method, a partial and its module, and spawns one."""

    def __init__(self):
        enclosed = np.random.default_rng(0)
        self.parent = np.random.default_rng(4)
        self.sources = (lambda: enclosed.random(), random.Random(1).random)
        self.partial = functools.partial(np.random.RandomState.rand, np.random.RandomState(2))

    def draw(self):
        spawned = np.random.default_rng(self.parent.bit_generator._seed_seq.spawn(1)[0])
        return sum(each() for each in self.sources) + self.partial() + MODULES_GENERATOR.random() + spawned.random()


class LateGlobals(Counts):
    def draw(self):
        return np.random.random() + random.random() if super().draw() % 3 == 0 else 0


class SetOrder(Keeper):
    def draw(self):
        return ord(list({"apple", "berry", "cherry", "date", "elder"})[self.np_random.integers(5)][0])


class Connects(Counts):
    """Names things outside its process, which its successor must not take over."""

    def __init__(self):
        self.pid = os.getpid()
        self.folder = None

    def draw(self):
        self.folder = self.folder or tempfile.TemporaryDirectory()
        assert self.pid == os.getpid() and os.path.isdir(self.folder.name)
        return super().draw()


class Iterates(Keeper):
    def __init__(self):
        self.levels = (level for level in itertools.count())

    def draw(self):
        return next(self.levels)


class DrawsWhenBuilt(Counts):
    def __init__(self):
        self.layout = int.from_bytes(os.urandom(4), "little")

    def draw(self):
        return self.layout if super().draw() > 6 else 0


class Native(Keeper):
    """Keeps a counter where no snapshot can see it."""

    def __init__(self):
        self.count = ctypes.c_long()

    def draw(self):
        self.count.value += 1
        return self.count.value


class LateWords(Counts):
    """Its state is unset at first, has a name that sounds like a path, and lies partly in a class of its module."""

    goal_dir = None

    def draw(self):
        if super().draw() == 3:
            self.goal_dir = -1
            Settings.level += 1
        return (self.goal_dir or 0) + 10 * Settings.level


class Settings:
    level = 0


class Learns(Keeper):
    """Trains a network of its own, as an exploration bonus does."""

    def __init__(self):
        import torch

        self.weight = torch.nn.Parameter(torch.ones(1))
        self.optimizer = torch.optim.Adam([self.weight], 0.1)

    def draw(self):
        self.optimizer.zero_grad()
        self.weight.square().sum().backward()
        self.optimizer.step()
        return self.weight.item()


class Stock(Counts):
    def __init__(self):
        import pandas

        self.table = pandas.DataFrame({"left": [100.0]})

    def draw(self):
        self.table.loc[0, "left"] -= 1
        return self.table.loc[0, "left"] if super().draw() > 6 else 0


def count_calls():
    count_calls.calls += 1
    return count_calls.calls


count_calls.calls = 0


def make_counter():
    count = 0

    def next_count():
        nonlocal count
        count += 1
        return count

    return next_count


next_count = make_counter()


class InFunctions(Keeper):
    """Keeps state in default arguments, in a function's attribute, and in the closure of a module's function."""

    def draw(self):
        return self.by_position() + 10 * self.by_name() + 100 * count_calls() + 1000 * next_count()

    def by_position(self, seen=[]):  # noqa: B006
        seen.append(None)
        return len(seen)

    def by_name(self, *, seen={}):  # noqa: B006
        seen[len(seen)] = None
        return len(seen)


class InOtherModules(Keeper):
    def draw(self):
        return next_level() + Sampler.sample()


def count_steps():
    count_steps.steps = getattr(count_steps, "steps", 0) + 1


class InLateAttribute(Counts):
    """Its function has no attribute until the first step."""

    def note(self, action):
        count_steps()

    def draw(self):
        return count_steps.steps if super().draw() > 6 else 0


class IsGivenItsCode(Keeper):
    """Its own module names neither the function nor the class that it uses."""

    def __init__(self):
        from tests.resuming import rewards

        self.bonus = rewards.bonus
        self.task = rewards.Task()

    def draw(self):
        self.task = type(self.task)()
        return self.bonus() + 100 * self.task.number


class InText(Counts):
    def __init__(self):
        self.text = io.StringIO()

    def draw(self):
        self.text.write("x")
        return len(self.text.getvalue()) if super().draw() > 6 else 0


class PlaysTheRarest(Keeper):
    """Changes its list of levels through an attribute that is one of them."""

    def __init__(self):
        self.levels = [{"number": number, "plays": 0} for number in range(3)]
        self.level = self.levels[0]

    def draw(self):
        self.level["plays"] += 1 + self.level["number"]
        self.level = min(self.levels, key=lambda level: level["plays"])
        return 100 * self.level["number"] + sum(level["plays"] for level in self.levels)


class Logs(Keeper):
    """Has the latest episode's list in its history, and in a tuple of another list."""

    def __init__(self):
        self.episode = []
        self.history = [self.episode]
        self.named = [("first", self.episode)]

    def draw(self):
        self.episode.append(1)
        self.history[0].append(2)
        self.episode = []
        self.history.append(self.episode)
        self.named.append(("later", self.episode))
        return sum(map(sum, self.history)) + 100 * sum(sum(episode) for _, episode in self.named)


class InARow(Counts):
    """Changes an array through a view of it."""

    def __init__(self):
        self.table = np.arange(12.0).reshape(3, 4)
        self.column = self.table[:, 0]

    def draw(self):
        self.column += 1
        self.column = self.table[::-1, super().draw() % 4]
        return self.table.sum()


class Dated(Keeper):
    def __init__(self):
        import pandas

        self.day = pandas.Timedelta(days=1)
        self.date = pandas.Timestamp("2020-01-01", tz="Europe/Paris")
        self.periods = {"month": pandas.Period("2020-01")}

    def draw(self):
        self.date += self.day
        self.periods["month"] += 1
        return self.date.day + 100 * self.periods["month"].month


class CutsAWindow(Counts):
    """Makes a table at each reset, which a replay makes again."""

    def __init__(self):
        import pandas

        self.prices = pandas.Series(np.arange(999.0))
        self.window = self.prices

    def draw(self):
        self.window = self.prices.iloc[super().draw() :]
        return self.window.sum()


class UsesUpATable(CutsAWindow):
    """Makes each table from the one before, which a replay does not have."""

    def draw(self):
        self.window = self.window.iloc[1:]
        return len(self.window) if self.window.iloc[0] > 7 else 0


class Account:
    def __init__(self, cash):
        self.cash = cash
        self.lock = threading.Lock()


class OpensAnAccount(Counts):
    """Makes an object that cannot be carried from the one before."""

    def __init__(self):
        self.account = Account(0)

    def draw(self):
        self.account = Account(self.account.cash + 1)
        return self.account.cash if super().draw() > 7 else 0


class Field:
    def __init__(self, owner, crops):
        self.owner = owner
        self.crops = crops


class Farms(Keeper):
    """Has a long list of objects, whose attributes are an object and a list that the environment holds too."""

    def __init__(self):
        self.farmer = Cell()
        self.crops = [0]
        self.fields = [Field(self.farmer, self.crops) for _ in range(300)]

    def draw(self):
        self.fields[0].owner.visits += 1
        self.fields[-1].crops[0] += 100
        return self.farmer.visits + self.crops[0]


class Flocks(Keeper):
    """Moves its birds through a list of views, and reads them from the whole array, or the other way round."""

    def __init__(self):
        self.positions = np.zeros((3, 2))
        self.birds = list(self.positions)
        self.maps = [np.zeros((2, 2)), np.zeros((2, 2))]
        self.row = self.maps[1][0]

    def draw(self):
        self.birds[1] += 1
        self.maps[1] += 100
        return self.positions.sum() + self.row.sum()


class Cell:
    def __init__(self):
        self.visits = 0
        self.is_wall = False


class HasALargeGrid(Keeper):
    """Has more values than a snapshot lists, and reads the old grid before it makes a new one."""

    def __init__(self):
        self.cells = []

    def draw(self):
        visits = sum(cell.visits for row in self.cells for cell in row)
        self.cells = [[Cell() for _ in range(100)] for _ in range(100)]
        return visits


EXACT = (
    *(Counts, Levels, Visits, Hidden, LateGlobals, SetOrder, Connects, LateWords, Learns),
    *(InFunctions, InLateAttribute, InOtherModules, IsGivenItsCode),
    *(PlaysTheRarest, Logs, InARow, Dated, CutsAWindow, Farms, Flocks),
)
TOLD = (Iterates, DrawsWhenBuilt, Stock, InText, UsesUpATable, OpensAnAccount)
if sys.version_info < (3, 14):  # From then on, the objects of itertools cannot be pickled.
    EXACT += (Cursor,)
else:
    TOLD += (Cursor,)
