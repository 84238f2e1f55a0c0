"""Probes of the user's environment. Each runs in a process of its own."""

import gc
import logging
import os
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import psutil
from gymnasium.utils.env_checker import data_equivalence

from safevec._cli.findings import Finding
from safevec._cli.probing import Begin
from safevec._cli.target import Target
from safevec._replay.state import plain_data
from safevec._system.process import tree
from safevec._transport.casting import cast, fit_shape
from safevec._transport.codec import decode, encode
from safevec._transport.layout import Layout, leaf_space
from safevec._worker.drivers.returns import checked_reset, checked_step, explain_old_step

Findings = Iterator[Begin | Finding]
_STEPS = 200
_SECONDS = 5.0
_EPISODES_AFTER_A_RESUME = 20
_LEAK_BYTES = 10 * 2**20


def _play(env: gymnasium.Env, steps: int = _STEPS, seconds: float = _SECONDS) -> Iterator[tuple[Any, ...]]:
    """Take random steps, through resets, and yield each result."""
    env.action_space.seed(0)
    deadline = time.monotonic() + seconds
    for _ in range(steps):
        try:
            result = checked_step(env.step(env.action_space.sample()), 0, vector_rewards=True)
        except ValueError as error:
            explain_old_step(error, 0)
            raise
        yield result
        if result[2] or result[3]:
            env.reset()
        if time.monotonic() > deadline:
            return


def life_cycle(target: Target) -> Findings:
    """Build, reset, step and close the environment, and check what it returns and leaves behind."""
    yield Begin("build")
    before = _relatives()
    began = time.monotonic()
    env = target()
    yield Finding("build", "ok", f"{env.observation_space}, {env.action_space}; {time.monotonic() - began:.2f} s")
    yield Begin("reset")
    problem = _misfit(env.observation_space, checked_reset(env.reset(seed=0), 0)[0])
    yield Finding("reset", "ok", "returns (observation, info)")
    yield Begin("step")
    steps = 0
    for observation, reward, _, _, info in _play(env):
        steps += 1
        problem = problem or _misfit(env.observation_space, observation)
        if not np.isfinite(reward):
            problem = problem or Finding("observations", "broken", f"a reward is {reward}", "Return finite rewards.")
        encode(info)
    yield Finding("step", "ok", f"{steps} random steps; infos can be pickled")
    yield problem or Finding("observations", "ok", "all lie in their space")
    yield Begin("close")
    env.close()
    yield Finding("close", "ok", "returns")
    yield _leftovers(before)


def _misfit(space: gymnasium.Space, observation: Any) -> Finding | None:
    """Return what is wrong with an observation, if anything is."""
    layout = Layout(space)
    try:
        for leaf, part in zip(layout.leaves, layout.split(observation, "observation"), strict=True):
            name = leaf.name("observation")
            if leaf.shape is not None:
                part, lost = cast(fit_shape(part, leaf, name), leaf.dtype)
                if lost is not None:
                    detail = f"{name} holds {lost!r}, which {leaf.dtype} cannot"
                    return Finding("observations", "broken", detail, "Give the space a dtype that can hold it.")
                if np.isnan(part).any():
                    return Finding("observations", "broken", f"{name} holds NaN", "Find where the simulation diverges.")
            if not leaf_space(space, leaf).contains(part):
                detail = f"{name} lies outside {leaf_space(space, leaf)}: {part!r:.200}"
                return Finding("observations", "warning", detail, "Widen the space, or clip the observation.")
    except (ValueError, TypeError) as error:
        return Finding("observations", "broken", str(error), "Return what observation_space describes.")
    return None


def _relatives() -> set[psutil.Process]:
    """Return this process's descendants, and the orphans that carry its marker."""
    markers = [name for name in os.environ if name.startswith("SAFEVEC_WORKER_")]
    return {*tree.descendants(), *(tree.marked(markers[-1]) if markers else ())}


def _leftovers(before: set[psutil.Process]) -> Finding:
    started = [each for each in _relatives() - before if "resource_tracker" not in _command(each)]
    tree.wait_for(started, 2.0)
    if left := [_command(process)[:80] for process in started if tree.running(process)]:
        fix = "End them in the environment's close. Under safevec they are ended with the worker."
        return Finding("leftover processes", "warning", f"still running after close: {'; '.join(left)}", fix)
    return Finding("leftover processes", "ok", "none")


def _command(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def render(target: Target) -> Findings:
    """Render a few frames."""
    yield Begin("render")
    env = target(render=True)
    if env.render_mode is None:
        yield Finding("render", "skipped", "the factory sets no render_mode, or the environment has no 'rgb_array'")
        return
    env.reset(seed=0)
    try:
        frames = [env.render() for _ in _play(env, 3)]
    except gymnasium.error.DependencyNotInstalled as error:
        yield Finding("render", "warning", str(error), "Install that, if you need to render.")
        return
    shape = getattr(frames[-1], "shape", None)
    if env.render_mode == "rgb_array" and (shape is None or len(shape) != 3):
        yield Finding("render", "broken", f"returned {frames[-1]!r:.80}", "Return a height x width x 3 array.")
    else:
        yield Finding("render", "ok", f"{env.render_mode}{f', {shape}' if shape else ''}")
    env.close()


def two_copies(target: Target) -> Findings:
    """Run two copies at once, which fails if they share a port or a file."""
    yield Begin("two copies at once")
    from safevec import SafeVectorEnv

    with SafeVectorEnv([target] * 2, max_consecutive_restarts=0, observation_mode="different") as envs:
        envs.reset(seed=0)
        for _ in range(5):
            envs.step(envs.action_space.sample())
    yield Finding("two copies at once", "ok", "in two processes")


def same_seed(target: Target) -> Findings:
    """Play twice from one seed, and compare."""
    yield Begin("the same seed twice")
    env = target()
    runs = []
    for _ in range(2):
        first = encode(env.reset(seed=1)[0])  # This is a copy, since the environment may reuse its arrays.
        runs.append([first, *(encode(step[:4]) for step in _play(env, 30))])
    env.close()
    pairs = enumerate(zip(*runs, strict=False))
    differs = next((at for at, (one, other) in pairs if not data_equivalence(decode(one), decode(other), True)), None)
    if differs is None:
        yield Finding("the same seed twice", "ok", "gives the same steps")
    else:
        fix = "Call super().reset(seed=seed), and draw only from self.np_random."
        yield Finding("the same seed twice", "warning", f"the two runs differ at step {differs}", fix)


def resume(target: Target) -> Findings:
    """Play many episodes twice, once with a kill in the third, and compare."""
    yield Begin("resume")
    from safevec import SafeEnv

    logging.getLogger("safevec").disabled = True
    warnings.simplefilter("ignore")  # The report has the same news.
    options: Any = {"on_crash": "resume", "on_nan": "ignore", "spares": 0, "seed": 1}
    calm = []
    with SafeEnv(target, **options) as env:
        deadline = time.monotonic() + _SECONDS
        for result in _episodes(env, in_the_third=lambda: None):
            calm.append(result)
            if result.episode > 3 and time.monotonic() > deadline:
                break
    with SafeEnv(target, **options) as env:
        pairs = zip(calm, _episodes(env, in_the_third=partial(_kill, env)), strict=False)
        differences = [(one, name) for one, other in pairs if (name := one.first_difference(other))]
        report = env.crashes[-1]
    problems = []
    if differences:
        result, name = differences[0]
        when = "after a resume" if result.episode >= 3 else "even with no crash"
        problems.append(f"{when}, the {name} of step {result.step} in episode {result.episode} differs")
    if report.not_carried:
        problems.append(f"this could not be carried over: {', '.join(report.not_carried)}")
    fix = "Draw only from self.np_random, and have reset set all state anew."
    if not report.resumed:
        detail = f"it cannot be resumed: {report.why_not_resumed}"
        yield Finding("resume", "warning", detail, f"{fix} Otherwise a crash is a truncation.")
    elif problems:
        yield Finding("resume", "warning", "; ".join(problems), fix)
    else:
        detail = f"on_crash='resume' undid a kill in mid-episode, and {calm[-1].episode - 3} more episodes were exact"
        yield Finding("resume", "ok", detail)


class _Result(NamedTuple):
    """A reset, which is step 0, or a step. Its parts are kept as checksums, since observations may be large."""

    episode: int
    step: int
    checksums: list[int]

    def first_difference(self, other: "_Result") -> str | None:
        """Return the name of the first part that differs, if one does."""
        parts = zip(
            ("observation", "reward", "termination", "truncation"), self.checksums, other.checksums, strict=False
        )
        return next((name for name, one, another in parts if one != another), None)


def _episodes(env: gymnasium.Env, in_the_third: Callable[[], None]) -> Iterator[_Result]:
    """Play with seeded random actions. ``in_the_third`` is called after the first step of the third episode."""
    env.action_space.seed(0)
    for episode in range(1, 4 + _EPISODES_AFTER_A_RESUME):
        observation, _ = env.reset()
        yield _Result(episode, 0, [_checksum(observation)])
        for step in range(1, 1 + (30 if episode < 3 else _STEPS)):
            *outcome, _ = env.step(env.action_space.sample())
            yield _Result(episode, step, list(map(_checksum, outcome)))
            if (episode, step) == (3, 1):
                in_the_third()
            if outcome[2] or outcome[3]:
                break


def _checksum(value: Any) -> int:
    try:
        return plain_data.checksum(value).value
    except plain_data.NotPlainError:
        return zlib.crc32(encode(value))


def _kill(env: Any) -> None:
    worker = psutil.Process(env.pids[0])
    worker.kill()
    tree.wait_for([worker], 5.0)


def memory(target: Target) -> Findings:
    """See whether the process keeps growing."""
    yield Begin("memory growth")
    env = target()
    env.reset(seed=0)
    sizes = []
    steps = 0
    for _ in range(3):  # The first stretch only fills caches.
        steps = sum(1 for _ in _play(env, 5000, 2.0))
        env.reset()
        gc.collect()
        sizes.append(tree.resident_bytes(os.getpid()))
    env.close()
    growth = min(sizes[1] - sizes[0], sizes[2] - sizes[1])
    detail = f"{growth / 2**20:+.1f} MiB in {steps} steps, at {sizes[-1] / 2**20:.0f} MiB"
    if growth > _LEAK_BYTES:
        fix = "Have workers replaced between episodes: max_memory= or recycle_after=."
        yield Finding("memory growth", "warning", detail, fix)
    else:
        yield Finding("memory growth", "ok", detail)
