"""Long runs through a kill and through a checkpoint, beside calm ones. None may differ in silence."""

import functools
import importlib

import gymnasium
import pytest

from safevec import SafeParallelVecEnv
from tests.resuming import keepers
from tests.resuming.runs import verdicts
from tests.support import recipe

pytestmark = [pytest.mark.simulators, pytest.mark.timeout(400)]
EPISODE = 40  # With this time limit, a run has at least four episodes before the fault and eight after it.


def registered(package, env_id, limit=EPISODE, **settings):
    def make():
        importlib.import_module(package)
        return gymnasium.make(env_id, max_episode_steps=limit, disable_env_checker=True, **settings)

    return make


def family(package, ids, **settings):
    return {env_id: registered(package, env_id, **settings) for env_id in ids.split()}


def minigrid_with(bonus):
    def make():
        from minigrid import wrappers

        return wrappers.ImgObsWrapper(getattr(wrappers, bonus)(registered("minigrid", "MiniGrid-Empty-8x8-v0")()))

    return make


def minigrid(env_id):
    def make():
        from minigrid.wrappers import ImgObsWrapper

        return ImgObsWrapper(registered("minigrid", env_id)())

    return make


def dm_control(domain, task):
    def make():
        import os

        os.environ["MUJOCO_GL"] = "disable"
        from dm_control import suite
        from shimmy import DmControlCompatibilityV0

        return gymnasium.wrappers.TimeLimit(DmControlCompatibilityV0(suite.load(domain, task)), EPISODE)

    return make


def normalised_rewards():
    from mo_gymnasium.wrappers import MONormalizeReward

    return MONormalizeReward(registered("mo_gymnasium", "mo-mountaincar-v0")(), idx=0)


def pettingzoo(module, **settings):
    return lambda: importlib.import_module(module).parallel_env(max_cycles=EPISODE, **settings)


def envpool():
    return recipe("multi-agent.md", "EnvPool")["make_pool"]()


GRIDS = ("MiniGrid-DoorKey-6x6-v0", "MiniGrid-Dynamic-Obstacles-6x6-v0", "BabyAI-GoToLocal-v0")
SINGLE = {
    **family("gymnasium", "CartPole-v1 Acrobot-v1 MountainCar-v0 MountainCarContinuous-v0 Pendulum-v1"),
    **family("gymnasium", "FrozenLake-v1 Blackjack-v1 CliffWalking-v1"),
    **family("gymnasium", "Hopper-v5 Walker2d-v5 HalfCheetah-v5 Ant-v5 Humanoid-v5 Reacher-v5 Pusher-v5 Swimmer-v5"),
    **family("gymnasium", "LunarLander-v3 LunarLanderContinuous-v3"),
    **family("gymnasium", "CarRacing-v3", limit=10),
    **family("gymnasium", "BipedalWalker-v3"),
    **family("ale_py", "ALE/Pong-v5 ALE/Breakout-v5 ALE/Seaquest-v5"),
    **family("highway_env", "highway-fast-v0 roundabout-v0 parking-v0", limit=10),
    **family("mo_gymnasium", "deep-sea-treasure-v0 minecart-v0 resource-gathering-v0 four-room-v0"),
    **{env_id: minigrid(env_id) for env_id in GRIDS},
    **{f"MiniGrid with {bonus}": minigrid_with(bonus) for bonus in ("ActionBonus", "PositionBonus")},
    **{f"dm_control {each}": dm_control(*each.split()) for each in ("cartpole swingup", "walker walk", "finger spin")},
    "LunarLander with wind": registered("gymnasium", "LunarLander-v3", enable_wind=True),
    "FrozenLake with a random map": registered("gymnasium", "FrozenLake-v1", map_name=None),
    "MONormalizeReward": normalised_rewards,
    "EnvPool CartPole": envpool,
    **{cls.__name__: cls for cls in (*keepers.EXACT, *keepers.TOLD)},
}
MULTI_AGENT = {
    "simple_spread": pettingzoo("mpe2.simple_spread_v4"),
    "simple_tag": pettingzoo("mpe2.simple_tag_v4"),
    "pursuit": pettingzoo("pettingzoo.sisl.pursuit_v6"),
    "knights_archers_zombies": pettingzoo("pettingzoo.butterfly.knights_archers_zombies_v11"),
}
SLOW = ("CarRacing-v3", "highway-fast-v0", "roundabout-v0", "parking-v0")
# These may be exact, but safevec cannot vouch for that, and says so. docs/resuming.md has the same list.
TOLD = ("BipedalWalker-v3", "FrozenLake with a random map", *(cls.__name__ for cls in keepers.TOLD))


@pytest.mark.parametrize("name", [*SINGLE, *MULTI_AGENT])
def test_a_run_is_exact_or_told(name):
    steps = 125 if name in SLOW else 500
    compare = functools.partial(verdicts, cls=SafeParallelVecEnv) if name in MULTI_AGENT else verdicts
    found = compare({**SINGLE, **MULTI_AGENT}[name], steps)
    if name in TOLD:
        assert set(found) <= {"told", "exact, with a warning"}
    else:
        assert found == ("exact", "exact")
