"""A module that a worker imports only in a factory makes its settings again, with a warning if they differ."""

import re

import pytest

from tests.support import run_script, write_modules

WORLD = """
    import os, gin, gymnasium
    from tests.envs import Echo

    class Connection:
        def __reduce__(self):
            raise TypeError("it is open")

        def __deepcopy__(self, memo):
            return self

    @gin.configurable
    def make(size, gravity, connection=None):
        env = Echo()
        env.seen = size + gravity
        return env

    def set_up(size, gravity):
        gin.bind_parameter("make.gravity", gravity)
        gymnasium.register("World-v0", "world:make", kwargs={"size": size}, disable_env_checker=True)

    set_up(int(os.environ.get("SIZE", 1)), 10)
    gymnasium.register("Other-v0", lambda **kwargs: make(**kwargs), kwargs={"size": float("nan"), "gravity": [1]})
    unpicklable = {"size": 7, "connection": Connection()}
    gymnasium.register("Open-v0", "world:make", kwargs=unpicklable, disable_env_checker=True)
"""
SCRIPT = """
    import os, gin, gymnasium, safevec

    def make():
        {in_factory}
        return gymnasium.make("{env_id}")

    if __name__ == "__main__":
        import world
        world.make(0)
        {change}
        with safevec.SafeVectorEnv([make] * 3, n_workers=1, spares=0, {option}) as envs:
            print(*envs.get_attr("seen"))
"""
THE_REGISTRATION = "registration of 'World-v0'"
THE_BINDING = "gin binding world.make.gravity"
CHANGES = [
    ("gymnasium.spec('World-v0').kwargs['size'] = 5", THE_REGISTRATION, "15"),
    ("gymnasium.spec('World-v0').max_episode_steps = 9", THE_REGISTRATION, "11"),
    ("gin.bind_parameter('make.gravity', 50)", THE_BINDING, "51"),
    ("world.set_up(5, 50)", f"{THE_REGISTRATION}, {THE_BINDING}", "55"),
]


def run_world(folder, change="pass", in_factory="pass", option="", env_id="World-v0"):
    """Return what the environments have seen, and what the warnings name."""
    write_modules(folder, world=WORLD, all_worlds="import world")
    done = run_script(folder, SCRIPT.format(change=change, in_factory=in_factory, option=option, env_id=env_id))
    return done.stdout.split(), re.findall(r"replaces the trainer's (.*) by other values", done.stderr)


@pytest.mark.parametrize(("change", "named", "trainers"), CHANGES)
def test_the_scripts_change_is_named_and_the_advice_keeps_it(tmp_path, change, named, trainers):
    assert run_world(tmp_path, change)[1] == [named]
    assert run_world(tmp_path, change, option="inherit=['world']") == ([trainers] * 3, [])


def test_a_change_is_named_once_if_one_import_lies_inside_another(tmp_path):
    change = "import all_worlds; all_worlds.world.set_up(5, 10)"
    assert run_world(tmp_path, change, in_factory="__import__('all_worlds')")[1] == [THE_REGISTRATION]


@pytest.mark.parametrize(("env_id", "seen"), [("world:World-v0", "11"), ("world:Open-v0", "17")])
def test_equal_settings_and_those_that_cannot_be_pickled_get_no_warning(tmp_path, env_id, seen):
    assert run_world(tmp_path, env_id=env_id) == ([seen] * 3, [])


@pytest.mark.parametrize(("option", "named"), [("", [THE_REGISTRATION]), ("rerun_main=False", [])])
def test_what_a_module_sets_for_its_own_worker_holds(tmp_path, option, named):
    in_factory = "os.environ['SIZE'] = '2'"
    assert run_world(tmp_path, in_factory=in_factory, option=option, env_id="world:World-v0") == (["12"] * 3, named)
