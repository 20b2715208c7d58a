"""The timing protocol."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

_SHORTEST_UNREPEATED_NS = 2e6
"""Below this, a first run says more about cold caches than about the code."""
_LONGEST_REPEATED_NS = 2e9
"""Above this, a disturbance is a small part of a run, and repeating it costs too much."""
_MOST_ROUNDS = 3
_STEADY_SPREAD = 1.2
_LEAST_CPU_SHARE = 0.95
_CLOCK_SLACK_NS = 2000


class Effort(NamedTuple):
    """Repeat for `seconds`; then on to `runs` runs, unless they take more than `most_seconds`."""

    seconds: float
    runs: int
    most_seconds: float


QUICK = Effort(0.015, 3, 0.08)
ROOT = Effort(0.05, 5, 0.25)
CAREFUL = Effort(0.1, 7, 0.6)


class Run(NamedTuple):
    ns: int
    preempted: bool = False
    """Whether something else had the core for part of it."""


def time_once(call: Callable[[], object]) -> Run:
    cpu_start, start = time.process_time_ns(), time.perf_counter_ns()
    call()
    elapsed = time.perf_counter_ns() - start
    return Run(elapsed, time.process_time_ns() - cpu_start + _CLOCK_SLACK_NS < _LEAST_CPU_SHARE * elapsed)


def fastest(run: Callable[[], Run], first: Run, effort: Effort, cutoff_ns: float | None = None) -> int:
    """The least time of `run`, which times itself. Disturbances only ever add time, so the least varies least."""
    runs = _round(run, first, effort, cutoff_ns)
    best = min(runs).ns
    for _ in range(_MOST_ROUNDS - 1):
        if best > _LONGEST_REPEATED_NS or not disturbed(runs):
            break
        runs = _round(run, run(), effort, cutoff_ns)
        best = min(best, min(runs).ns)
    return best


def disturbed(runs: Sequence[Run]) -> bool:
    """Whether even the fastest run lost its core, or most runs are far from it, so that it may be slowed too."""
    best = min(runs)
    return (
        best.preempted or statistics.median_low(each.ns for each in runs) > _STEADY_SPREAD * best.ns + _CLOCK_SLACK_NS
    )


def _round(run: Callable[[], Run], first: Run, effort: Effort, cutoff_ns: float | None) -> list[Run]:
    runs, best, start = [first], first.ns, time.perf_counter() - first.ns / 1e9
    if cutoff_ns is not None and first.ns > max(cutoff_ns, _SHORTEST_UNREPEATED_NS):
        return runs
    while (spent := time.perf_counter() - start) < (
        effort.seconds if len(runs) >= effort.runs else effort.most_seconds
    ):
        if len(runs) > 1 and spent + best / 1e9 > effort.most_seconds:
            break
        runs.append(run())
        best = min(best, runs[-1].ns)
    return runs
