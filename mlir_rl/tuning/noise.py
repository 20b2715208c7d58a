"""How much this machine's timings vary."""

import statistics
from typing import NamedTuple

from mlir_rl.benchmarks import operators
from mlir_rl.measure.meter import Meter
from mlir_rl.tuning.peak import time_of

TOLERABLE = 0.03
_REPEATS = 9
_SCHEDULE = "operation_1: fuse(operation_0) vectorize(d1=16, d0=4)"


class Noise(NamedTuple):
    """Differences between one measurement of a schedule and the next, as parts of the lesser."""

    median: float
    worst: float


def difference(first_ns: float, second_ns: float) -> float:
    return abs(first_ns - second_ns) / min(first_ns, second_ns)


def measure_noise(meter: Meter) -> Noise:
    """`meter` must not cache."""
    program = operators.matmul(256, 256, 256).program
    times = [time_of(program, _SCHEDULE, 1, meter) for _ in range(_REPEATS)]
    differences = list(map(difference, times, times[1:]))
    return Noise(statistics.median(differences), max(differences))
