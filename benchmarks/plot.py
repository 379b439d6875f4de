"""A picture of the benchmark's main table."""

from __future__ import annotations

from .rivals import RIVALS


def plot(times: dict[str, dict[str, float]], path: str) -> None:
    import matplotlib.pyplot as pyplot

    figure, axes = pyplot.subplots(figsize=(9, 0.27 * len(times) + 1.5), layout="constrained")
    for rival, marker in zip(RIVALS, "osD^|", strict=True):
        points = [(t[rival] / t["ours"], row) for row, t in enumerate(times.values()) if rival in t]
        if points:
            axes.scatter(*zip(*points, strict=True), marker=marker, label=rival, s=28)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(
        xscale="log", xlabel="rival's time / pypto_jax's time (right of the line: we are faster)"
    )
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(times)), list(times), fontsize=8)
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=len(RIVALS))
    figure.savefig(path, dpi=110)
