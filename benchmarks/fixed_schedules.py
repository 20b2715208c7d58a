"""The best single schedule for each family: chosen from a grid."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.sources import select
from mlir_rl.env.rewards import episode_return
from mlir_rl.errors import ScheduleError
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Plan, Schedule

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
"""The loop across the lanes, and the one that is unrolled."""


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


def best_fixed(family: str, meter: Meter) -> str:
    """The grid is judged by its rewards on the validation split, as a policy is in training."""
    benchmarks = [each for each in select(split="validation") if each.program.family == family]

    def earned(text: str) -> float:
        futures = [meter.submit(planned(each, text)) for each in benchmarks]
        return sum(episode_return(found, found.root_ns) for found in (future.result() for future in futures))

    return max(grid(family), key=earned)
