"""All speed benchmarks, as tables, JSON and a plot: ``python -m benchmarks``."""

import argparse
import json
import platform
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    checkpoints,
    multi_agent,
    ordinary_cases,
    own_pace,
    plot,
    resuming,
    scaling,
    throughput,
    trainer_cost,
    training,
)
from benchmarks.contender import CORES
from benchmarks.measuring import add_baseline_option, baseline

SECTIONS = {
    "throughput": throughput.measure,
    "busy": lambda: throughput.measure(throughput.BUSY_ROWS, throughput.BUSY_CONTENDERS, rounds=7, busy=True),
    "ordinary": ordinary_cases.measure,
    "own-pace": own_pace.measure,
    "checkpoints": checkpoints.measure,
    "rollout": lambda: throughput.measure(throughput.ROLLOUT_ROWS),
    "trainer": trainer_cost.measure,
    "multi-agent": multi_agent.measure,
    "resuming": resuming.measure,
    "scaling": scaling.measure,
    "training": training.measure,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SECTIONS), default=list(SECTIONS))
    parser.add_argument("--out", type=Path, default=Path("results"))
    add_baseline_option(parser)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    versions = {name: version(name) for name in ("safevec", "numpy", "gymnasium", "stable-baselines3", "torch")}
    results = {
        "machine": {"cores": CORES, "platform": platform.platform(), "python": platform.python_version(), **versions}
    }
    with baseline(arguments.baseline):
        for name in arguments.only:
            results[name] = SECTIONS[name]()
            (arguments.out / "benchmarks.json").write_text(json.dumps(results, indent=1))
    if "throughput" in results:
        plot.draw(results["throughput"], arguments.out / "throughput.png")
    print(f"Saved in {arguments.out}/")
