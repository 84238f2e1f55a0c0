"""Growth with the number of environments and the size of observations: ``python -m benchmarks.scaling``."""

from benchmarks.contender import CALLERS
from benchmarks.measuring import BEFORE, print_against_baseline, print_table, race, shown, summary

COUNTS = (8, 64, 256, 1024)
SIZES = (16, 1_000, 100_000, 1_000_000, 10_000_000)


def series(title, entries, rounds, seconds):
    figures = race(entries, rounds, seconds)
    for label, own in figures.items():
        own["batch_us"] = summary(
            [1e6 * entries[label.removesuffix(BEFORE)][2] / speed for speed in own["steps_per_s"]["values"]]
        )
    rows = [
        [label, shown(own["batch_us"]), f"{own['parent_us']['median']:.2f}", f"{own['megabytes']:.0f}"]
        for label, own in figures.items()
    ]
    print_table(title, ["", "us for a call of all", "parent's us for each", "PSS MB"], rows)
    print_against_baseline(title, {label: own["steps_per_s"] for label, own in figures.items()})
    return figures


def measure(rounds=5, seconds=0.4):
    packed = "SafeVectorEnv packed"
    counts = {f"{count}": (packed, "cartpole", count) for count in COUNTS}
    sizes = {f"{size}": (packed, f"bytes-{size}", 8) for size in SIZES}
    calls = {name: (name, "bytes-4", 8) for name in CALLERS}
    return {
        "environments": series("CartPoles, packed", counts, rounds, seconds),
        "bytes": series("Bytes in an observation, x 8, packed", sizes, rounds, seconds),
        "env_method": series("env_method('action_masks') on 8", calls, rounds, seconds),
    }


if __name__ == "__main__":
    measure()
