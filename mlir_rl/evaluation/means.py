"""Geometric means by family, with bootstrap confidence intervals."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mlir_rl.evaluation.record import ALL, Mean, Row
from mlir_rl.evaluation.standing import CAP, standing

_RESAMPLES = 2000


def mean_of(ratios: Sequence[float | None]) -> Mean:
    """None is a failure."""
    return mean_across(np.array([[ratio or np.nan for ratio in ratios]]))


def mean_across(ratios: NDArray[np.float64]) -> Mean:
    """It has a row for each seed and a column for each program, and NaN is a failure.

    The interval comes from resampling both, each program with all its seeds. One ratio alone has none.
    """
    passed = ~np.isnan(ratios)
    counts = {"count": ratios.size, "failures": int((~passed).sum())}
    if not passed.any():
        return Mean(geomean=None, low=None, high=None, **counts)
    logs, low, high = np.log(np.where(passed, ratios, 1)), None, None
    if passed.sum() > 1:
        random = np.random.default_rng(0)
        seeds, programs = (random.multinomial(size, np.full(size, 1 / size), _RESAMPLES) for size in ratios.shape)
        sums, weights = (((seeds @ each) * programs).sum(1) for each in (logs, passed))
        low, high = np.exp(np.percentile(sums[weights > 0] / weights[weights > 0], [2.5, 97.5])).tolist()
    return Mean(geomean=math.exp(logs[passed].mean()), low=low, high=high, worst=ratios[passed].min(), **counts)


def speedup_means(rows: Sequence[Row]) -> dict[str, dict[str, Mean]]:
    means = {}
    for family, members in _families(rows).items():
        ratios = defaultdict(list)
        for row in members:
            for contender, ratio in row.speedups().items():
                ratios[contender].append(ratio)
        means[family] = {contender: mean_of(each) for contender, each in ratios.items()}
    return means


def pytorch_means(rows: Sequence[Row]) -> dict[str, Mean]:
    means = {}
    for family, members in _families(rows).items():
        if found := standing((row.calls.our_time_ns, [row.calls.pytorch_time_ns]) for row in members if row.calls):
            headline = {"geomean": found.mean, "worst": found.worst, "cap": CAP}
            means[family] = mean_of(found.capped).model_copy(update=headline)
    return means


def _families(rows: Sequence[Row]) -> dict[str, Sequence[Row]]:
    names = dict.fromkeys(row.family for row in rows)
    return {**{name: [row for row in rows if row.family == name] for name in names}, ALL: rows}
