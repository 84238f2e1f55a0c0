"""Workers compare the values in their modules with the trainer's, and the user is warned of those that differ."""

import re

import pytest

from tests.support import run_python, run_script, write_modules


def test_a_value_beside_a_time_or_in_what_looks_like_a_cache_is_compared(tmp_path):
    config = """
        import configparser, time
        CONFIG = {"gravity": 9.8, "log": {"started": time.time()}}
        STARTED = CONFIG["log"]["started"]
        PARSER = configparser.ConfigParser({"wind": "0"})
        TASKS, SQUARES, _loaded = {}, {}, None
        def get_level(name="easy"):
            global _loaded
            if _loaded is None:
                _loaded = {"name": name}
            return _loaded
        def square(number):
            if number not in SQUARES:
                SQUARES[number] = number**2
            return SQUARES[number]
        def add_task(name, reward):
            if name not in TASKS:
                TASKS[name] = reward
        def load():
            CONFIG["gravity"] = 1.6
            PARSER["DEFAULT"]["wind"] = "3"
            get_level("hard"), square(2), add_task("walk", 1)
    """
    write_modules(tmp_path, config=config)
    source = """
        import config, safevec
        from tests.envs import Echo
        config.load()
        safevec.SafeVectorEnv([lambda: config.get_level() and Echo()]).close()
    """
    warned = re.findall(r"^  `config\.(.*?)`", run_script(tmp_path, source).stderr, re.MULTILINE)
    assert warned == ["CONFIG['gravity']", "PARSER['DEFAULT']['wind']", "TASKS['walk']", "_loaded['name']"]


@pytest.mark.parametrize(
    ("change", "is_warned"),
    [("config.get_level('hard')", True), ("config.get_limits()['steps'] = 5", True), ("config.get_limits()", False)],
)
def test_a_value_that_is_made_at_its_first_use_is_warned_of_if_the_trainer_has_chosen_it(tmp_path, change, is_warned):
    config = """
        _level = _limits = None
        def get_level(name="easy"):
            global _level
            if _level is None:
                _level = {"name": name}
            return _level
        def get_limits():
            global _limits
            if _limits is None:
                _limits = {"steps": 1}
            return _limits
    """
    write_modules(tmp_path, config=config)
    source = f"""
        import config, safevec
        from tests.envs import Echo
        {change}
        safevec.SafeVectorEnv([lambda: config and Echo()]).close()
    """
    assert ("workers do not see" in run_script(tmp_path, source).stderr) is is_warned


def test_dates_spaces_and_other_values_of_libraries_are_compared(tmp_path):
    config = """
        import datetime, decimal, functools, gymnasium, numpy as np
        def make(number):
            return {
                "date": datetime.date(2020, 1, number),
                "dtype": np.dtype(f"i{number}"),
                "fee": decimal.Decimal(number),
                "reward": functools.partial(round, ndigits=number),
                "space": gymnasium.spaces.Discrete(number),
                "window": slice(number),
            }
        CHANGED = make(1)
        KEPT = make(1)
        def load():
            CHANGED.update(make(2))
            KEPT["space"].sample()
    """
    write_modules(tmp_path, config=config)
    source = """
        import config, safevec
        from tests.envs import Echo
        config.load()
        safevec.SafeVectorEnv([lambda: config and Echo()], spares=0).close()
    """
    warned = re.findall(r"^  `config\.(.*?)`", run_script(tmp_path, source).stderr, re.MULTILINE)
    assert warned == [f"CHANGED[{key!r}]" for key in ("date", "dtype", "fee", "reward", "space", "window")]


def test_a_librarys_function_or_distribution_that_is_replaced_by_another_gets_a_warning(tmp_path):
    pytest.importorskip("scipy")
    config = """
        import functools, random, string
        import numpy as np
        from scipy import stats

        def choose(second):
            return {
                "ufunc": [np.tanh, np.exp][second],
                "reduction": [np.mean, np.max][second],
                "method": [random.gauss, random.uniform][second],
                "cached": functools.cache([min, max][second]),
                "rate": stats.poisson(mu=3 + second),
                "family": [stats.norm, stats.uniform][second](0, 1),
                "prompt": string.Template(["$a", "$b"][second]),
            }

        CHANGED = choose(False)
        SAME = choose(False)
    """
    write_modules(tmp_path, config=config)
    source = """
        import config, safevec
        from tests.envs import Echo

        dict.update(config.CHANGED, config.choose(True))
        safevec.SafeVectorEnv([lambda: config.SAME and Echo()], spares=0).close()
    """
    warned = re.findall(r"`config.(\w+)\['(\w+)'\]` differs", run_script(tmp_path, source).stderr)
    keys = ["ufunc", "reduction", "method", "cached", "rate", "family", "prompt"]
    assert sorted(warned) == sorted(("CHANGED", key) for key in keys)


@pytest.mark.parametrize("factory_does_so_too", [False, True])
def test_a_setting_of_pythons_that_changes_results_gets_a_warning_unless_the_factory_makes_it(
    tmp_path, factory_does_so_too
):
    source = f"""
        import decimal, warnings, safevec
        from tests.envs import Echo

        def configure():
            decimal.setcontext(decimal.Context(4))
            warnings.filterwarnings("error", category=RuntimeWarning)

        def make():
            warnings.filterwarnings("ignore", category=UserWarning)
            if {factory_does_so_too}:
                configure()
            return Echo()

        configure()
        safevec.SafeVectorEnv([make], spares=0).close()
    """
    warned = re.findall(r"UserWarning: workers (.*?),", run_script(tmp_path, source).stderr)
    lacking = ["lack decimal's context", "lack the filter that raises each RuntimeWarning"]
    assert warned == ([] if factory_does_so_too else lacking)


def test_a_script_that_makes_all_warnings_errors_still_starts(tmp_path):
    source = """
        import warnings, safevec
        from tests.envs import Echo

        warnings.simplefilter("error")
        safevec.SafeVectorEnv([Echo], spares=0).close()
    """
    assert "UserWarning" not in run_script(tmp_path, source).stderr


def test_a_mock_in_pythons_modules_or_in_numpy_gets_a_warning_while_it_is_active(tmp_path):
    write_modules(tmp_path, world="import itertools\nIDS = itertools.count()")
    source = """
        from unittest import mock
        import numpy as np, safevec, world
        from tests.envs import Echo

        with mock.patch("random.gauss"):
            next(world.IDS)
        with mock.patch("random.uniform", return_value=0.5), mock.patch.object(np.random, "normal"):
            safevec.SafeVectorEnv([lambda: world and Echo()], spares=0).close()
    """
    warned = re.findall(r"`(.*?)` differs", run_script(tmp_path, source).stderr)
    assert sorted(warned) == ["numpy.random.normal", "random.uniform", "world.IDS"]


@pytest.mark.parametrize("inherited", ["[]", "[world]"])
def test_another_default_of_a_dict_gets_a_warning_even_with_inherit(tmp_path, inherited):
    world = """
        from collections import defaultdict
        COST, SAME = defaultdict(lambda: 1), defaultdict(lambda: 1)
        def raise_prices():
            COST.default_factory = lambda: 5
    """
    write_modules(tmp_path, world=world)
    source = f"""
        import safevec, world
        from tests.envs import Echo

        world.raise_prices()
        safevec.SafeVectorEnv([lambda: world and Echo()], spares=0, inherit={inherited}).close()
    """
    assert re.findall(r"`(.*?)` differs", run_script(tmp_path, source).stderr) == ["world.COST.default_factory"]


def test_inherit_hides_a_setters_warning_only_if_it_carries_what_the_setter_changes(tmp_path):
    config = """
        import logging, random
        LOG = logging.getLogger("config")
        RNG, SIZE, reward = random.Random(0), 1, lambda: 1
        def set_size(size):
            global SIZE
            LOG.debug("size")
            SIZE = size
        def set_seed(seed):
            RNG.seed(seed)
        def set_scale(scale):
            global reward
            reward = lambda: scale
    """
    write_modules(tmp_path, config=config)
    source = """
        import config, safevec
        from tests.envs import Echo
        config.set_size(2)
        config.set_seed(7)
        config.set_scale(3)
        safevec.SafeVectorEnv([lambda: config and Echo()], spares=0, inherit=[config]).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert re.findall(r"`config\.(set_\w+)", errors) == ["set_seed", "set_scale"]
    assert "inherit=" not in errors


def test_a_patch_of_a_library_in_a_method_or_a_callback_is_warned_of_if_it_has_run(tmp_path):
    launcher = """
        def objective(number):
            from gymnasium.envs.classic_control import acrobot as robot
            robot.AcrobotEnv.metadata["render_fps"] = number
        def never():
            import gymnasium.envs.classic_control.acrobot
            gymnasium.envs.classic_control.acrobot.AcrobotEnv.dt = 1
    """
    write_modules(tmp_path, launcher=launcher)
    source = """
        import gymnasium, launcher, safevec
        from gymnasium.envs.classic_control import AcrobotEnv

        def make():
            from gymnasium.envs.classic_control import AcrobotEnv
            AcrobotEnv.LINK_MASS_1 = 2.0
            return gymnasium.make("Acrobot-v1")

        class Trainer:
            def __init__(self):
                AcrobotEnv.LINK_MASS_2 = 3.0

        if __name__ == "__main__":
            Trainer()
            list(map(launcher.objective, [7]))
            [make][0]()
            safevec.SafeVectorEnv([make], spares=0).close()
    """
    lines = re.findall(r"^  `.*AcrobotEnv\.(.*)", run_script(tmp_path, source).stderr, re.MULTILINE)
    assert sorted(lines) == [
        "LINK_MASS_2` is 3.0 here, and 1.0 there",
        "metadata['render_fps']` is 7 here, and 15 there",
    ]


def test_a_function_that_is_replaced_by_another_of_the_same_name_gets_a_warning(tmp_path):
    rewards = """
        class Shaper:
            def __init__(self, scale):
                self.scale = scale
            def reward(self):
                return self.scale
        def scaled(scale):
            return lambda: scale
        TABLE = {"dense": lambda: 1, "sparse": lambda: 0}
        closure, method, picked = scaled(1), Shaper(1).reward, TABLE["dense"]
        def use(name):
            global closure, method, picked
            closure, method, picked = scaled(2), Shaper(2).reward, TABLE[name]
    """
    write_modules(tmp_path, rewards=rewards)
    source = """
        import rewards, safevec
        from tests.envs import Echo
        rewards.use("sparse")
        safevec.SafeVectorEnv([lambda: rewards and Echo()], spares=0).close()
    """
    warned = re.findall(r"^  `rewards\.(.*?)`", run_script(tmp_path, source).stderr, re.MULTILINE)
    assert warned == ["closure.<closure>.scale", "method.__self__.scale", "picked"]


def test_a_change_by_setattr_to_a_cached_result_or_a_librarys_class_gets_a_warning(tmp_path):
    config = """
        import functools, time, types
        from gymnasium.envs.classic_control import AcrobotEnv
        @functools.cache
        def get_settings():
            return types.SimpleNamespace(gravity=9.8, wind=0)
        @functools.cache
        def get_start():
            return time.time()
        @functools.cache
        def get_report():
            return {"rows": 1}
        class Launcher:
            def apply(self, settings, physics):
                for name, value in settings.items():
                    setattr(get_settings(), name, value)
                for name, value in physics.items():
                    setattr(AcrobotEnv, name, value)
    """
    write_modules(tmp_path, config=config)
    source = """
        import config, safevec
        from tests.envs import Echo
        config.Launcher().apply({"gravity": 1.6}, {"dt": 0.1})
        config.get_start(), config.get_report()
        safevec.SafeVectorEnv([lambda: config.get_settings() and config.get_start() and Echo()], spares=0).close()
    """
    assert re.findall(r"^  `(.*?)`", run_script(tmp_path, source).stderr, re.MULTILINE) == [
        "config.get_settings.<cached>.gravity",
        "gymnasium.envs.classic_control.AcrobotEnv.dt",
    ]


def test_gymnasiums_constants_are_compared_however_they_were_patched(tmp_path):
    source = """
        from unittest import mock
        import gymnasium, safevec

        type(gymnasium.make("Acrobot-v1").unwrapped).LINK_MASS_2 = 3.0
        with mock.patch("gymnasium.envs.classic_control.acrobot.AcrobotEnv.dt", 0.1):
            safevec.SafeVectorEnv([lambda: gymnasium.make("Acrobot-v1")], spares=0).close()
    """
    warned = re.findall(r"AcrobotEnv\.(\w+)` is", run_script(tmp_path, source).stderr)
    assert sorted(warned) == ["LINK_MASS_2", "dt"]


def test_a_carried_setting_gets_no_warning_if_a_star_has_brought_its_library(tmp_path):
    write_modules(tmp_path, common="import numpy as np\nimport safevec\nfrom tests.envs import Echo")
    source = """
        from common import *
        np.seterr(all="raise")
        safevec.SafeVectorEnv([Echo], spares=0).close()
    """
    assert run_script(tmp_path, source).stderr == ""


def test_what_a_script_without_a_guard_registers_with_an_environments_module_gets_a_warning(tmp_path):
    world = """
        import functools
        class Term: ...
        def reward():
            return sum(each.weight for each in Term.__subclasses__())
        @functools.singledispatch
        def shape(value):
            return value
    """
    write_modules(tmp_path, world=world)
    source = """
        import safevec, world
        from tests.envs import Echo

        class Speed(world.Term):
            weight = 5

        @world.shape.register
        def _(value: int):
            return 10 * value

        safevec.SafeVectorEnv([lambda: world and Echo()], spares=0).close()
    """
    assert re.findall(r"`(.*?)`", run_script(tmp_path, source).stderr) == ["world.shape.register", "class Speed"]


@pytest.mark.parametrize(("level", "is_warned"), [("hard", True), ("easy", False)])
def test_a_functions_attribute_and_a_threads_variables_are_compared(tmp_path, level, is_warned):
    config = """
        import contextvars, threading
        LOCAL = threading.local()
        LOCAL.mode = "easy"
        MODE = contextvars.ContextVar("mode")
        MODE.set("easy")
        def load(level="easy"):
            if not hasattr(load, "level"):
                load.level = level
        def load_table():
            load_table.table = [1]
        def choose(level):
            load(level)
            load_table()
            MODE.set(level)
            LOCAL.mode = level
    """
    write_modules(tmp_path, config=config)
    source = f"""
        import config, safevec
        from tests.envs import Echo
        getattr(config, "choose")("{level}")
        safevec.SafeVectorEnv([lambda: config.load() or Echo()], spares=0).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert ("`config.load.<attributes>.level` differs" in errors) is is_warned
    assert ("`config.MODE` differs" in errors) is is_warned
    assert ("`config.LOCAL.mode` differs" in errors) is is_warned
    assert "load_table" not in errors


@pytest.mark.parametrize(
    ("patch", "name"),
    [
        ("for cls in (Car, cars.Truck):\n            cls.length = 9", "length"),
        ("for cls, key in {Car: 'length', cars.Truck: 'length'}.items():\n            setattr(cls, key, 9)", "length"),
        ("for each in ('Car', 'Truck'):\n            getattr(sys.modules['cars'], each).SPEED = 9", "SPEED"),
    ],
)
def test_a_librarys_class_is_compared_though_a_loop_or_a_call_has_led_to_it(tmp_path, patch, name):
    installed = tmp_path / "site-packages"
    installed.mkdir()
    cars = """
        import gymnasium
        class Car:
            length = SPEED = 1
        class Truck:
            length = SPEED = 2
        gymnasium.register("Road-v0", "cars:Car")
    """
    write_modules(installed, cars=cars)
    source = f"""
import sys
sys.path.insert(0, {str(installed)!r})
import cars, safevec
from cars import Car
from tests.envs import Echo

class Trainer:
    def configure(self):
        {patch}

if __name__ == "__main__":
    [Trainer][0]().configure()
    safevec.SafeVectorEnv([lambda: Car and Echo()], spares=0).close()
"""
    warned = re.findall(r"`cars\.([\w.]+)` is 9 here", run_script(tmp_path, source).stderr)
    assert sorted(warned) == [f"Car.{name}", f"Truck.{name}"]


@pytest.mark.parametrize(
    ("top_level", "is_warned"),
    [
        ("world.HOOKS.append(bonus)", True),
        ("world.reward = lambda: bonus()", True),
        ("@world.register\nclass Maze:\n    def reward(self): return SCALE", True),
        ("def patch():\n    def reward(): return SCALE\n    world.reward = reward\npatch()", True),
        ("random.seed(bonus())", False),
        ("random.seed(0)\nREWARDS = [bonus]", False),
    ],
)
def test_code_that_the_top_level_hands_over_gets_a_warning_if_the_main_block_changes_what_it_reads(
    tmp_path, top_level, is_warned
):
    write_modules(tmp_path, world="HOOKS = []\nreward = None\nregister = HOOKS.append")
    source = f"""
import random, safevec, world
from tests.envs import Echo
SCALE = STEPS = 1
def bonus():
    return SCALE
{top_level}
if __name__ == "__main__":
    SCALE = STEPS = 5
    safevec.SafeVectorEnv([lambda: world and Echo()], spares=0).close()
"""
    warned = re.findall(r"`__main__\.(.*)", run_script(tmp_path, source).stderr)
    assert warned == (["SCALE` is 5 here, and 1 there"] if is_warned else [])


@pytest.mark.parametrize(("inherited", "advice"), [([], ["['project.config']"]), (["project.config"], [])])
def test_a_setting_in_a_module_from_a_relative_import_is_known_by_its_full_name(tmp_path, inherited, advice):
    (tmp_path / "project").mkdir()
    train = f"""
        import safevec
        from tests.envs import Echo
        from . import config
        config.SCALE = 3
        safevec.SafeVectorEnv([lambda: config and Echo()], spares=0, inherit={inherited}).close()
    """
    write_modules(tmp_path / "project", config="SCALE = 1", train=train)
    assert re.findall(r"inherit=(\[.*?\])", run_python(tmp_path, "-m", "project.train").stderr) == advice


def test_other_containers_and_the_members_of_an_enum_are_compared(tmp_path):
    config = """
        import collections, enum, numpy as np
        class Settings(collections.UserDict): ...
        class WithMode(dict):
            def __init__(self):
                super().__init__(size=1)
                self.mode = "train"
        class Dotted(dict):
            def __init__(self):
                super().__init__(size=1)
                self.__dict__ = self
        class Item(enum.Enum):
            COIN = 1
            KEY = 2
            def __init__(self, reward):
                self.reward = reward
        def centred(mean):
            return lambda x: x - mean
        normalise = centred(np.zeros(1))
        SETTINGS = Settings(size=1)
        WITH_MODE = WithMode()
        DOTTED = Dotted()
        LAYERS = collections.ChainMap({"size": 1}, {"seed": 0})
        TASKS = collections.deque([{"goal": 1}, {"goal": 2}])
        NAMES = np.array(["a", "b"], object)
        SAME = [Settings(size=1), np.array(["a", None], object), Item.KEY]
        def load():
            global normalise
            normalise = centred(np.ones(1))
            SETTINGS["size"] = DOTTED.size = LAYERS["size"] = Item.COIN.reward = 5
            WITH_MODE.mode = "test"
            TASKS[0] = {"goal": 3}
            NAMES[0] = "c"
    """
    write_modules(tmp_path, config=config)
    source = """
        import config, safevec
        from tests.envs import Echo
        config.load()
        safevec.SafeVectorEnv([lambda: config and Echo()], spares=0).close()
    """
    assert re.findall(r"^  `config\.(.*?)`", run_script(tmp_path, source).stderr, re.MULTILINE) == [
        "DOTTED['size']",
        "Item.COIN.reward",
        "LAYERS.maps[0]['size']",
        "NAMES",
        "SETTINGS.data['size']",
        "TASKS[0]['goal']",
        "WITH_MODE.mode",
        "normalise.<closure>.mean",
    ]


def test_a_module_that_reads_the_script_gets_a_warning_if_the_main_block_has_changed_that(tmp_path):
    write_modules(tmp_path, world="def bonus():\n    from __main__ import BONUS\n    return BONUS")
    source = """
        import random, safevec, world
        from tests.envs import Echo
        BONUS = 1
        random.seed(0)
        if __name__ == "__main__":
            BONUS = 5
            safevec.SafeVectorEnv([lambda: world.bonus() and Echo()], spares=0).close()
    """
    assert re.findall(r"`(.*?)`", run_script(tmp_path, source).stderr) == ["__main__.BONUS"]


def test_the_number_of_a_descriptor_is_no_setting(tmp_path):
    write_modules(tmp_path, config="import os\nSAVED = os.dup(1)\nNULL = open(os.devnull)\nNUMBER = NULL.fileno()")
    source = """
        import os
        others = [os.dup(1) for _ in range(50)]
        import config, safevec
        from tests.envs import Echo
        safevec.SafeVectorEnv([lambda: config.SAVED and Echo()]).close()
    """
    assert "Warning" not in run_script(tmp_path, source).stderr


def test_indexes_time_zones_and_other_data_of_libraries_are_compared(tmp_path):
    pytest.importorskip("pandas")
    pytest.importorskip("scipy")
    config = """
        import array, datetime
        import numpy as np, pandas as pd, scipy.sparse

        def make(number):
            return {
                "array": array.array("d", [number]),
                "bytes": bytearray([number]),
                "days": pd.date_range(f"202{number}", periods=500),
                "labels": pd.Categorical([str(number)]),
                "offset": pd.offsets.Day(number),
                "period": pd.Period(f"202{number}"),
                "polynomial": np.poly1d([number, 2]),
                "sparse": number * scipy.sparse.eye(3).tocsr(),
                "zone": datetime.timezone(datetime.timedelta(hours=number)),
            }

        CHANGED = make(1)
        SAME = make(1)

        def load():
            CHANGED.update(make(2))
    """
    write_modules(tmp_path, config=config)
    source = """
        import config, safevec
        from tests.envs import Echo
        config.load()
        safevec.SafeVectorEnv([lambda: config and Echo()], spares=0).close()
    """
    warned = re.findall(r"`config.(\w+)\['(\w+)'\]` differs", run_script(tmp_path, source).stderr)
    keys = ["array", "bytes", "days", "labels", "offset", "period", "polynomial", "sparse", "zone"]
    assert warned == [("CHANGED", key) for key in keys]


@pytest.mark.parametrize("factory_imports_it_too", [False, True])
def test_a_plug_in_that_only_the_trainer_has_imported_by_a_computed_name_gets_a_warning(
    tmp_path, factory_imports_it_too
):
    core = "class Term:\n    pass\n\ndef terms():\n    return Term.__subclasses__()"
    write_modules(tmp_path, core=core, hard_task="import core\nclass Penalty(core.Term):\n    pass")
    source = f"""
        import importlib, core, safevec
        from tests.envs import Echo

        def load(task):
            importlib.import_module(task + "_task")

        def make():
            if {factory_imports_it_too}:
                load("hard")
            core.terms()
            return Echo()

        load("hard")
        safevec.SafeVectorEnv([make], spares=0).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert ("`core.Term.__subclasses__()` differs" in errors) is not factory_imports_it_too
    assert "inherit=" not in errors


def test_one_changed_cell_of_a_large_map_or_table_gets_a_warning(tmp_path):
    world = """
        import numpy as np, pandas as pd
        GRID, UNCHANGED = np.zeros((2000, 2000)), np.ones((2000, 2000)).T
        PRICES = pd.DataFrame(np.zeros((500_000, 4)))

        def place_goal():
            GRID[701, 703] = 1
            PRICES.iloc[701, 3] = 1
    """
    write_modules(tmp_path, world=world)
    source = """
        import safevec, world
        from tests.envs import Echo

        def make():
            env = Echo()
            env.grid = world.GRID
            return env

        world.place_goal()
        safevec.SafeVectorEnv([make], spares=0).close()
    """
    assert re.findall(r"^  `world\.(\w+)` differs", run_script(tmp_path, source).stderr, re.M) == ["GRID", "PRICES"]


def test_a_seed_that_the_trainer_has_spawned_gets_a_warning(tmp_path):
    seeds = """
        import numpy as np
        GENERATOR = np.random.default_rng(0)
        SEQUENCE = np.random.SeedSequence(0)
        UNUSED = np.random.SeedSequence()
    """
    write_modules(tmp_path, seeds=seeds)
    source = """
        import safevec, seeds
        from tests.envs import Echo
        seeds.GENERATOR.spawn(2)
        seeds.SEQUENCE.spawn(2)
        safevec.SafeVectorEnv([lambda: seeds and Echo()], spares=0).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert "`seeds.GENERATOR` differs" in errors
    assert "`seeds.SEQUENCE` differs" in errors
    assert "UNUSED" not in errors


def test_a_large_table_hides_no_setting_that_comes_after_it(tmp_path):
    config = """
        def make_levels():
            return {level: {cell: 0 for cell in range(30)} for level in range(1000)}

        LEVELS = make_levels()
        SCALE = 1
        WORLD = {"levels": make_levels(), "wind": 0}

        def load():
            global SCALE
            SCALE = WORLD["wind"] = 2
    """
    write_modules(tmp_path, config=config)
    source = """
        import config, safevec
        from tests.envs import Echo
        config.load()
        safevec.SafeVectorEnv([lambda: config and Echo()], spares=0).close()
    """
    warned = re.findall(r"^  `config\.(.*?)`", run_script(tmp_path, source).stderr, re.MULTILINE)
    assert warned == ["SCALE", "WORLD['wind']"]


def test_a_parser_is_compared_by_its_defaults(tmp_path):
    config = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--gravity", default=9.8)
        parser.add_argument("--wind", default=0)

        def load():
            parser.add_argument("--steps", default=5)
            parser.set_defaults(gravity=1.6)
    """
    write_modules(tmp_path, config=config)
    source = """
        import config, safevec
        from tests.envs import Echo
        config.load()
        safevec.SafeVectorEnv([lambda: config and Echo()], spares=0).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert re.findall(r"^  `config\.parser\.(.*)", errors, re.MULTILINE) == [
        "get_default('gravity')` is 1.6 here, and 9.8 there",
        "get_default('steps')` is 5 here, and not there",
    ]
    assert "inherit=" not in errors


@pytest.mark.parametrize(("in_main_block", "warned"), [("pass", []), ("world.use('minus')", ["world.TERM"])])
def test_a_lambda_from_the_top_level_is_equal_to_the_reruns_and_to_no_other(tmp_path, in_main_block, warned):
    world = """
        TERM = None
        CHOICES = {}
        def use(name):
            global TERM
            TERM = CHOICES[name]
    """
    write_modules(tmp_path, world=world)
    source = f"""
        import numpy as np, safevec, world
        from tests.envs import Echo

        world.CHOICES["plus"] = lambda speeds: [np.tanh(each) + 1 if each else 0 for each in np.abs(speeds)]
        world.CHOICES["minus"] = lambda speeds: [np.tanh(each) - 1 if each else 0 for each in np.abs(speeds)]
        world.use("plus")

        if __name__ == "__main__":
            {in_main_block}
            safevec.SafeVectorEnv([lambda: world and Echo()], spares=0).close()
    """
    assert re.findall(r"`(.*?)` differs", run_script(tmp_path, source).stderr) == warned


def test_the_many_differences_of_one_table_leave_room_for_the_next_setting(tmp_path):
    config = """
        PRICES = dict.fromkeys(range(50), 1)
        WIND = 0
        def load():
            global WIND
            PRICES.update(dict.fromkeys(PRICES, 2))
            WIND = 3
    """
    write_modules(tmp_path, config=config)
    source = """
        import config, safevec
        from tests.envs import Echo
        config.load()
        safevec.SafeVectorEnv([lambda: config and Echo()], spares=0).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert re.findall(r"^  `config\.(.*?)`", errors, re.MULTILINE)[:3] == ["PRICES[0]", "WIND", "PRICES[1]"]
    assert "and 39 more" in errors


def test_a_line_that_has_run_twice_is_named_once(tmp_path):
    write_modules(tmp_path, config="WIND = 0", world="SIZE = 1")
    source = """
        import config, safevec, world
        from tests.envs import Echo

        def override(module, name, value):
            setattr(module, name, value)

        override(config, "WIND", 1)
        override(world, "SIZE", 2)
        safevec.SafeVectorEnv([lambda: config and world and Echo()], spares=0).close()
    """
    assert run_script(tmp_path, source).stderr.count("`setattr(...)` changes an imported module") == 1
