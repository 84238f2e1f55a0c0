"""Runs that are to be compared."""

import contextlib
import copy
import warnings

import numpy as np

from safevec import SafeParallelVecEnv, SafeVectorEnv
from tests.processes import kill_and_wait
from tests.support import assert_same


def sampler(envs):
    if isinstance(envs, SafeParallelVecEnv):
        spaces = {agent: copy.deepcopy(envs.action_space(agent)) for agent in envs.possible_agents}
        [space.seed(0) for space in spaces.values()]
        return lambda: {agent: space.sample() for agent, space in spaces.items()}
    space = copy.deepcopy(envs.action_space)
    space.seed(0)
    return space.sample


def play(envs, act, steps, before_step=lambda step: None):
    results = []
    for step in steps:
        before_step(step)
        results.append(envs.step(act()))
        if envs.autoreset_mode.value == "Disabled":
            ended = results[-1][2], results[-1][3]
            done = ~np.any(list(envs.alive.values()), 0) if isinstance(ended[0], dict) else ended[0] | ended[1]
            results += [envs.reset(options={"reset_mask": done})] if done.any() else []
    return results


def compare_with_kills(factories, steps, kills, cls=SafeVectorEnv, meddle=lambda envs, step: None, **options):
    """Gives the reports."""
    runs = []
    for at in ((), kills):
        with cls(factories, seed=3, on_crash="resume", spares=0, **options) as envs:

            def before_step(step, at=at):
                meddle(envs, step)
                if step in at:
                    kill_and_wait(envs.pids[-1 if step % 2 else 0])

            runs.append([envs.reset(), *play(envs, sampler(envs), range(steps), before_step)])
    assert [report.why_not_resumed for report in envs.crashes] == [None] * len(kills)
    assert all(report.resumed for report in envs.crashes)
    assert_same(*runs)
    return envs.crashes


def verdicts(factory, steps, cls=SafeVectorEnv):
    """Compare a run through a kill, and one through a checkpoint, with a calm one. The fault comes after a third.

    Each verdict is "exact", "told" if there was a warning or the report admits a loss, or "silently wrong".
    """
    fault = steps // 3

    def run(on_crash, at_the_fault=None):
        with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
            warnings.simplefilter("always")
            envs = stack.enter_context(cls([factory], seed=3, on_crash=on_crash, spares=0))
            act = sampler(envs)
            envs.reset()
            before = play(envs, act, range(fault))
            if at_the_fault == "kill":
                kill_and_wait(envs.pids[0])
            elif at_the_fault == "load":
                state = envs.state_dict()
                envs.close()
                envs = stack.enter_context(cls([factory], seed=3, on_crash=on_crash, spares=0))
                envs.load_state_dict(state)
            results = [result[:4] for result in before + play(envs, act, range(fault, steps))]
            reports = envs.crashes
        for each in caught:
            print(each)  # pytest shows this if the verdict is not the expected one.
        has_warned = any(each.category is UserWarning and "safevec" in each.filename for each in caught)
        return results, has_warned or any(not report.resumed or report.not_carried for report in reports)

    def verdict(results, is_told):
        try:
            assert_same(results, calm)
        except AssertionError:
            return "told" if is_told else "silently wrong"
        return "exact, with a warning" if is_told else "exact"

    calm, _ = run("truncate")
    return verdict(*run("resume", "kill")), verdict(*run("truncate", "load"))
