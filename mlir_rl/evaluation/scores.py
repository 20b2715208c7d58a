"""The one way to score schedules: each is timed afresh, in turns with its root."""

import statistics
from collections.abc import Iterable, Sequence

from tqdm import tqdm

from mlir_rl.env.rewards import speedup
from mlir_rl.evaluation.record import Outcome
from mlir_rl.measure.meter import PAIRED_SECONDS, Meter
from mlir_rl.schedule.schedule import Plan


def score(
    plans: Sequence[Plan], meter: Meter, threads: int, title: str | None = None, seconds: float = PAIRED_SECONDS
) -> list[Outcome]:
    """Never from the cache: the best of many noisy times is too low."""
    futures = [meter.compare(plan, threads, seconds) for plan in plans]
    found = (future.result() for future in tqdm(futures, title, leave=False, disable=not title))
    return [
        Outcome(
            status=each.status,
            detail=each.detail,
            schedule=str(plan.schedule),
            time_ns=each.time_ns,
            root_time_ns=each.root_ns,
            speedup=speedup(each, each.root_ns),
            speedup_spread=each.spread,
            measurements=1,
        )
        for plan, each in zip(plans, found, strict=True)
    ]


def geomean(outcomes: Iterable[Outcome]) -> float | None:
    """Failures have no speedup, and are left out: count them beside this."""
    speedups = [each.speedup for each in outcomes if each.speedup]
    return statistics.geometric_mean(speedups) if speedups else None


def geomean_spread(outcomes: Iterable[Outcome]) -> list[float] | None:
    """The mean if every program had its worst turn, and if every one had its best."""
    spreads = [each.speedup_spread or (each.speedup, each.speedup) for each in outcomes if each.speedup]
    return [statistics.geometric_mean(ends) for ends in zip(*spreads, strict=True)] or None
