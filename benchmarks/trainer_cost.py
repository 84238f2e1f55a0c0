"""The trainer's own CPU time in a step, which more cores do not shrink: ``python -m benchmarks.trainer_cost``."""

import argparse

from benchmarks.measuring import (
    add_baseline_option,
    baseline,
    print_against_baseline,
    print_table,
    race,
    shown,
    summary,
)

ROWS = {
    "SafeVectorEnv, 512 in 2 workers": ("SafeVectorEnv's own time", "free", 512),
    "the same, episodes of about 10 steps": ("SafeVectorEnv's own time", "brief", 512),
    "the same, by send and recv": ("SafeVectorEnv's own time, first-ready", "free", 512),
    "SafeSubprocVecEnv, 512 in 2 workers": ("SafeSubprocVecEnv's own time", "free", 512),
    "SafeVectorEnv, 64 in 32 sleeping workers": ("SafeVectorEnv's own time, 32 workers", "free", 64),
}


def measure(rounds=9, seconds=0.4):
    figures = {}
    for label, entry in ROWS.items():
        figures |= race({label: entry}, rounds, seconds)
    speeds = {label: own["steps_per_s"] for label, own in figures.items()}
    costs = {label: summary([1e6 / speed for speed in own["values"]]) for label, own in speeds.items()}
    title = "The trainer's thread time in a step of all"
    print_table(title, ["", "us"], [[label, shown(cost)] for label, cost in costs.items()])
    print_against_baseline(title, speeds)
    return costs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_baseline_option(parser)
    with baseline(parser.parse_args().baseline):
        measure()
