"""A worker gets the script's code from the factories, from the registry and from a rerun. Those must fit together."""

import re
import textwrap

import pytest

from tests.support import run_python, run_script, write_modules

WORLD = """
    KINDS = {}

    def register(thing):
        KINDS[thing.__name__] = thing
        return thing

    class Term:
        made = []

        def __init_subclass__(cls, weight=1):
            cls.made.append(cls)
            cls.number = len(cls.made)
"""
IMPORTS = """
import dataclasses, enum, sys
import gymnasium, numpy as np, safevec, world
from tests.envs import Echo
from tests.processes import kill_and_wait
"""
MAIN = """
if __name__ == "__main__":
    {main_block}
    with safevec.SafeVectorEnv([{factory}] * 2, n_workers=1, spares=0) as envs:
        for _ in range(2):
            print(envs.call("probe")[0])
            kill_and_wait(envs.pids[0])
        envs.reset()
"""
REGISTERED = "lambda: gymnasium.make('Task-v0', disable_env_checker=True)"
RERUN_OR_NOT = pytest.mark.parametrize("setting", ["", "sys.setrecursionlimit(2000)"], ids=["no rerun", "rerun"])


def probe(folder, top_level, factory="Task", main_block="pass"):
    """Return what ``Task.probe`` gives in a worker and in its successor, and the script's stderr."""
    write_modules(folder, world=WORLD)
    source = IMPORTS + textwrap.dedent(top_level) + MAIN.format(factory=factory, main_block=main_block)
    done = run_script(folder, source)
    return done.stdout.splitlines(), done.stderr


def split_variables(errors):
    return re.findall(r"changes `(\w+)`, which a worker has twice", errors)


@pytest.mark.parametrize("factory", ["Task", REGISTERED])
def test_a_class_is_the_same_for_registered_code_and_for_the_environment(tmp_path, factory):
    top_level = """
        @world.register
        @dataclasses.dataclass
        class Coin:
            value: int = 1

            class Side(enum.Enum):
                HEADS = 1

        @world.register
        def is_heads(side):
            return side is Coin.Side.HEADS

        class Task(Echo):
            def probe(self):
                return world.KINDS["Coin"]() == Coin(), world.KINDS["is_heads"](Coin.Side.HEADS)

        gymnasium.register("Task-v0", Task)
    """
    printed, errors = probe(tmp_path, top_level, factory)
    assert printed == ["(True, True)"] * 2
    assert "UserWarning" not in errors


def test_a_base_sees_each_of_the_scripts_classes_once(tmp_path):
    top_level = """
        class Alive(world.Term, weight=2):
            pass

        class Speed(world.Term):
            pass

        class Task(Echo):
            def probe(self):
                return Speed.number, len(world.Term.made), world.Term.made == [Alive, Speed]
    """
    printed, errors = probe(tmp_path, top_level)
    assert printed == ["(2, 2, True)"] * 2
    assert "UserWarning" not in errors


def test_an_object_that_is_sent_again_makes_no_further_class(tmp_path):
    write_modules(tmp_path, world=WORLD)
    source = """
        import safevec, world
        from tests.envs import Echo

        class Alive(world.Term):
            pass

        with safevec.SafeVectorEnv([Echo], spares=0) as envs:
            for _ in range(3):
                envs.set_attr("term", Alive())
            print(*envs.call("run", lambda: len(world.Term.made)))
    """
    assert run_script(tmp_path, source).stdout.split() == ["1"]


def test_a_registered_class_that_the_factory_mentions_has_the_main_blocks_changes(tmp_path):
    top_level = """
        BONUS = 1

        @world.register
        class Coin:
            value = 1

            def worth(self):
                return self.value + BONUS

        class Task(Echo):
            def probe(self):
                return world.KINDS["Coin"]().worth(), Coin.value
    """
    printed, errors = probe(tmp_path, top_level, main_block="Coin.value, BONUS = 20, 300")
    assert printed == ["(320, 20)"] * 2
    assert "UserWarning" not in errors


def test_a_class_that_the_main_block_defines_anew_has_nothing_of_the_earlier_one(tmp_path):
    top_level = """
        @world.register
        class Coin:
            is_old = True

        class Task(Echo):
            def probe(self):
                return hasattr(Coin, "is_old")
    """
    printed, _ = probe(tmp_path, top_level, main_block="class Coin: pass")
    assert printed == ["False"] * 2


def test_a_class_that_only_its_base_knows_is_compared_with_the_trainers(tmp_path):
    top_level = """
        SCALE = 1

        class Alive(world.Term):
            def reward(self):
                return SCALE

        class Task(Echo):
            def probe(self):
                return world.Term.made[0]().reward()
    """
    _, errors = probe(tmp_path, top_level, main_block="SCALE = 2")
    assert "`__main__.SCALE` is 2 here, and 1 there" in errors


@pytest.mark.parametrize("entry_point", ["Task", "'__main__:Task'"])
@RERUN_OR_NOT
def test_a_variable_that_a_factory_and_a_registered_class_share_gets_a_warning(tmp_path, entry_point, setting):
    top_level = f"""
        {setting}
        CONFIG, ONLY_READ, ONLY_THE_TASKS, CACHE, LEVEL = {{}}, {{}}, [], {{}}, 0
        NOISE = np.random.default_rng(0)

        class Task(Echo):
            def probe(self):
                ONLY_THE_TASKS.append(CACHE.get(1))
                return CONFIG, ONLY_READ, LEVEL, NOISE.random()

        def make():
            global LEVEL
            LEVEL += 1
            CONFIG["gravity"] = CACHE[1] = ONLY_READ.get("gravity", NOISE.random())
            return gymnasium.make("Task-v0")

        gymnasium.register("Task-v0", {entry_point}, disable_env_checker=True)
    """
    _, errors = probe(tmp_path, top_level, factory="make")
    assert split_variables(errors) == ["CONFIG", "LEVEL", "NOISE"]


def test_a_variable_that_an_environment_and_a_registered_function_share_gets_a_warning(tmp_path):
    top_level = """
        import atexit, contextlib
        WEIGHTS, RESULTS = {"speed": 1}, []

        @world.register
        def speed():
            return WEIGHTS["speed"]

        atexit.register(lambda: RESULTS)

        class Task(Echo):
            def probe(self):
                WEIGHTS["speed"] = 3
                RESULTS.append(1)
    """
    _, errors = probe(tmp_path, top_level)
    assert split_variables(errors) == ["WEIGHTS"]


def test_a_decorated_main_function_is_the_trainers(tmp_path):
    write_modules(tmp_path, world=WORLD)
    source = """
        import safevec, world
        from tests.envs import Echo

        CONFIG = {"length": 3}

        def make():
            return Echo(CONFIG["length"])

        @world.register
        def main():
            CONFIG["length"] = 5
            with safevec.SafeVectorEnv([make], spares=0) as envs:
                print(*envs.get_attr("length"))

        if __name__ == "__main__":
            main()
    """
    done = run_script(tmp_path, source)
    assert done.stdout.split() == ["5"]
    assert "UserWarning" not in done.stderr


@pytest.mark.parametrize("search", ["Reward.__subclasses__()", "[*vars(sys.modules[__name__]).values()]"])
def test_a_search_for_the_scripts_classes_finds_them_or_gets_a_warning(tmp_path, search):
    top_level = f"""
        class Reward:
            pass

        class Alive(Reward):
            weight = 7

        class Task(Echo):
            def probe(self):
                return [each.weight for each in {search} if Reward in getattr(each, "__bases__", ())]
    """
    _, errors = probe(tmp_path, top_level)
    assert "`probe` searches for classes or functions" in errors

    printed, errors = probe(tmp_path, top_level + "\n        sys.setrecursionlimit(2000)\n")
    assert printed == ["[7]"] * 2
    assert "UserWarning" not in errors


def test_a_crash_with_a_reruns_class_in_its_infos_can_be_reproduced(tmp_path):
    write_modules(tmp_path, world=WORLD)
    source = """
        import faulthandler
        import safevec, world
        from tests.envs import Echo

        @world.register
        class Coin:
            pass

        class Task(Echo):
            def step(self, action):
                if self.steps == 1 and isinstance(world.KINDS["Coin"](), Coin):
                    faulthandler._sigsegv()
                *result, info = super().step(action)
                return *result, {**info, "coin": Coin()}

        if __name__ == "__main__":
            with safevec.SafeVectorEnv([Task], spares=0, recordings="faults") as envs:
                envs.reset(seed=0)
                print(type(envs.step([0])[-1]["coin"][0]) is Coin)
                envs.step([0])
    """
    assert run_script(tmp_path, source).stdout.split() == ["True"]
    [recording] = (tmp_path / "faults").iterdir()
    done = run_python(tmp_path, "-m", "safevec", "reproduce", recording, expect=1)
    assert "came again, at: step 2" in done.stdout + done.stderr


@RERUN_OR_NOT
def test_the_scripts_own_lists_of_classes_have_each_one_once(tmp_path, setting):
    top_level = f"""
        {setting}
        TERMS, KINDS = [], []

        class Listed(type):
            def __init__(cls, *arguments, **settings):
                KINDS.append(cls.__name__)

        class Term(metaclass=Listed):
            def __init_subclass__(cls, *, weight):
                cls.weight = weight
                TERMS.append(cls)

        class Alive(Term, weight=2):
            pass

        class Speed(Term, weight=3):
            pass

        class Task(Echo):
            def probe(self):
                listed = [each.weight for each in TERMS], list(KINDS)
                Listed("Later", (Term,), {{}}, weight=4)
                return *listed, len(TERMS)
    """
    printed, _ = probe(tmp_path, top_level)
    assert printed == ["([2, 3], ['Term', 'Alive', 'Speed'], 3)"] * 2


def test_the_scripts_base_still_registers_its_classes_with_a_module(tmp_path):
    top_level = """
        class Term:
            def __init_subclass__(cls):
                world.register(cls)

        class Alive(Term):
            pass

        class Task(Echo):
            def probe(self):
                return world.KINDS == {"Alive": Alive}
    """
    printed, _ = probe(tmp_path, top_level)
    assert printed == ["True"] * 2


@RERUN_OR_NOT
def test_an_enum_keeps_its_aliases_and_the_attributes_of_its_members(tmp_path, setting):
    top_level = f"""
        {setting}
        class Move(enum.Enum):
            UP = 0, 1
            NORTH = 0, 1
            DOWN = 0, -1

            def __init__(self, x, y):
                self.y = y
                self.screen = sys.stdin

        class Cost(enum.IntEnum):
            def __new__(cls, value, price):
                member = int.__new__(cls, value)
                member._value_ = value
                member.price = price
                return member

            LOW = 1, 0.5

        class Walls(enum.Flag):
            NONE = 0
            LEFT = 1
            RIGHT = 2
            BOTH = 3

        class Task(Echo):
            def probe(self):
                is_both = Walls.LEFT | Walls.RIGHT is Walls.BOTH
                return Move.NORTH is Move.UP, Move.DOWN.y, Cost(1).price, len(Walls.__members__), is_both
    """
    printed, _ = probe(tmp_path, top_level)
    assert printed == ["(True, -1, 0.5, 4, True)"] * 2


def test_a_dict_that_is_its_own_attributes_stays_so(tmp_path):
    top_level = """
        class Settings(dict):
            def __init__(self, **values):
                super().__init__(values)
                self.__dict__ = self

        SETTINGS = Settings(gravity=1, wind=Settings(speed=2))

        class Task(Echo):
            def probe(self):
                SETTINGS["gravity"] = 3
                SETTINGS.wind.speed = 4
                return SETTINGS.gravity, SETTINGS["wind"]["speed"]
    """
    printed, _ = probe(tmp_path, top_level)
    assert printed == ["(3, 4)"] * 2


@pytest.mark.parametrize(
    ("reader", "factory"),
    [("gymnasium.register('Task-v0', '__main__:Task')", REGISTERED), ("world.register(gravity)", "Plain")],
)
def test_an_object_of_the_script_that_a_reruns_code_reads_is_compared_by_its_attributes(tmp_path, reader, factory):
    top_level = f"""
        sys.setrecursionlimit(2000)

        class Settings:
            def __init__(self):
                self.gravity = 10

        SETTINGS = Settings()

        def gravity():
            return SETTINGS.gravity

        class Plain(Echo):
            def probe(self):
                return world.KINDS["gravity"]()

        class Task(Echo):
            def probe(self):
                return gravity()

        {reader}
    """
    _, errors = probe(tmp_path, top_level, factory, main_block="SETTINGS.gravity = 2")
    assert "`__main__.SETTINGS.gravity` is 2 here, and 10 there" in errors


@pytest.mark.parametrize(
    ("reader", "factory"),
    [("gymnasium.register('Task-v0', '__main__:Task')", REGISTERED), ("world.register(read)", "Plain")],
)
def test_a_random_value_that_a_reruns_code_reads_gets_a_warning(tmp_path, reader, factory):
    top_level = f"""
        import os, random, time

        def make_maze(seed):
            return np.random.default_rng(seed).random(3)

        GOAL = np.random.uniform(size=2)
        LAYOUT_SEED = time.time_ns()
        MAZE = make_maze(LAYOUT_SEED)
        ONLY_THE_LEARNERS = random.random()
        STARTED = time.time()
        OWN_SEED = os.getpid()
        np.random.seed(0)
        SEEDED = np.random.uniform()

        def read():
            return GOAL, MAZE, STARTED, OWN_SEED, SEEDED

        class Plain(Echo):
            def probe(self):
                return len(world.KINDS["read"]())

        class Task(Echo):
            def probe(self):
                return len(read())

        {reader}
    """
    _, errors = probe(tmp_path, top_level, factory)
    assert re.findall(r"`__main__\.(\w+)`", errors) == ["GOAL", "MAZE"]
    assert "draws its unseeded values anew" in errors


def test_a_class_that_is_registered_itself_has_the_trainers_random_value(tmp_path):
    top_level = """
        GOAL = np.random.uniform()

        class Task(Echo):
            def probe(self):
                return GOAL

        gymnasium.register("Task-v0", Task)
    """
    printed, errors = probe(tmp_path, top_level, REGISTERED, main_block="print(GOAL)")
    assert printed == [printed[0]] * 3
    assert "GOAL" not in errors


def test_a_variable_of_the_main_block_is_warned_of_only_if_an_entry_point_may_read_it(tmp_path):
    top_level = """
        sys.setrecursionlimit(2000)
        GRAVITY = 10

        class Task(Echo):
            def probe(self):
                seed = 0
                return {"n_envs": seed + GRAVITY}

        gymnasium.register("Task-v0", "__main__:Task")
    """
    _, errors = probe(tmp_path, top_level, REGISTERED, main_block="n_envs, seed, GRAVITY = 2, 1, 3")
    assert re.findall(r"`__main__\.(\w+)`", errors) == ["GRAVITY"]


@pytest.mark.parametrize(
    "holder",
    [
        "import functools; pull = functools.partial(scaled, 1)",
        pytest.param(
            "import functools, numba; pull = functools.partial(numba.njit(scaled), 1)", marks=pytest.mark.simulators
        ),
    ],
)
def test_a_function_that_registered_code_reaches_through_a_variable_has_its_variables_compared(tmp_path, holder):
    top_level = f"""
        GRAVITY = 10

        def scaled(mass):
            return mass * GRAVITY

        {holder}

        @world.register
        def reward():
            return pull()

        class Task(Echo):
            def probe(self):
                return world.KINDS["reward"]()
    """
    _, errors = probe(tmp_path, top_level, main_block="GRAVITY = 3")
    assert "`__main__.GRAVITY` is 3 here, and 10 there" in errors


@pytest.mark.simulators
def test_a_compiled_function_that_the_factories_bring_has_the_main_blocks_values_and_gets_no_warning(tmp_path):
    top_level = """
        import numba
        GRAVITY = 10

        @numba.njit
        def scaled(mass):
            return mass * GRAVITY

        class Task(Echo):
            def probe(self):
                return scaled(1)
    """
    printed, errors = probe(tmp_path, top_level, main_block="GRAVITY = 3")
    assert printed == ["3"] * 2
    assert "GRAVITY" not in errors


@pytest.mark.parametrize(
    ("imports", "register"), [("from common import *", "gym.register"), ("from common import register", "register")]
)
def test_a_registration_through_a_module_of_the_users_gets_no_warning(tmp_path, imports, register):
    write_modules(tmp_path, common="import gymnasium as gym\nfrom gymnasium import register")
    source = f"""
        import gymnasium, safevec
        from tests.envs import Echo
        {imports}

        SCALE = 1

        class World(Echo):
            def __init__(self, render_mode=None):
                super().__init__()
                self.scale = SCALE

        {register}("World-v0", entry_point=World, disable_env_checker=True)

        if __name__ == "__main__":
            SCALE = 3
            with safevec.SafeVectorEnv([lambda: gymnasium.make("World-v0")], spares=0) as envs:
                print(*envs.get_attr("scale"))
    """
    done = run_script(tmp_path, source)
    assert (done.stdout, done.stderr) == ("3\n", "")
