"""Speedups of whole schedules, always against a root that was timed on the same kind of CPU."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tqdm import tqdm

from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.env.rewards import speedup
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Plan


class Score(NamedTuple):
    name: str
    family: str
    status: str
    speedup: float | None
    schedule: str


def score(
    planned: Sequence[tuple[Benchmark, Plan]], meter: Meter, threads: int, title: str, afresh: bool = True
) -> list[Score]:
    futures = [meter.submit(plan, threads, afresh) for _, plan in planned]
    scores = []
    for (benchmark, plan), future in zip(tqdm(planned, title, leave=False), futures, strict=True):
        measurement = future.result()
        ratio = speedup(measurement, measurement.root_ns)
        scores.append(Score(benchmark.name, benchmark.program.family, measurement.status, ratio, str(plan.schedule)))
    return scores


def geomean(scores: Iterable[Score]) -> float | None:
    """Failures have no speedup, and are left out: count them beside this."""
    speedups = [each.speedup for each in scores if each.speedup]
    return statistics.geometric_mean(speedups) if speedups else None


def by_family(scores: Iterable[Score]) -> dict[str, list[Score]]:
    families = defaultdict(list)
    for each in scores:
        families[each.family].append(each)
    return dict(families)
