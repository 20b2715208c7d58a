"""Speedups of whole schedules, each timed in turns with its root."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tqdm import tqdm

from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.env.rewards import speedup
from mlir_rl.measure.meter import BRIEF_SECONDS, PAIRED_SECONDS, Meter
from mlir_rl.schedule.schedule import Plan


class Score(NamedTuple):
    name: str
    family: str
    status: str
    speedup: float | None
    schedule: str
    speedup_spread: tuple[float, float] | None
    time_ns: int | None
    root_time_ns: int | None
    detail: str


def score(
    planned: Sequence[tuple[Benchmark, Plan]], meter: Meter, threads: int, title: str, careful: bool = True
) -> list[Score]:
    futures = [meter.compare(plan, threads, PAIRED_SECONDS if careful else BRIEF_SECONDS) for _, plan in planned]
    scores = []
    for (benchmark, plan), future in zip(tqdm(planned, title, leave=False), futures, strict=True):
        found = future.result()
        outcome = (found.status, speedup(found, found.root_ns), str(plan.schedule), found.spread)
        scores.append(
            Score(benchmark.name, benchmark.program.family, *outcome, found.time_ns, found.root_ns, found.detail)
        )
    return scores


def geomean(scores: Iterable[Score]) -> float | None:
    """Failures have no speedup, and are left out: count them beside this."""
    speedups = [each.speedup for each in scores if each.speedup]
    return statistics.geometric_mean(speedups) if speedups else None


def geomean_spread(scores: Iterable[Score]) -> list[float] | None:
    """The mean if every program had its worst turn, and if every one had its best."""
    spreads = [each.speedup_spread or (each.speedup, each.speedup) for each in scores if each.speedup]
    return [statistics.geometric_mean(ends) for ends in zip(*spreads, strict=True)] or None


def by_family(scores: Iterable[Score]) -> dict[str, list[Score]]:
    families = defaultdict(list)
    for each in scores:
        families[each.family].append(each)
    return dict(families)
