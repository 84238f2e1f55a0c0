import ast

import pytest

from safevec._inheritance.source.harmless import makes_no_setting
from safevec._inheritance.source.script_analysis import analyse

IMPORTS = "import os, sys, torch, simlib\nimport numpy as np\nimport gymnasium as gym\nfrom simlib import config\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("simlib.GRAVITY = 1.6", "certain"),
        ("simlib.GRAVITY *= 2", "certain"),
        ("config['g'], other = 1, 2", "certain"),
        ("alias = simlib.config\nalias.g = 1", "certain"),
        ("setattr(simlib, 'g', 1)", "certain"),
        ("simlib.set_gravity(1.6)", "certain"),
        ("if True:\n    for _ in 'a':\n        simlib.g = 1", "certain"),
        ("def setup():\n    simlib.g = 1\nsetup()", "certain"),
        ("alias: dict = config\nalias['g'] = 1", "certain"),
        ("def moon(table):\n    table['g'] = 1\nmoon(config)", "certain"),
        ("from simlib import *\nTABLE['g'] = 1", "certain"),
        ("from simlib import *\nmine = {}\nmine['g'] = len(mine)", None),
        ("from simlib import *\nlogging.root.level = 10", "possible"),
        ("np.random.seed(0)", "possible"),
        ("handle = simlib.init()", "possible"),
        ("@simlib.plugin\nclass Mine: pass", "possible"),
        ("torch.backends.cudnn.deterministic = True", "possible"),
        ("def later():\n    simlib.g = 1", None),
        ("os.environ['A'] = 'b'\nsys.path.insert(0, 'x')", None),
        ("gym.register('A-v0', 'a:B')", None),
        ("from gymnasium.envs.registration import registry\ndel registry['A-v0']", None),
        ("table = np.zeros(3)\ntable[0] = 1\nprint(table)", None),
    ],
)
def test_what_counts_as_changing_outside_state(source, expected):
    found = {"certain" if effect.certain else "possible" for effect in analyse(ast.parse(IMPORTS + source)).effects}
    assert found == ({expected} if expected else set())


def test_only_modules_that_are_imported_for_their_effect_come_along():
    source = (
        "import torch, json, used, plugin, pkg.extra, ale_py, gymnasium\nused.f(pkg)\ngymnasium.register_envs(ale_py)"
    )
    assert analyse(ast.parse(source)).effect_imports == ["plugin", "pkg.extra", "ale_py"]


@pytest.mark.parametrize(
    ("source", "is_harmless"),
    [
        ("collections.Iterable = collections.abc.Iterable", False),
        ("pathlib.PosixPath = pathlib.WindowsPath", False),
        ("alias = pathlib.Path\nalias.name = 'a'", False),
        ("for each in (pathlib.Path,):\n    each.name = 'a'", False),
        ("del collections.OrderedDict", False),
        ("def make(activation=torch.nn.ReLU()): ...", True),
        ("DEVICE = 'mps' if torch.backends.mps.is_available() else 'cpu'", True),
        ("class Config:\n    size: int = 1\nCONFIG = Config()", True),
        ("class Config:\n    def __init__(self):\n        simlib.g = 1\nCONFIG = Config()", False),
        ("class Config(simlib.Base):\n    size: int = 1\nCONFIG = Config()", False),
        ("def setup():\n    simlib.set_gravity(1)\nsetup()", False),
        ("table = {'a': {}}\ntable['a']['b'] = 1", True),
        ("os.environ['A'] = 'b'\nsys.path = ['x'] + sys.path", True),
    ],
)
def test_a_patch_of_a_module_whose_functions_are_harmless_is_a_setting(source, is_harmless):
    assert makes_no_setting(ast.parse(f"{IMPORTS}import collections, pathlib\n{source}").body) is is_harmless
