"""Packed environments that change data which they share get a warning, since the stock classes give each a copy."""

import copy
import functools
import logging
import multiprocessing
import os
import random
import re
import sys
import threading
import warnings
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

from safevec import SafeVectorEnv, env_context
from tests.envs import Echo
from tests.sharing.envs import Gravity
from tests.sharing.ticking import WAYS_TO_A_MODULE, write_ticking_world
from tests.support import long, run_script, write_modules


def holding(data, change):
    """Return a factory of environments that keep ``data()``, and change it in their third step."""

    class Holder(Echo):
        def __init__(self):
            super().__init__()
            self.data = data()
            self.count = 0

        def step(self, action):
            self.count += 1
            if self.count == 3:
                change(self.data)
            return super().step(action)

    return Holder


def play(factory, steps=4):
    with SafeVectorEnv([factory] * 2, n_workers=1, spares=0) as envs:
        envs.reset(seed=0)
        for _ in range(steps):
            envs.step(np.zeros(2, int))


@pytest.mark.parametrize(
    ("data", "change", "name"),
    [
        ({"cash": 100}, lambda data: data.update(cash=data["cash"] - 10), r"Holder.data\['cash'\]"),
        (np.ones(10), lambda data: data.fill(0), "Holder.data"),
        (np.ones(2_000_000), lambda data: data.fill(0), "Holder.data"),
        (np.random.default_rng(0), lambda data: data.random(), "Holder.data"),
        (iter(range(99)), next, "Holder.data"),
    ],
)
def test_a_change_to_captured_data_is_named(data, change, name):
    with pytest.warns(UserWarning, match=f"environments 0 and 1 .* has changed: {name}. Their"):
        play(holding(lambda: data, change))


def choosing(levels, then):
    """Return a factory of environments that go on to the next of these levels in each step, and call ``then``."""

    class Chooser(Echo):
        def __init__(self):
            super().__init__()
            self.levels = levels
            self.stage = levels[0]
            self.count = 0

        def step(self, action):
            self.count += 1
            self.stage = self.levels[self.count % len(self.levels)]
            then(self)
            return super().step(action)

    return Chooser


@pytest.mark.parametrize(
    "level",
    [
        lambda k: [k] * 3,
        lambda k: {"size": k},
        lambda k: SimpleNamespace(size=k),
        lambda k: pytest.importorskip("pandas").DataFrame({"size": [k]}),
        np.random.default_rng,
    ],
    ids=["list", "dict", "object", "table", "generator"],
)
def test_pointing_an_attribute_at_another_shared_object_gets_no_warning(level):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        play(choosing([level(k) for k in range(3)], lambda env: None))
        play(choosing([level(0)], lambda env: setattr(env, "levels", [level(7)])))


@pytest.mark.parametrize("changed", [0, 1, 2])
def test_a_change_to_a_shared_object_is_named_wherever_the_attribute_points(changed):
    def grow(env):
        env.levels[changed].size += 1

    with pytest.warns(UserWarning, match=r"has changed: Chooser\.\S+\.size\. Their"):
        play(choosing([SimpleNamespace(size=k) for k in range(3)], grow))


def test_a_write_into_a_captured_table_is_named():
    table = pytest.importorskip("pandas").DataFrame({"close": [1.0, 2.0]})
    with pytest.warns(UserWarning, match=r"has changed: Holder.data\. Their"):
        play(holding(lambda: table, lambda data: data.replace(1.0, 3.0, inplace=True)))


def test_what_the_first_factory_uses_up_is_named():
    settings = {"length": 3}
    with pytest.warns(UserWarning, match=r"has changed: settings\. Their"):
        play(lambda: Echo(settings.pop("length", 5)))
    with pytest.warns(UserWarning, match=r"has changed: levels\. Their"):
        play(functools.partial(lambda levels: Echo(levels.pop()), levels=[3, 5]))


@pytest.mark.parametrize("steps", [3, 4], ids=["at the close", "in a step"])
def test_draws_from_the_global_generators_get_a_warning(steps):
    with pytest.warns(UserWarning, match="share the global random generators"):
        play(holding(lambda: None, lambda _: np.random.rand()), steps)


def test_only_seeding_the_global_generators_gets_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        play(holding(lambda: None, lambda _: (np.random.seed(1), random.seed(1))))


def test_a_change_that_the_last_environments_call_undoes_is_named():
    settings = {"gravity": 1.0}
    envs = SafeVectorEnv([lambda: Gravity(settings)] * 3, n_workers=1, spares=0)
    with envs, pytest.warns(UserWarning, match=r"has changed: Gravity.settings\['gravity'\]"):
        envs.set_attr("gravity", [0.5, 0.75, 1.0])


@pytest.mark.simulators
def test_a_function_that_numba_compiles_at_its_first_call_gets_no_warning():
    double = pytest.importorskip("numba").njit(lambda number: 2 * number)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        play(holding(lambda: double, lambda function: function(1)))


def test_a_copy_and_data_that_is_only_read_get_no_warning():
    prices = np.ones(10)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        play(holding(lambda: (prices, copy.deepcopy(prices)), lambda data: data[1].fill(data[0].sum())))


def test_what_a_factory_or_a_class_changes_is_named_and_a_cache_is_not(tmp_path):
    source = """
        import safevec
        from tests.envs import Echo

        CONFIG = {"rank": 0}
        LEVELS = {}
        WINDOW = None

        class World(Echo):
            built = 0

            def __init__(self):
                global WINDOW
                super().__init__()
                self.config = CONFIG
                World.built += 1
                LEVELS.setdefault(CONFIG["rank"], [])
                WINDOW = "open" if CONFIG["rank"] else None

        def make():
            CONFIG["rank"] = safevec.env_context().index
            return World()

        safevec.SafeVectorEnv([make] * 2, n_workers=1).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert "World.config['rank'], World.built. Their" in errors
    assert "LEVELS" not in errors
    assert "WINDOW" not in errors


def test_a_global_table_of_visits_is_named(tmp_path):
    source = """
        import collections, safevec
        from tests.envs import Echo

        VISITS = collections.Counter()

        class World(Echo):
            def step(self, action):
                VISITS[int(action)] += 1
                return super().step(action)

        with safevec.SafeVectorEnv([World] * 2, n_workers=1) as envs:
            envs.reset()
            envs.step([0, 0])
            envs.step([0, 0])
    """
    assert "has changed: the global VISITS. Their" in run_script(tmp_path, source).stderr


def test_a_variable_and_a_directory_that_each_factory_sets_are_named(tmp_path):
    def make():
        rank = str(env_context().index)
        os.environ["RANK"] = rank
        (tmp_path / rank).mkdir()
        os.chdir(tmp_path / rank)
        return Echo()

    with pytest.warns(UserWarning, match="share the working directory, the variable RANK, which a later"):
        play(make)


def test_an_output_and_a_log_file_that_each_factory_sets_are_named(tmp_path):
    def make():
        rank = env_context().index
        sys.stdout = (tmp_path / f"{rank}.out").open("w")
        logging.getLogger("world").addHandler(logging.FileHandler(tmp_path / f"{rank}.log"))
        logging.getLogger(f"own{rank}").addHandler(logging.FileHandler(tmp_path / f"own{rank}.log"))
        return Echo()

    with pytest.warns(UserWarning, match="share sys.stdout, the handlers of the logger 'world', which a later"):
        play(make)


def test_a_librarys_constant_that_each_factory_sets_is_named(tmp_path):
    source = """
        import safevec
        from gymnasium.envs.classic_control import AcrobotEnv
        from tests.envs import Echo

        def make():
            AcrobotEnv.LINK_MASS_2 = 1 + safevec.env_context().index
            return Echo()

        safevec.SafeVectorEnv([make] * 2, n_workers=1, spares=0).close()
    """
    assert re.search(r"share `gymnasium.*AcrobotEnv.LINK_MASS_2`, which a later", run_script(tmp_path, source).stderr)


def test_what_only_a_later_task_sets_is_named_and_nothing_twice():
    def make():
        os.environ["RANK"] = str(env_context().index)
        os.environ["TASK"] = ["highway", "highway", "parking", "parking"][env_context().index]
        return Echo()

    with pytest.warns(UserWarning, match="a later factory") as caught:
        SafeVectorEnv([make] * 4, n_workers=1).close()
    assert [str(each.message).partition(", which")[0] for each in caught] == [
        "environments 0 and 1 run in one worker and share the variable RANK",
        "environments 0 and 3 run in one worker and share the variable TASK",
    ]


@pytest.mark.parametrize(("tasks", "pair"), [("eehh", "2 and 3"), ("eheh", "1 and 3")])
def test_data_that_only_a_later_task_shares_is_named(tasks, pair):
    class Hard(Echo):
        def __init__(self, visits):
            super().__init__()
            self.visits = visits

        def step(self, action):
            self.visits[0] += 1
            return super().step(action)

    visits = np.zeros(1)
    factories = [{"e": Echo, "h": lambda: Hard(visits)}[task] for task in tasks]
    with (
        pytest.warns(UserWarning, match=f"environments {pair} .* has changed: .*visits"),
        SafeVectorEnv(factories, n_workers=1) as envs,
    ):
        envs.reset()
        envs.step([0] * 4)


def test_a_level_and_numpys_error_handling_that_each_factory_sets_are_named():
    def make():
        is_first = env_context().index == 0
        np.seterr(over="raise" if is_first else "ignore")
        logging.getLogger("world").setLevel(logging.INFO if is_first else logging.ERROR)
        return Echo()

    with pytest.warns(UserWarning, match="share np.seterr, the level of the logger 'world', which a later"):
        play(make)


@pytest.mark.parametrize(("seed", "samples", "is_warned"), [(0, True, True), (0, False, False), (None, True, False)])
def test_a_shared_space_is_named_if_it_is_seeded_and_sampled(seed, samples, is_warned):
    space = gymnasium.spaces.Discrete(5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        play(holding(lambda: space, lambda held: (held.seed(seed), samples and held.sample())))
    assert any("share data that has changed" in str(each.message) for each in caught) is is_warned


@pytest.mark.parametrize("to_a_file", [True, False])
def test_a_log_handler_that_each_factory_adds_again_is_named(tmp_path, to_a_file):
    def make():
        handler = logging.FileHandler(tmp_path / "all.log") if to_a_file else logging.StreamHandler()
        logging.getLogger("world").addHandler(handler)
        return Echo()

    with pytest.warns(UserWarning, match="share the handlers of the logger 'world', which a later"):
        play(make)


@pytest.mark.parametrize("name", [os.getpid, lambda: multiprocessing.current_process().name], ids=["id", "name"])
def test_a_file_that_only_the_process_names_gets_a_warning(tmp_path, name):
    with pytest.warns(UserWarning, match=r"same process id and name, and so several of them write to .*\d\.csv"):
        play(holding(lambda: None, lambda _: (tmp_path / f"{name()}.csv").write_text("row")))


def test_a_file_with_the_process_id_and_the_index_gets_no_warning(tmp_path):
    def write(_):
        for _ in range(2):
            (tmp_path / f"{os.getpid()}-{env_context().index}.csv").write_text("row")

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        play(holding(lambda: None, write))
    assert len(list(tmp_path.iterdir())) == 2


def test_a_file_that_an_environments_thread_writes_during_a_neighbours_turn_gets_no_warning(tmp_path):
    def write(_):
        first_ones_file = tmp_path / f"{os.getpid()}-0.csv"
        thread = threading.Thread(target=first_ones_file.write_text, args=["row"])
        thread.start()
        thread.join()

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        play(holding(lambda: None, write))
    assert len(list(tmp_path.iterdir())) == 1


def test_a_module_that_only_the_factories_import_is_watched(tmp_path):
    write_modules(tmp_path, simulator="GRAVITY = 0")
    source = """
        import safevec
        from tests.envs import Echo

        def make():
            import simulator
            simulator.GRAVITY = 1 + safevec.env_context().index
            return Echo()

        safevec.SafeVectorEnv([make] * 2, n_workers=1, spares=0).close()
    """
    assert "share data that has changed: simulator.GRAVITY. Their" in run_script(tmp_path, source).stderr


TWO_IN_A_WORKER = """
import safevec, world
from tests.envs import Echo

with safevec.SafeVectorEnv([{factories}], n_workers=1, spares=0) as envs:
    envs.reset()
    for _ in range(4):
        envs.step([0, 0])
"""


@pytest.mark.parametrize(("top_level", "method", "advance"), WAYS_TO_A_MODULE)
def test_a_modules_counter_is_named_once_however_the_environments_reach_it(tmp_path, top_level, method, advance):
    write_ticking_world(tmp_path, top_level, method, advance)
    errors = run_script(tmp_path, TWO_IN_A_WORKER.format(factories="world.World, world.World")).stderr
    assert len(re.findall(r"share data that has changed: [\w. ]*TICKS\. Their", errors)) == errors.count("TICKS") == 1


@pytest.mark.parametrize(
    ("advance", "factories"),
    [
        pytest.param("advance()", "world.World, Echo", id="only the first uses it"),
        pytest.param("advance()", "Echo, world.World", id="only the second uses it"),
        pytest.param("square(action)", "world.World, world.World", id="it is a cache"),
    ],
)
def test_a_module_gets_no_warning_unless_neighbours_share_its_state(tmp_path, advance, factories):
    write_ticking_world(tmp_path, "from clock import advance, square", "", advance)
    assert "share" not in run_script(tmp_path, TWO_IN_A_WORKER.format(factories=factories)).stderr


def test_a_large_grid_of_objects_hides_no_counter_of_a_module(tmp_path):
    world = """
        from types import SimpleNamespace
        from tests.envs import Echo

        TICKS = 0

        class World(Echo):
            def __init__(self):
                super().__init__()
                self.cells = [[SimpleNamespace(is_wall=False) for _ in range(150)] for _ in range(150)]

            def step(self, action):
                global TICKS
                TICKS += 1
                return super().step(action)
    """
    write_modules(tmp_path, world=world)
    errors = run_script(tmp_path, TWO_IN_A_WORKER.format(factories="world.World, world.World")).stderr
    assert "share data that has changed: the global TICKS" in errors


def test_a_function_and_a_class_that_environments_hold_get_no_warning(tmp_path):
    world = """
        from tests.envs import Echo

        def dense(action):
            return action

        class Settings:
            gravity = 10

        class World(Echo):
            def __init__(self):
                super().__init__()
                self.reward = dense
                self.settings = Settings
    """
    write_modules(tmp_path, world=world)
    assert "share" not in run_script(tmp_path, TWO_IN_A_WORKER.format(factories="world.World, world.World")).stderr


def test_a_key_that_a_factory_adds_to_the_scripts_settings_gets_a_warning(tmp_path):
    source = """
        import safevec
        from tests.envs import Echo

        SETTINGS = {"name": "small"}
        LOADED = {}

        def make():
            LOADED.setdefault("small", 1)
            return Echo(SETTINGS.setdefault("length", safevec.env_context().index))

        safevec.SafeVectorEnv([make] * 2, n_workers=1, spares=0).close()
    """
    assert "share data that has changed: SETTINGS. Their" in run_script(tmp_path, source).stderr


def test_the_trainers_action_space_has_the_first_environments_seed_though_neighbours_share_it():
    class Seeded(Echo):
        action_space = gymnasium.spaces.Discrete(10**9)

        def __init__(self):
            super().__init__()
            self.action_space.seed(env_context().index + 5)

    with SafeVectorEnv([Seeded] * 3, n_workers=1, spares=0) as envs:
        assert envs.single_action_space.sample() == gymnasium.spaces.Discrete(10**9, seed=5).sample()


@pytest.mark.parametrize(("rate", "is_warned"), [(lambda: 10 + env_context().index, True), (lambda: 10, False)])
def test_metadata_that_neighbours_inherit_from_gymnasium_gets_a_warning_if_it_differs(recwarn, rate, is_warned):
    def make():
        env = Echo()
        env.metadata["render_fps"] = rate()
        return env

    play(make)
    assert any("share the dict `metadata`" in str(each.message) for each in recwarn) is is_warned


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_distribution_that_gets_each_environments_generator_is_warned_of_if_it_is_shared(recwarn, is_shared):
    stats = pytest.importorskip("scipy.stats")
    shared = stats.poisson(5)

    def draw(demand):
        demand.random_state = np.random.default_rng(0)
        demand.rvs()

    play(holding(lambda: shared if is_shared else stats.poisson(5), draw))
    warned = [str(each.message) for each in recwarn if "data that has changed" in str(each.message)]
    assert ["Holder.data.dist._random_state" in text for text in warned] == ([True] if is_shared else [])


@pytest.mark.parametrize("make", ["date_range('2020', periods=50)", "Timestamp('2020')", "Period('2020-01-01')"])
@pytest.mark.parametrize("days", [0, 7])
def test_pandas_dates_that_replace_others_in_a_shared_dict_are_named_if_they_differ(recwarn, make, days):
    pandas = pytest.importorskip("pandas")
    settings = {"start": eval(make, vars(pandas))}
    play(holding(lambda: settings, lambda data: data.update(start=data["start"] + pandas.offsets.Day(days))))
    assert any("changed: Holder.data['start']" in str(each.message) for each in recwarn) is bool(days)


@pytest.mark.parametrize("loads", [True, long(False)])
def test_a_shared_network_is_named_if_it_gets_new_weights(recwarn, loads):
    import torch

    opponent = torch.nn.Linear(2, 2)
    weights = torch.nn.Linear(2, 2).state_dict()
    play(
        holding(lambda: opponent, lambda network: network.load_state_dict(weights) if loads else network(torch.ones(2)))
    )
    assert any("changed: Holder.data._parameters['weight']" in str(each.message) for each in recwarn) is loads


def test_a_shared_space_gets_no_warning_if_each_environment_samples_a_copy(recwarn):
    space = gymnasium.spaces.Discrete(5)

    def sample_a_copy(held):
        held["goals"] = copy.deepcopy(space)
        held["goals"].seed(0)
        held["goals"].sample()

    play(holding(lambda: {"goals": space}, sample_a_copy))
    assert not [each for each in recwarn if "share data" in str(each.message)]


@pytest.mark.parametrize(
    ("in_factory", "named"),
    [
        ("gin.bind_parameter('gravity.value', rank)", ["the gin binding world.gravity.value"]),
        ("flags.FLAGS.size = rank", ["the flag --size"]),
        ("rank and (world.gravity(), flags.FLAGS.size)", []),
    ],
)
def test_a_gin_binding_or_a_flag_that_a_later_factory_changes_is_named(tmp_path, in_factory, named):
    world = """
        import gin
        from absl import flags

        flags.DEFINE_integer("size", 1, "")

        @gin.configurable
        def gravity(value=1):
            return value
    """
    write_modules(tmp_path, world=world)
    source = f"""
        import functools, gin, safevec, world
        from absl import flags
        from tests.envs import Echo

        def make(rank):
            {in_factory}
            return world and Echo()

        flags.FLAGS(["train", "--size=5"])
        gin.bind_parameter("gravity.value", 5)
        safevec.SafeVectorEnv([functools.partial(make, rank) for rank in range(2)], n_workers=1, spares=0).close()
    """
    assert re.findall(r"share (.*), which a later factory", run_script(tmp_path, source).stderr) == named


@pytest.mark.parametrize(
    ("in_build", "in_step", "named"),
    [
        ("pass", "global CURRENT; CURRENT = Task()", ["the global CURRENT"]),
        ("global CURRENT; CURRENT = self", "pass", ["the global CURRENT"]),
        ("TASK.env = self", "pass", ["the global TASK.env"]),
        ("LISTENERS['hit'] = self.step", "pass", ["the global LISTENERS['hit']"]),
        ("pass", "TASK.previous = self.steps", ["the global TASK.previous"]),
        ("pass", "global goal; goal = self.steps", ["the global goal"]),
        ("pass", "World.goal = self.steps", ["World.goal"]),
        pytest.param("pass", "global table; table = [1, 2]", [], id="a global that is made on first use"),
        pytest.param("pass", "global CURRENT; CURRENT = CURRENT or Task()", [], id="a singleton"),
        pytest.param("pass", "TASK.table = [1, 2]", [], id="an attribute that is made on first use"),
        pytest.param("self.task = TASK", "self.task = Task(); self.task.previous = self.steps", [], id="its own"),
    ],
)
def test_a_shared_variable_is_named_if_it_gets_another_object_or_is_new_and_changes(tmp_path, in_build, in_step, named):
    world = f"""
        from tests.envs import Echo

        class Task:
            def __init__(self):
                self.env = None

        CURRENT = None
        LISTENERS = {{}}
        TASK = Task()

        class World(Echo):
            def __init__(self):
                super().__init__()
                self.steps = 0
                {in_build}

            def step(self, action):
                self.steps += 1
                {in_step}
                return super().step(action)
    """
    write_modules(tmp_path, world=world)
    errors = run_script(tmp_path, TWO_IN_A_WORKER.format(factories="world.World, world.World")).stderr
    assert re.findall(r"share data that has changed: (.*?)\. Their", errors) == named
