"""The timing protocol."""

import time
from collections.abc import Callable
from typing import NamedTuple

_SHORTEST_UNREPEATED_NS = 2e6
"""Below this, a first run says more about cold caches than about the code."""


class Effort(NamedTuple):
    """Repeat for `seconds`; then on to `runs` runs, unless they take more than `most_seconds`."""

    seconds: float
    runs: int
    most_seconds: float


QUICK = Effort(0.015, 3, 0.08)
ROOT = Effort(0.05, 5, 0.25)
CAREFUL = Effort(0.1, 7, 0.6)


def time_once(call: Callable[[], object]) -> int:
    start = time.perf_counter_ns()
    call()
    return time.perf_counter_ns() - start


def fastest(run: Callable[[], int], first_ns: int, effort: Effort, cutoff_ns: float | None = None) -> int:
    """The least time of `run`, which times itself. Disturbances only ever add time, so the least varies least."""
    if cutoff_ns is not None and first_ns > max(cutoff_ns, _SHORTEST_UNREPEATED_NS):
        return first_ns
    best, runs, start = first_ns, 1, time.perf_counter() - first_ns / 1e9
    while (spent := time.perf_counter() - start) < (effort.seconds if runs >= effort.runs else effort.most_seconds):
        if runs > 1 and spent + best / 1e9 > effort.most_seconds:
            break
        best, runs = min(best, run()), runs + 1
    return best
