"""What is carried stays as the script has left it, also if a worker imports an entry point's package only later."""

import pytest

from tests.support import run_script, write_modules

REGISTERS = """
    import gymnasium
    SETTINGS = {{}}

    class Connection:
        def __reduce__(self):
            raise TypeError("it is open")

        def __deepcopy__(self, memo):
            return self

    gymnasium.register("World-v0", "worlds.envs:World", max_episode_steps=3, kwargs={kwargs})
"""
WORLD = """
    from tests.envs import Echo

    class World(Echo):
        def __init__(self, scale, connection=None, render_mode=None):
            super().__init__()
            self.scale = scale
"""
SCRIPT = """
    import gymnasium, safevec
    from worlds import SETTINGS

    def make():
        {factory}

    SETTINGS.clear()
    {change}
    with safevec.SafeVectorEnv([make] * 3, n_workers=1, spares=0) as envs:
        print(*envs.get_attr("scale"), *envs.get_attr("_max_episode_steps"))
"""
IMPORTING_FIRST = "import worlds; return gymnasium.make('World-v0')"
REGISTERING_AGAIN = "gymnasium.register('World-v0', 'worlds.envs:World', max_episode_steps=9, kwargs={'scale': 5})"
BINDING_IN_THE_FACTORY = "import physics; physics.bind_gravity(7)"


def run_worlds(folder, factory, change, kwargs="{'scale': 1}"):
    (folder / "worlds").mkdir()
    write_modules(folder / "worlds", __init__=REGISTERS.format(kwargs=kwargs), envs=WORLD)
    return run_script(folder, SCRIPT.format(factory=factory, change=change)).stdout.split()


@pytest.mark.parametrize(
    ("factory", "change", "scale", "steps"),
    [
        ("return gymnasium.make('World-v0')", "gymnasium.spec('World-v0').kwargs['scale'] = 5", "5", "3"),
        ("return gymnasium.make('worlds:World-v0')", "gymnasium.spec('World-v0').max_episode_steps = 9", "1", "9"),
        (IMPORTING_FIRST, REGISTERING_AGAIN, "5", "9"),
    ],
)
def test_all_environments_have_the_scripts_change(tmp_path, factory, change, scale, steps):
    assert run_worlds(tmp_path, factory, change) == [scale] * 3 + [steps] * 3


def test_a_factorys_import_still_mends_a_registration_that_cannot_be_pickled(tmp_path):
    kwargs = "{'scale': 1, 'connection': Connection()}"
    assert run_worlds(tmp_path, IMPORTING_FIRST, "pass", kwargs) == ["1"] * 3 + ["3"] * 3


@pytest.mark.parametrize(("in_factory", "gravity"), [("pass", "5"), (BINDING_IN_THE_FACTORY, "7")])
def test_gins_bindings_are_not_the_modules_own_again(tmp_path, in_factory, gravity):
    physics = """
        import gin

        @gin.configurable
        def gravity(value=1):
            return value

        def bind_gravity(value):
            gin.bind_parameter("gravity.value", value)
    """
    world = """
        import gymnasium, physics
        from tests.envs import Echo

        physics.bind_gravity(2)
        gymnasium.register("World-v0", "world:make", disable_env_checker=True)

        def make():
            env = Echo()
            env.seen = physics.gravity()
            return env
    """
    write_modules(tmp_path, physics=physics, world=world)
    source = f"""
        import gin, gymnasium, safevec, world

        def make():
            {in_factory}
            return gymnasium.make("World-v0")

        world.make()
        gin.bind_parameter("gravity.value", 5)
        with safevec.SafeVectorEnv([make], spares=0) as envs:
            print(*envs.get_attr("seen"))
    """
    assert run_script(tmp_path, source).stdout.split() == [gravity]


@pytest.mark.parametrize("is_nested", [False, True])
def test_what_a_module_sets_for_its_own_worker_stays_if_no_other_file_changes_it(tmp_path, is_nested):
    world = """
        import os, gin, gymnasium
        from tests.envs import Echo

        @gin.configurable
        def make(size, gravity):
            env = Echo()
            env.seen = size + gravity
            return env

        level = int(os.environ.get("LEVEL", 0))
        gin.bind_parameter("make.gravity", 10 * level)
        gymnasium.register("World-v0", "world:make", kwargs={"size": level}, disable_env_checker=True)
    """
    write_modules(tmp_path, world=world, all_worlds="import world")
    source = f"""
        import functools, os, gymnasium, safevec

        def make(level):
            os.environ["LEVEL"] = str(level)
            return gymnasium.make("{"all_worlds" if is_nested else "world"}:World-v0")

        if __name__ == "__main__":
            make(0)
            with safevec.SafeVectorEnv([functools.partial(make, level) for level in (1, 2)], spares=0) as envs:
                print(*envs.get_attr("seen"))
    """
    assert run_script(tmp_path, source).stdout.split() == ["11", "22"]
