"""What a plain loop over ``ParallelEnv``s gives, to compare with."""

import numpy as np

from safevec import SafeParallelVecEnv


def compare_by_name(factory, count, steps, same_step=False, **options):
    """Gives how often an agent was absent, and how many episodes ended."""
    twins, absences, ends = [factory() for _ in range(count)], 0, 0
    with SafeParallelVecEnv([factory] * count, "SameStep" if same_step else "NextStep", **options) as envs:
        observations, _ = envs.reset(seed=3)
        expected = [twin.reset(seed=3 + index)[0] for index, twin in enumerate(twins)]
        for agent in envs.possible_agents:
            envs.action_space(agent).seed(len(agent))
        for _ in range(steps):
            for agent in envs.possible_agents:
                assert envs.alive[agent].tolist() == [agent in twin.agents for twin in twins]
                blank = np.zeros(envs.single_observation_space(agent).shape)
                np.testing.assert_array_equal(observations[agent], [own.get(agent, blank) for own in expected])
                absences += sum(agent not in own for own in expected)
            actions = {agent: envs.action_space(agent).sample() for agent in envs.possible_agents}
            observations, *numbers, infos = envs.step(actions)
            for index, twin in enumerate(twins):
                if twin.agents:
                    expected[index], *theirs, _ = twin.step({agent: actions[agent][index] for agent in twin.agents})
                    ends += not twin.agents
                else:
                    expected[index], theirs = twin.reset()[0], [{}] * 3
                for ours, own in zip(numbers, theirs, strict=True):
                    assert {agent: ours[agent][index] for agent in ours} == {agent: own.get(agent, 0) for agent in ours}
                if same_step and not twin.agents:
                    assert list(infos["final_obs"][index]) == envs.possible_agents
                    for agent, last in expected[index].items():
                        np.testing.assert_array_equal(infos["final_obs"][index][agent], last)
                    expected[index] = twin.reset()[0]
    for twin in twins:
        twin.close()
    return absences, ends


def compare_rows(venv, factory, count, steps):
    """``venv`` is an SB3 one, and is closed afterwards."""
    twins, absences, ends = [factory() for _ in range(count)], 0, 0
    agents, blank = twins[0].possible_agents, np.zeros(venv.observation_space.shape)
    with venv:
        venv.seed(3), venv.action_space.seed(0)
        observations, expected = venv.reset(), [twin.reset(seed=3 + index)[0] for index, twin in enumerate(twins)]
        for _ in range(steps):
            np.testing.assert_array_equal(observations, [own.get(agent, blank) for own in expected for agent in agents])
            actions = np.array([venv.action_space.sample() for _ in range(venv.num_envs)])
            observations, rewards, dones, infos = venv.step(actions)
            for index, twin in enumerate(twins):
                rows = {agent: index * len(agents) + place for place, agent in enumerate(agents)}
                last, theirs, terminated, *_ = twin.step({agent: actions[rows[agent]] for agent in twin.agents})
                for agent, row in rows.items():
                    assert (rewards[row], dones[row]) == (theirs.get(agent, 0), not twin.agents)
                    assert infos[row].get("safevec.absent", False) == (agent not in last)
                    absences += agent not in last
                    if dones[row]:
                        np.testing.assert_array_equal(infos[row]["terminal_observation"], last.get(agent, blank))
                        assert infos[row]["TimeLimit.truncated"] == (not terminated.get(agent, True))
                ends += not twin.agents
                expected[index] = last if twin.agents else twin.reset()[0]
    for twin in twins:
        twin.close()
    return absences, ends
