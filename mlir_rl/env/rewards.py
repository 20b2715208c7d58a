"""From measurements to rewards."""

import math
from typing import Any

from mlir_rl.measure.job import Measurement

REWARDS = ("terminal", "immediate")
FAILURE_REWARD = -5.0
"""As for a kernel 150 times slower than its root."""
ILLEGAL_ACTION_REWARD = -0.05


def speedup(measurement: Measurement, root_ns: float | None) -> float | None:
    return root_ns / measurement.time_ns if root_ns and measurement.time_ns else None


def episode_return(measurement: Measurement, root_ns: float | None) -> float:
    ratio = speedup(measurement, root_ns)
    return FAILURE_REWARD if ratio is None else math.log(ratio)


def outcome(measurement: Measurement, root_ns: float | None) -> dict[str, Any]:
    """Times are floats, since a vector environment cannot put None in an array of integers."""
    return {
        "status": measurement.status,
        "detail": measurement.detail,
        "exec_time_ns": measurement.time_ns and float(measurement.time_ns),
        "root_time_ns": root_ns and float(root_ns),
        "speedup": speedup(measurement, root_ns),
        "cached": measurement.cached,
        "simulated": measurement.simulated,
    }
