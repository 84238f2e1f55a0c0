"""SB3's ``make_vec_env`` lets environments share data with the trainer. Ours warns if such data changes."""

import functools
import itertools
import random
import re
import sys
import warnings
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import PPO

from safevec import SafeSubprocVecEnv, make_vec_env
from tests.sharing.envs import Gravity, Holder
from tests.sharing.ticking import WAYS_TO_A_MODULE, write_ticking_world
from tests.support import run_script, write_modules

NEEDS_A_PICKLED_COUNT = pytest.mark.skipif(sys.version_info >= (3, 14), reason="itertools no longer pickles")
NO_SPARES = {"spares": 0}
IDENTITY = lambda value: value  # noqa: E731


def play(venv, meanwhile=lambda: None):
    with venv:
        venv.reset()
        meanwhile()
        venv.step(np.zeros(venv.num_envs, int))


@pytest.mark.parametrize(
    ("data", "change", "name"),
    [
        ({"level": 1}, lambda data: data.update(level=2), r"\['level'\]"),
        ({"level": 1}, lambda data: data.update(bonus=2), r"\['bonus'\]"),
        ([{"level": 1}], lambda data: data.append({"level": 2}), r"\[1\]\['level'\]"),
        ({}, lambda data: data.update(level=2), ""),
        ([1], lambda data: data.append(2), ""),
        (np.ones(3), lambda data: data.fill(0), ""),
        (SimpleNamespace(level=None), lambda data: setattr(data, "level", 2), r"\.level"),
    ],
)
def test_the_trainers_change_to_an_argument_is_named(data, change, name):
    venv = make_vec_env(Holder, env_kwargs={"data": data}, vec_env_kwargs=NO_SPARES)
    with pytest.warns(UserWarning, match=rf"the trainer has changed env_kwargs\['data'\]{name} since"):
        play(venv, lambda: change(data))


@pytest.mark.long
def test_an_opponent_that_the_trainer_updates_is_named():
    opponent = PPO("MlpPolicy", "CartPole-v1")
    venv = make_vec_env(Holder, env_kwargs={"data": opponent}, vec_env_kwargs=NO_SPARES)
    with pytest.warns(UserWarning, match=r"the trainer has changed env_kwargs\['data'\] since"):
        play(venv, lambda: opponent.set_parameters(opponent.get_parameters()))


def test_the_trainers_change_to_what_a_factory_captures_is_named():
    settings = {"level": 1}
    with pytest.warns(UserWarning, match=r"the trainer has changed settings\['level'\] since"):
        play(make_vec_env(lambda: Holder(settings), vec_env_kwargs=NO_SPARES), lambda: settings.update(level=2))
    with pytest.warns(UserWarning, match=r"the trainer has changed the factory's argument 0\['level'\] since"):
        play(make_vec_env(functools.partial(Holder, settings), vec_env_kwargs=NO_SPARES), settings.clear)


@pytest.mark.parametrize(
    ("data", "change"),
    [([], lambda data: data.append(1)), (np.random.default_rng(0), lambda data: data.random())],
)
def test_an_environments_change_to_an_argument_is_named(data, change):
    with pytest.warns(UserWarning, match=r"environment 0 has changed env_kwargs\['data'\]\. SB3"):
        play(make_vec_env(Holder, env_kwargs={"data": data, "change": change}, vec_env_kwargs=NO_SPARES))


@NEEDS_A_PICKLED_COUNT
def test_a_rank_that_the_factory_takes_from_a_counter_is_named():
    ranks = itertools.count()
    with pytest.warns(UserWarning, match=r"environment 0 has changed ranks\. SB3"):
        play(make_vec_env(lambda: Holder(next(ranks)), vec_env_kwargs=NO_SPARES))


def test_the_trainers_change_to_a_methods_object_or_a_built_environment_is_named():
    class Trainer:
        def __init__(self):
            self.settings = {"level": 1}
            self.steps = 0

        def make_env(self):
            return Holder(self.settings)

        def go_on(self):
            self.settings["level"] += 1
            self.steps += 1

    trainer = Trainer()
    with pytest.warns(UserWarning, match=r"the trainer has changed self.settings\['level'\] since"):
        play(make_vec_env(trainer.make_env, vec_env_kwargs=NO_SPARES), trainer.go_on)
    env = gymnasium.make("CartPole-v1")
    with pytest.warns(UserWarning) as caught:
        play(make_vec_env(lambda: env, vec_env_kwargs=NO_SPARES), lambda: env.set_wrapper_attr("gravity", 1.6))
    assert any("the trainer has changed env's CartPoleEnv.gravity since" in str(each.message) for each in caught)


def make_trainer():
    class Trainer:
        def __init__(self):
            self.level = 1
            self.steps = 0

        def with_a_lambda(self):
            return Holder(lambda: self.level)

        def with_a_method(self):
            return Holder(self.read_level)

        def through_a_method(self):
            return self.with_a_lambda()

        def with_itself(self):
            return Holder(self)

        def with_the_value(self):
            self.level = self.level + 0
            return Holder([self.level for _ in range(2)])

        def read_level(self):
            return self.level

    return Trainer()


@pytest.mark.parametrize("factory", ["with_a_lambda", "with_a_method", "through_a_method", "with_itself"])
def test_a_new_value_of_an_attribute_that_a_methods_environment_reads_later_is_named(factory):
    trainer = make_trainer()
    venv = make_vec_env(getattr(trainer, factory), vec_env_kwargs=NO_SPARES)
    with pytest.warns(UserWarning, match=r"the trainer has changed self\.level since"):
        play(venv, lambda: setattr(trainer, "level", 2))


@pytest.mark.parametrize(("factory", "attribute"), [("with_the_value", "level"), ("with_a_lambda", "steps")])
def test_a_new_value_of_an_attribute_that_no_environment_reads_later_gets_no_warning(factory, attribute):
    trainer = make_trainer()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        venv = make_vec_env(getattr(trainer, factory), vec_env_kwargs=NO_SPARES)
        play(venv, lambda: setattr(trainer, attribute, 2))


def test_a_new_value_of_a_variable_that_the_factorys_lambda_reads_is_named():
    level = 1
    venv = make_vec_env(lambda: Holder(lambda: level), vec_env_kwargs=NO_SPARES)
    level = 2
    with pytest.warns(UserWarning, match="the trainer has changed level since"):
        play(venv)


def test_packed_environments_are_told_that_they_share_an_argument():
    packed = {"n_workers": 1, **NO_SPARES}
    arguments = {"levels": [1, 2]}
    with pytest.warns(UserWarning, match=r"share data that has changed: env_kwargs\['levels'\]"):
        play(
            make_vec_env(
                lambda levels: Holder(levels.pop()),
                n_envs=2,
                env_kwargs=arguments,
                vec_env_cls=SafeSubprocVecEnv,
                vec_env_kwargs=packed,
            )
        )


@pytest.mark.parametrize("ending", ["reset", "close"])
def test_a_change_in_the_last_steps_of_a_long_run_is_named(ending):
    data = np.ones(100_000)  # Looking at so much is slow, and is therefore soon done only rarely.
    with make_vec_env(Holder, env_kwargs={"data": data}, vec_env_kwargs=NO_SPARES) as venv:
        venv.reset()
        for _ in range(200):
            venv.step(np.zeros(1, int))
        data.fill(0)
        with pytest.warns(UserWarning, match="the trainer has changed"):
            venv.step(np.zeros(1, int))
            getattr(venv, ending)()


def test_the_metadata_is_the_first_environments():
    with make_vec_env("CartPole-v1", vec_env_kwargs=NO_SPARES) as venv:
        assert venv.metadata == gymnasium.make("CartPole-v1").metadata


def test_a_value_that_a_call_sends_gets_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        venv = make_vec_env(Gravity, env_kwargs={"settings": {"gravity": 9.8}}, vec_env_kwargs=NO_SPARES)
        play(venv, lambda: venv.env_method("set_wrapper_attr", "gravity", 1.6))


def test_naming_the_class_turns_both_warnings_off():
    data = [1]
    arguments = {"data": data, "change": list.clear}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        venv = make_vec_env(Holder, env_kwargs=arguments, vec_env_cls=SafeSubprocVecEnv, vec_env_kwargs=NO_SPARES)
        play(venv, data.clear)


def test_a_variable_that_only_the_build_has_read_may_be_given_another_value():
    level = 1
    arguments = {"change": None}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        venv = make_vec_env(lambda change: Holder(level, change), env_kwargs=arguments, vec_env_kwargs=NO_SPARES)
        level = 2
        arguments["change"] = len
        play(venv)


CURRICULUM = """
import gymnasium
import numpy as np

import config
import progress
from maze import Maze
from safevec import make_vec_env
from tests.envs import Echo

LEVEL = 1
LENGTH = 5
BEST = None
TABLE = None
env = None


def reward():
    return LEVEL


class Task(Echo):
    built = 0
    noise = 0.0

    def __init__(self):
        super().__init__(LENGTH)
        Task.built += COUNTED
        self.env = Maze

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, reward() + self.noise, *rest


class Best(gymnasium.RewardWrapper):
    def reward(self, reward):
        global BEST, TABLE
        BEST = (BEST or 0) + 1
        TABLE = TABLE or [1, 2]
        return reward


if __name__ == "__main__":
    gymnasium.register("Task-v0", Task, disable_env_checker=True)
    env = make_vec_env(lambda: gymnasium.make("Task-v0"), wrapper_class=Best, vec_env_kwargs={"spares": 0})
    env.reset()
    LEVEL = 2
    LENGTH = 6
    Task.noise = 0.1
    config.WALLS = 4
    progress.STEPS = 1
    env.step(np.zeros(1, int))
    env.step(np.zeros(1, int))
    env.close()
"""


@pytest.mark.parametrize(("counted", "changed_by_worker"), [("1", "Task.built"), ("0", "BEST")])
def test_a_script_is_told_of_just_those_variables_that_would_be_shared(tmp_path, counted, changed_by_worker):
    write_modules(tmp_path, config="WALLS = 3", maze="import config\nclass Maze: ...", progress="STEPS = 0")
    stderr = run_script(tmp_path, CURRICULUM.replace("COUNTED", counted)).stderr
    assert "the trainer has changed LEVEL, Task.noise, config.WALLS since" in stderr
    assert f"environment 0 has changed {changed_by_worker}. SB3" in stderr


def test_a_key_that_a_modules_dict_gains_is_named_unless_that_is_a_cache(tmp_path):
    world = """
        from tests.envs import Echo
        WEIGHTS = {"alive": 1}
        LEVELS = {0: "first"}
        class World(Echo): ...
        def load(number):
            if number not in LEVELS:
                LEVELS[number] = "another"
    """
    source = """
        import safevec, world
        with safevec.make_vec_env(world.World, vec_env_kwargs={"spares": 0}) as venv:
            world.WEIGHTS["bonus"] = 2
            world.load(1)
            venv.reset()
    """
    write_modules(tmp_path, world=world)
    assert "the trainer has changed world.WEIGHTS['bonus'] since" in run_script(tmp_path, source).stderr


COUNTING = """
import itertools

from tests.envs import Echo

RANKS = itertools.count()


class Maze(Echo):
    def __init__(self):
        super().__init__(next(RANKS) + 1)
"""
BY_ENTRY_POINT = """
import gymnasium

from safevec import make_vec_env

gymnasium.register("Maze-v0", "maze:Maze", disable_env_checker=True)
make_vec_env("Maze-v0", vec_env_kwargs={"spares": 0}).close()
"""


@pytest.mark.parametrize(("top_level", "method", "advance"), WAYS_TO_A_MODULE)
def test_a_modules_counter_is_named_once_however_the_environment_reaches_it(tmp_path, top_level, method, advance):
    write_ticking_world(tmp_path, top_level, method, advance)
    source = """
        import safevec, world

        venv = safevec.make_vec_env(world.World, vec_env_kwargs={"spares": 0})
        venv.reset()
        for _ in range(4):
            venv.step([0])
        venv.close()
    """
    errors = run_script(tmp_path, source).stderr
    assert len(re.findall(r"environment 0 has changed [\w.]*TICKS\. SB3", errors)) == errors.count("TICKS") == 1


@NEEDS_A_PICKLED_COUNT
def test_a_counter_in_a_module_that_only_the_worker_imports_is_named(tmp_path):
    write_modules(tmp_path, maze=COUNTING)
    assert "environment 0 has changed maze.RANKS. SB3" in run_script(tmp_path, BY_ENTRY_POINT).stderr


@pytest.mark.parametrize(("generator", "name"), [(np.random, "np.random"), (random, "`random`")])
def test_environments_that_seed_a_global_generator_alike_are_told_that_they_draw_the_same(generator, name):
    def make():
        generator.seed(42)
        return Holder(generator, lambda module: module.random())

    with pytest.warns(UserWarning, match=f"environments 0 and 1 draw the same numbers from {name}"):
        play(make_vec_env(make, n_envs=2, seed=0, vec_env_kwargs=NO_SPARES))


def test_watching_a_lambda_does_not_import_its_module():
    with make_vec_env(Holder, env_kwargs={"data": IDENTITY}, vec_env_kwargs=NO_SPARES) as venv:
        venv.reset()
        name = __name__
        assert venv.env_method("run", lambda: name in sys.modules) == [False]
