"""Steps per second as bars, with their quartiles."""

import matplotlib

matplotlib.use("Agg")
import matplotlib.pyplot as plt


def draw(throughput, path):
    figure, axes = plt.subplots(2, (len(throughput) + 1) // 2, figsize=(19, 7.5), layout="constrained", squeeze=False)
    for axis, (row, figures) in zip(axes.flat, throughput.items(), strict=False):
        # These move no byte of a frame, and would dwarf the rest.
        hidden = ("ceiling", "bare lockstep") if row.startswith("frames") else ()
        speeds = {name: own["steps_per_s"] for name, own in figures.items() if name not in hidden}
        names = sorted(speeds, key=lambda name: speeds[name]["median"])
        spread = [[abs(speeds[name][end] - speeds[name]["median"]) for name in names] for end in ("low", "high")]
        colours = ["#1f77b4" if name.lower().startswith("safe") else "#b0b0b0" for name in names]
        axis.barh(names, [speeds[name]["median"] for name in names], xerr=spread, color=colours)
        axis.set(title=row.replace(":", " x "), xlabel="environment steps per second")
        axis.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter())
        axis.spines[["top", "right"]].set_visible(False)
    for axis in axes.flat[len(throughput) :]:
        axis.remove()
    figure.savefig(path, dpi=80)
