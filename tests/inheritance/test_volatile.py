"""A value from a clock, or in a cache, gets no warning, unless the user's code may have replaced it."""

import re
import sys
from types import ModuleType

import pytest

from safevec._inheritance.lost.volatile import volatile_names
from tests.support import run_script, write_modules

DATACLASS = "@dataclass\nclass Settings:\n    size: int = 1\n    seed: float = time.time()\n"


@pytest.fixture
def volatile(tmp_path, monkeypatch):
    def read(source):
        write_modules(tmp_path, config=source)
        module = ModuleType("config")
        module.__file__ = str(tmp_path / "config.py")
        monkeypatch.setitem(sys.modules, "config", module)
        return volatile_names("config")

    return read


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("SEED = time.time()\ndef parse(seed):\n    global SEED\n    SEED = seed", set()),
        ("SEED = time.time()\ndef parse(given):\n    globals().update(given)", set()),
        ("C = {'end': date.today()}\ndef load(given):\n    C.update(given)", set()),
        ("C = {'end': date.today()}\ndef put(key, value):\n    C[key] = value", set()),
        ("C = {'end': date.today()}\ndef put(value):\n    C['end'] = value", set()),
        (f"{DATACLASS}C = Settings()\ndef parse():\n    parser.parse_args(namespace=C)", {"Settings.seed"}),
        (f"{DATACLASS}    def load(self, given):\n        vars(self).update(given)\nC = Settings()", set()),
        (f"{DATACLASS}C = Settings()", {"Settings.seed", "C.seed"}),
        ("OPENS = datetime.time(9, 30)\nNOW = datetime.now().time()", {"NOW"}),
        ("SEED = time.time()\ndef local(seed):\n    SEED = seed", {"SEED"}),
        ("C = {'start': time.time(), 'n': 0}\ndef count(n):\n    C['n'] = n", {"C.start"}),
        (
            "class Timer:\n    def __init__(self):\n        self.start = time.time()\nT = Timer()",
            {"Timer.start", "T.start"},
        ),
        ("class Timer:\n    def __init__(me):\n        me.start = time.time()", {"Timer.start"}),
        (
            "def load():\n    t = time.time()\n    c = read()\n    print(time.time() - t)\n    return c\nC = load()",
            set(),
        ),
        ("def load():\n    c = read()\n    if time.time() > 5: log.warning('slow')\n    return c\nC = load()", set()),
        ("def load():\n    c = read()\n    if time.time() > 5: c.clear()\n    return c\nC = load()", {"C"}),
        ("def load():\n    c = read()\n    c['run'] = time.time()\n    return c\nC = load()", {"load.run", "C.run"}),
        ("def load():\n    t = time.time()\n    c = [t]\n    return c\nC = load()", {"C"}),
        ("def load():\n    c = []\n    c.append(time.time())\n    return c\nC = load()", {"C"}),
        ("class Run:\n    start: float = field(default_factory=time.time)\nR = Run()", {"Run.start", "R.start"}),
    ],
)
def test_which_values_come_from_a_clock_alone(volatile, source, expected):
    functions = set(re.findall(r"def (\w+)", source))  # One that reads such a value counts as a clock itself.
    assert volatile(source).from_sources - functions == expected


def test_a_dict_that_is_loaded_too_is_no_cache(volatile):
    source = """
        SQUARES, VALUES = {}, {}
        def get(key):
            if key not in VALUES:
                VALUES[key] = DEFAULTS[key]
            if key not in SQUARES:
                SQUARES[key] = key**2
        def load(given):
            for key, value in given:
                VALUES[key] = value
    """
    assert volatile(source).caches == {"SQUARES"}


def test_an_attribute_that_a_method_fills_from_no_argument_is_a_cache(volatile):
    source = """
        class World:
            table = level = None
            def __init__(self, level):
                if World.table is None:
                    World.table = self.compute()
                if World.level is None:
                    World.level = level
    """
    assert volatile(source).caches == {"World.table"}


def test_defaults_that_the_module_or_the_script_replaces_get_a_warning(tmp_path):
    config = """
        import functools, time
        STARTED = SEED = time.time()
        RANGE = {"end": time.time()}
        def parse(seed):
            global SEED
            SEED = seed
        @functools.cache
        def get_config():
            return {"scale": 1}
        def apply(overrides):
            get_config().update(overrides)
    """
    write_modules(tmp_path, config=config)
    source = """
        import config, safevec
        from tests.envs import Echo
        config.parse(42)
        config.RANGE.update(end=80)
        config.apply({"scale": 5})
        safevec.SafeVectorEnv([lambda: config and Echo()], spares=0).close()
    """
    warned = re.findall(r"`(.*?)`", run_script(tmp_path, source).stderr)
    assert warned == ["get_config().update(...)", "config.RANGE['end']", "config.SEED"]


def test_what_another_module_replaces_gets_a_warning_though_it_was_made_with_the_time(tmp_path):
    config = """
        import time
        def defaults():
            return {"gravity": 9.8, "started": time.time()}
        WORLD = defaults()
        SEED = time.time()
        began = time.time()
    """
    cli = """
        import config
        def parse():
            config.WORLD["gravity"] = 1.6
            config.SEED = 3
        class Timer:
            def restart(self):
                self.began = 0
    """
    write_modules(tmp_path, config=config, cli=cli)
    source = """
        import cli, config, safevec
        from tests.envs import Echo
        cli.parse()
        safevec.SafeVectorEnv([lambda: config and Echo()], spares=0).close()
    """
    warned = re.findall(r"`(.*?)`", run_script(tmp_path, source).stderr)
    assert warned == ["config.SEED", "config.WORLD['gravity']"]


@pytest.mark.parametrize(
    ("beginning", "expected"),
    [("random.seed(0)\nimport world", ["world.GOAL"]), ("import world\nrandom.seed(0)", [])],
)
def test_a_draw_at_an_import_is_compared_if_the_script_has_seeded_before(tmp_path, beginning, expected):
    write_modules(tmp_path, world="import random, time\nGOAL = random.random()\nSTARTED = time.time()")
    source = f"""
import random, safevec
from tests.envs import Echo
{beginning}
safevec.SafeVectorEnv([lambda: world and Echo()], spares=0).close()
"""
    assert re.findall(r"`(.*?)`", run_script(tmp_path, source).stderr) == expected


def test_an_environments_module_that_names_a_folder_after_the_time_gets_a_warning(tmp_path):
    write_modules(
        tmp_path,
        shared="import os, time\nNOW = time.strftime('%H%M%S')\nos.makedirs(f'runs/{NOW}', exist_ok=True)",
        own="import os, time\nos.makedirs(f'runs/{os.getpid()}-{time.time()}')\nos.makedirs('logs', exist_ok=True)",
        fixed="import datetime, os\nDAY = datetime.date(2020, 1, 1)\nos.makedirs(DAY.strftime('%Y'), exist_ok=True)",
    )
    source = """
        import fixed, own, shared, safevec
        from tests.envs import Echo
        safevec.SafeVectorEnv([lambda: fixed and own and shared and Echo()], spares=0).close()
    """
    assert re.findall(r"(\w+, line \d): this makes a folder", run_script(tmp_path, source).stderr) == ["shared, line 3"]


def test_what_is_made_at_its_first_use_is_compared_once_a_worker_has_it(tmp_path):
    config = """
        import numpy as np
        def singleton(cls):
            instances = {}
            def get(**settings):
                return instances.setdefault(cls, cls(**settings))
            return get
        @singleton
        class Physics:
            def __init__(self, gravity=9.8, wind=0):
                self.gravity, self.wind = gravity, wind
        _files = {}
        def get(name):
            if name not in _files:
                _files[name] = {"scale": 1, "size": 2}
            return _files[name]
        SEEDED, SAME, UNSEEDED = np.random.RandomState(0), np.random.RandomState(0), np.random.RandomState()
    """
    write_modules(tmp_path, config=config)
    source = """
        import config, safevec
        from tests.envs import Echo

        class World(Echo):
            def step(self, action):
                config.Physics(), config.get("used")
                return super().step(action)

        config.Physics(gravity=1.6)
        config.get("used")["scale"] = 5
        config.get("unused")
        config.SEEDED.seed(7)
        with safevec.SafeVectorEnv([World], spares=0) as envs:
            envs.reset()
            envs.step([0])
    """
    assert re.findall(r"^  `config\.(.*?)`", run_script(tmp_path, source).stderr, re.MULTILINE) == [
        "SEEDED",
        "Physics.<closure>.instances[Physics].gravity",
        "_files['used']['scale']",
    ]
