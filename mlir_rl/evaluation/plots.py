"""Pictures of results."""

import base64
import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from mlir_rl.evaluation.comparison import Standing
from mlir_rl.evaluation.overrides import differences
from mlir_rl.evaluation.record import SUBJECT, Evaluation
from mlir_rl.files import replacing

Curve = Sequence[tuple[int, float]]
"""Pairs the number of schedules tried so far with a batch's mean return."""
_POINTS = 40
_LABEL_COLUMNS = 80
_LINE_INCHES = 0.22


def save_png(figure: Figure, path: Path) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=120)


def data_uri(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def learning_curves(settings: Mapping[str, Sequence[Curve]]) -> Figure:
    """A thin line for each seed, and a thick one for their mean."""
    figure, axes = _axes("schedules tried", "a batch's speedup over the root")
    means = []
    for number, curves in enumerate(settings.values()):
        seeds, color = [np.array(curve).T for curve in curves if curve], f"C{number % 10}"
        for tried, returns in seeds:
            axes.plot(tried, np.exp(returns), color=color, alpha=0.35, linewidth=0.8)
        steps = np.unique([step for tried, _ in seeds for step in tried if all(step <= t[-1] for t, _ in seeds)])
        logs = np.mean([np.interp(steps, *seed) for seed in seeds], 0) if seeds else steps
        bins = np.array_split(np.arange(len(steps)), min(_POINTS, len(steps))) if seeds else []
        points = [steps[each].mean() for each in bins], [np.exp(logs[each].mean()) for each in bins]
        means += axes.plot(*points, color=color, marker=".", linewidth=2)
    axes.axhline(1, color="grey", linewidth=0.8)
    _add_legend(figure, means, differences(list(settings))[1])
    return figure


def against_measurements(standings: Sequence[Standing]) -> Figure:
    """A dot for each budget's result, timed afresh, and a line for the progress within the largest budget."""
    figure, axes = _axes("measurements spent on each program", "speedup over the root")
    handles = {}
    for number, agent in enumerate(dict.fromkeys(each.agent for each in standings)):
        own, color = [each for each in standings if each.agent == agent], f"C{number % 10}"
        if points := [(spent, mean) for spent, mean in own[-1].progress if mean.geomean]:
            rows = (
                (spent, mean.geomean, mean.low or mean.geomean, mean.high or mean.geomean) for spent, mean in points
            )
            spent, middle, low, high = zip(*rows, strict=True)
            axes.plot(spent, middle, color=color, linewidth=1.5)
            axes.fill_between(spent, low, high, color=color, alpha=0.1, linewidth=0)
        finals = [(each.measurements, each.speedup.geomean) for each in own if each.speedup.geomean]
        (handles[agent],) = axes.plot([x for x, _ in finals], [y for _, y in finals], "o", color=color, mec="white")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    _add_legend(figure, list(handles.values()), list(handles))
    return figure


def _add_legend(figure: Figure, handles: Sequence[Artist], names: Sequence[str]) -> None:
    """Below the axes, which keep their height."""
    labels = [textwrap.fill(f" {name}", _LABEL_COLUMNS) for name in names]
    figure.set_figheight(figure.get_figheight() + _LINE_INCHES * sum(label.count("\n") + 1 for label in labels))
    for text in figure.legend(handles, labels, loc="outside lower left", fontsize="small").get_texts():
        text.set_parse_math(False)


def speedup_bars(evaluation: Evaluation) -> Figure:
    figure, axes = _axes("", "speedup over the root")
    families, contenders = evaluation.speedups, list(evaluation.speedups["all"])
    width = 0.8 / len(contenders)
    for number, name in enumerate(contenders):
        label = "this run" if name == SUBJECT else name
        for place, means in enumerate(families.values()):
            # A mean over fewer programs cannot be compared with its neighbours.
            if (mean := means.get(name)) and mean.geomean and mean.count == means[SUBJECT].count:
                x = place + (number + 0.5) * width - 0.4
                axes.bar(x, mean.geomean - 1, width, 1, color=f"C{number}", label=label)
                axes.vlines(x, mean.low or mean.geomean, mean.high or mean.geomean, color="black", linewidth=1)
                label = "_"
    axes.set_xticks(range(len(families)), list(families), rotation=20, parse_math=False)
    axes.axhline(1, color="grey", linewidth=0.8)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside right upper")
    return figure


def roofline(evaluation: Evaluation) -> Figure:
    figure, axes = _axes("operations for each byte of the inputs and results", "GFLOP/s")
    points = [
        (row.family, row.flops / row.bytes, row.flops / row.time_ns)
        for row in evaluation.benchmarks
        if row.time_ns and row.flops and row.bytes
    ]
    bytes_per_ns = evaluation.peak_gibps * 2**30 / 1e9
    ridge = evaluation.peak_gflops / bytes_per_ns
    intensities = [ridge, *(intensity for _, intensity, _ in points)]
    corners = np.array([min(intensities) / 2, ridge, max(intensities) * 2])
    axes.plot(corners, np.minimum(corners * bytes_per_ns, evaluation.peak_gflops), color="black", label="measured peak")
    for family in dict.fromkeys(family for family, _, _ in points):
        axes.plot(*zip(*(point[1:] for point in points if point[0] == family), strict=True), ".", label=family)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    for text in figure.legend(loc="outside right upper").get_texts():
        text.set_parse_math(False)
    return figure


def _axes(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel, yscale="log", axisbelow=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(LogFormatter())
    axes.grid(alpha=0.3)
    return figure, axes
