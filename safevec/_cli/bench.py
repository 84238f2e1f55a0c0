"""``safevec bench ENV``: the user's environment under several ``n_workers``, beside the stock classes."""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from safevec._cli.findings import show
from safevec._cli.probing import run_probe
from safevec._cli.target import Target
from safevec._system.host import usable_cores
from safevec._transport.layout import Layout

_ROUND_SECONDS = 0.5
_ROLLOUT = ", rollout"
_ROLLOUT_STEPS = 128
_TIE = 0.95  # Within this share of the best speed, more workers win, since a crash then cuts fewer episodes short.


def run(arguments: argparse.Namespace) -> int:
    """Time the choices, and print the line to paste."""
    from safevec._cli.env_probes import life_cycle

    target = Target(arguments.env)
    count = arguments.n_envs
    findings = run_probe(functools.partial(life_cycle, target), 300, "Run `safevec doctor` on it.")
    if broken := [finding for finding in findings if finding.status == "broken"]:
        return show(broken, as_json=False)
    cores = usable_cores()
    packings = sorted({min(workers, count) for workers in (1, max(1, cores // 2), cores, 2 * cores, count)})
    speeds = _race(_choices(target, count, packings), count, arguments.rounds)
    _print_table(speeds, f"{target.text} x {count}, on {cores} cores")
    medians = {workers: statistics.median(speeds[_label(workers)]) for workers in packings if _label(workers) in speeds}
    if not medians:
        return 1
    best = max(workers for workers, speed in medians.items() if speed >= _TIE * max(medians.values()))
    option = "" if best == count else f", n_workers={best}"
    first_ready = {workers: statistics.median(speeds.get(_label(workers, True), [0])) for workers in packings}
    quickest = max(first_ready, key=first_ready.__getitem__)
    if _TIE * first_ready[quickest] > max(medians.values()):
        print(
            "If your learner can take whichever environments are ready first, this is the quickest:\n\n"
            f"    envs = SafeVectorEnv([make_env] * {count}, n_workers={quickest}, batch_size={count // 2})\n"
        )
    if (gain := statistics.median(speeds.get(_label(count) + _ROLLOUT, [0])) / max(medians.values())) > 1.2:
        print(
            f"These environments often wait for each other. An on-policy learner can be {gain:.1f} times as quick with "
            "envs.rollout(policy, steps), or in SB3 with:\n\n"
            f"    model = with_async_rollouts(PPO)(policy, SafeSubprocVecEnv([make_env] * {count}))\n"
        )
    print(f"Paste this:\n\n    venv = SafeSubprocVecEnv([make_env] * {count}{option})")
    return 0


def _label(workers: int, first_ready: bool = False) -> str:
    return f"safevec, n_workers={workers}{', first-ready' * first_ready}"


def _choices(target: Target, count: int, packings: list[int]) -> dict[str, Callable[[], Any]]:
    from gymnasium.vector import AsyncVectorEnv
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    from safevec import SafeSubprocVecEnv, SafeVectorEnv

    factories: list[Any] = [target] * count
    choices: dict[str, Callable[[], Any]] = {
        _label(workers): functools.partial(SafeSubprocVecEnv, factories, n_workers=workers) for workers in packings
    }
    for workers in {min(max(2, usable_cores()), count), count} & set(packings) - {1}:
        halves = functools.partial(SafeVectorEnv, factories, n_workers=workers, batch_size=count // 2)
        choices[_label(workers, True)] = halves
    if count > 1:
        choices[_label(count) + _ROLLOUT] = functools.partial(SafeVectorEnv, factories)
    choices["SubprocVecEnv"] = functools.partial(SubprocVecEnv, factories)
    choices["AsyncVectorEnv"] = functools.partial(AsyncVectorEnv, factories, context="spawn")
    choices["DummyVecEnv"] = functools.partial(DummyVecEnv, factories)
    return choices


def _race(choices: dict[str, Callable[[], Any]], count: int, rounds: int) -> dict[str, list[float]]:
    """Time each choice in interleaved rounds, so that a slow moment of the machine falls on all alike."""
    from tqdm import tqdm

    with ExitStack() as stack:
        running = {}
        speeds = {}
        for name, make in tqdm(choices.items(), "starting", leave=False, disable=None):
            try:
                envs = make()
                stack.callback(_close_quietly, envs)
                running[name] = _stepper(envs, count, by_rollouts=name.endswith(_ROLLOUT))
                speeds[name] = list[float]()
            except Exception as error:
                tqdm.write(f"{name} is left out: {error!r:.300}")
        for name in tqdm(list(running) * rounds, "measuring", leave=False, disable=None):
            if name in speeds:
                try:
                    speeds[name].append(_steps_per_second(running[name]))
                except Exception as error:
                    tqdm.write(f"{name} is left out: {error!r:.300}")
                    del speeds[name]
        return speeds


def _stepper(envs: Any, count: int, by_rollouts: bool) -> Callable[[], int]:
    """Reset the environments. Return a function that takes a step or a rollout, and returns its number of steps."""
    size = getattr(envs, "batch_size", count)
    if hasattr(envs, "single_action_space"):
        space = batch_space(envs.single_action_space, size)
        actions = itertools.cycle([space.sample() for _ in range(31)])
    else:
        batches = [[envs.action_space.sample() for _ in range(count)] for _ in range(31)]
        actions = itertools.cycle(batches if envs.action_space.shape is None else list(map(np.array, batches)))

    def step() -> int:
        envs.step(next(actions))
        return count

    def step_the_first_ready() -> int:
        *_, info = envs.recv()
        envs.send(next(actions), info["env_id"])
        return size

    def first_actions(observations: Any, index: Any) -> Any:
        layout = Layout(envs.single_action_space)
        return layout.join([column[: len(index[0])] for column in layout.split(next(actions), "actions")])

    def rollout() -> int:
        envs.rollout(first_actions, _ROLLOUT_STEPS)
        return count * _ROLLOUT_STEPS

    if size < count:
        envs.async_reset()
        return step_the_first_ready
    envs.reset()
    return rollout if by_rollouts else step


def _steps_per_second(step: Callable[[], int]) -> float:
    steps = 0
    began = time.perf_counter()
    while (elapsed := time.perf_counter() - began) < _ROUND_SECONDS:
        steps += step()
    return steps / elapsed


def _close_quietly(envs: Any) -> None:
    try:
        envs.close()
    except (EOFError, OSError):  # This is a stock class whose worker has died.
        for process in envs.processes:
            process.kill()


def _print_table(speeds: dict[str, list[float]], title: str) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table("", "steps/s", "range", "x SubprocVecEnv", title=Text(title), box=box.SIMPLE_HEAD)
    for name, values in speeds.items():
        median = statistics.median(values)
        stock = speeds.get("SubprocVecEnv")
        multiple = f"{median / statistics.median(stock):.1f}" if stock else ""
        table.add_row(name, f"{median:,.0f}", f"{min(values):,.0f}-{max(values):,.0f}", multiple)
    Console().print(table)
