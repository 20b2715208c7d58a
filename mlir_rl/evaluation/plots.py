"""Pictures of results."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from mlir_rl.files import replacing


def plot_learning_curve(curve: Sequence[tuple[int, float]], path: Path) -> None:
    """`curve` pairs the number of episodes so far with a batch's mean return."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([episodes for episodes, _ in curve], [math.exp(mean) for _, mean in curve], marker=".")
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="episodes", ylabel="speedup over the root (geometric mean of a batch)", yscale="log")
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=120)
