"""PettingZoo's and batched environments, beside their peers: ``python -m benchmarks.multi_agent``."""

import functools

from benchmarks import workloads
from benchmarks.contender import CORES, lockstep, repeat


def rows(work, count, learner):
    import safevec

    envs = safevec.SafeSubprocVecEnv([workloads.mpe] * count, n_workers="auto")
    return lockstep(envs, learner(envs.action_space, envs.num_envs), count)


def supersuit(work, count, learner, cpus):
    import supersuit

    one = supersuit.pettingzoo_env_to_vec_env_v1(workloads.mpe())
    envs = supersuit.concat_vec_envs_v1(one, count, num_cpus=cpus, base_class="stable_baselines3")
    return lockstep(envs, learner(envs.action_space, envs.num_envs), count)


def by_name(work, count, learner, ours):
    if ours:
        from safevec import SafeParallelVecEnv

        envs = SafeParallelVecEnv([workloads.mpe] * count, n_workers="auto")
    else:
        from agilerl.vector.pz_async_vec_env import AsyncPettingZooVecEnv

        envs = AsyncPettingZooVecEnv([workloads.mpe] * count)
    acts = {agent: learner(envs.single_action_space(agent), count) for agent in envs.possible_agents}
    envs.reset()
    return repeat(lambda: envs.step({agent: act(None) for agent, act in acts.items()}) and count)


def pools(work, count, learner):
    import safevec

    envs = safevec.SafeVectorEnv([functools.partial(workloads.cartpole_pool, count // 2)] * 2)
    return lockstep(envs, learner(envs.single_action_space, count), count)


CONTENDERS = {
    "agents as rows": rows,
    **{f"SuperSuit, num_cpus={cpus}": functools.partial(supersuit, cpus=cpus) for cpus in (0, CORES, 8)},
    "agents by name": functools.partial(by_name, ours=True),
    "AgileRL": functools.partial(by_name, ours=False),
    "EnvPools in two workers": pools,
}
RACES = {
    "mpe:8": [name for name in CONTENDERS if "EnvPool" not in name],
    "cartpole:1024": ["EnvPools in two workers", "EnvPool"],
}
OURS = {"SuperSuit": "agents as rows", "AgileRL": "agents by name", "EnvPool": "EnvPools in two workers"}


def measure(rounds=15, seconds=0.25):
    from benchmarks.measuring import print_table, race, ratio, shown  # the peers' environment lacks what that needs

    results = {}
    for row, names in RACES.items():
        results[row] = figures = race({name: (name, *row.split(":")) for name in names}, rounds, seconds)
        speeds = {name: own["steps_per_s"] for name, own in figures.items()}
        ours = {name: speeds.get(OURS.get(name.partition(",")[0])) for name in speeds}
        lines = [
            [name, shown(own), shown(ratio(ours[name], own), ".2f") if ours[name] else ""]
            for name, own in speeds.items()
        ]
        print_table(row.replace(":", " x "), ["", "steps/s (quartiles)", "ours / theirs"], lines)
    return results


if __name__ == "__main__":
    measure()
