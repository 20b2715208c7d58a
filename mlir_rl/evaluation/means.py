"""Geometric means by family, with bootstrap confidence intervals."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mlir_rl.evaluation.record import ALL, Mean, Row
from mlir_rl.evaluation.standing import CAP, standing

_RESAMPLES = 2000


def mean_of(ratios: Sequence[float | None]) -> Mean:
    """None is a failure. The interval comes from resampling programs, so one program alone has none."""
    logs = np.log([ratio for ratio in ratios if ratio])
    low = high = None
    if len(logs) > 1:
        random = np.random.default_rng(0)
        means = [random.choice(logs, len(logs)).mean() for _ in range(_RESAMPLES)]
        low, high = np.exp(np.percentile(means, [2.5, 97.5])).tolist()
    geomean = float(np.exp(logs.mean())) if len(logs) else None
    worst, failures = min(filter(None, ratios), default=None), len(ratios) - len(logs)
    return Mean(geomean=geomean, low=low, high=high, count=len(ratios), failures=failures, worst=worst)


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
