"""Start time, memory and a whole PPO run, and learning with faults: ``python -m benchmarks.training``."""

import functools
import json
import logging
import subprocess
import sys

from benchmarks.measuring import ROOT, child_environ, interleaved, print_table, ratio, shown, summary, with_baseline

NAMES = ("safevec", "safevec packed", "SubprocVecEnv", "DummyVecEnv")
STEPS = 25_000


def run_script(label, name):
    command = [sys.executable, ROOT / "benchmarks" / "user_script.py", name, str(STEPS)]
    return json.loads(subprocess.run(command, env=child_environ(label), capture_output=True, check=True).stdout)


def measure(rounds=3):
    names = with_baseline({name: name for name in NAMES})
    runs = interleaved({label: functools.partial(run_script, label, name) for label, name in names.items()}, rounds)
    curves = {json.dumps(run["returns"]) for own in runs.values() for run in own}
    results = {
        name: {key: summary([run[key] for run in own]) for key in ("start_s", "workers_mb", "learn_s")}
        for name, own in runs.items()
    }
    rows = [
        [
            name,
            *(
                f"{shown(own[key], '.2f')}, {ratio(results['SubprocVecEnv'][key], own[key])['median']:.1f}x"
                if own[key]["low"]
                else ""
                for key in own
            ),
        ]
        for name, own in results.items()
    ]
    title = f"CartPole x 8 from an SB3 script; SubprocVecEnv's figure is Nx. Same last 100 returns: {len(curves) == 1}"
    print_table(title, ["", "start, s", "workers' PSS, MB", f"start and {STEPS:,} PPO steps, s"], rows)
    return {"figures": results, "same_returns": len(curves) == 1}


def compare_learning(seeds=5):
    from safevec._cli.demo import train

    logging.disable(logging.WARNING)
    runs = {
        name: [train(60_000, seed, faults) for seed in range(1, seeds + 1)]
        for name, faults in (("no faults", False), ("segfaults", True))
    }
    rows = [[name, *(f"{score:.0f} ({crashes})" for score, crashes in own)] for name, own in runs.items()]
    print_table("The demo's mean return (and crashes), by seed", ["", *map(str, range(1, seeds + 1))], rows)
    return runs


if __name__ == "__main__":
    measure()
    compare_learning()
