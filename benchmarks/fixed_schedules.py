"""The best single schedule for each family: chosen from a grid on the validation split, and timed on eval."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product

from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.sources import select
from mlir_rl.cli.output import print_table
from mlir_rl.env.rewards import episode_return
from mlir_rl.errors import ScheduleError
from mlir_rl.evaluation.scores import geomean, score
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.units import times

REGISTER_TILES = ((8, 8), (16, 1), (16, 4), (16, 6), (16, 8), (24, 4), (32, 4), (32, 8), (64, 1), (64, 4), (64, 6))
"""Those that suit AVX2, and those that suit AVX-512."""
LOOP_PAIRS = {
    "matmul": [(1, 0)],
    "batch_matmul": [(2, 1)],
    "conv": [(3, 1), (3, 2), (1, 3)],
    "depthwise_conv": [(3, 2), (2, 1), (2, 3)],
    "pooling": [(3, 2), (3, 1)],
    "elementwise": [(3, 2)],
}
"""The loop across the lanes, and the one that is spelled out."""


def grid(family: str) -> Iterator[str]:
    openings = ["", f"tile(d{LOOP_PAIRS[family][0][0]}=64)"] if "matmul" in family else ["", "img2col", "flatten"]
    for opening, (lanes, rows), (width, height) in product(openings, LOOP_PAIRS[family], REGISTER_TILES):
        yield f"{opening} vectorize(d{lanes}={width}, d{rows}={height})".strip()


def planned(benchmark: Benchmark, text: str) -> Plan:
    """`text` on the main op, after fusing its fill. A transformation that is illegal on this program is skipped."""
    plan = Plan.of(benchmark.program)
    for _, transformation in Schedule.parse(f"operation_0: fuse(operation_0) {text}").steps:
        with suppress(ScheduleError):
            plan = plan.then(transformation)
    return plan


def speedup(benchmarks: Sequence[Benchmark], text: str, meter: Meter, careful: bool) -> float:
    """The grid is judged by rewards, as a policy is in training."""
    plans = [planned(each, text) for each in benchmarks]
    if careful:
        return geomean(score(plans, meter, 1, text)) or 0.0
    found = [future.result() for future in [meter.submit(plan) for plan in plans]]
    return math.exp(statistics.fmean(episode_return(each, each.root_ns) for each in found))


def main() -> None:
    rows = []
    with Meter() as meter:
        for family in LOOP_PAIRS:
            validation, evaluation = (
                [each for each in select(split=split) if each.program.family == family]
                for split in ("validation", "eval")
            )
            _, best = max((speedup(validation, text, meter, careful=False), text) for text in grid(family))
            rows.append((family, len(evaluation), times(speedup(evaluation, best, meter, careful=True)), best))
    print_table(("family", "programs", "speedup", "schedule"), rows)


if __name__ == "__main__":
    main()
