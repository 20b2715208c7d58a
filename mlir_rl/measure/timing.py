"""The timing protocol."""

import math
import time
import timeit
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

_SHORTEST_UNREPEATED_NS = 2e6
"""Below this, a first run says more about cold caches than about the code."""
_LONGEST_REPEATED_NS = 2e9
"""Above this, a disturbance is a small part of a run, and repeating it costs too much."""
_BATCH_SECONDS = 2e-4
_MOST_ROUNDS = 3
_LEAST_CPU_SHARE = 0.95
_CLOCK_SLACK_NS = 2000
_CALM_RUNS = 3
_SLOW_PACE = 1.3
"""A busy sibling hyperthread makes the probe about 1.7 times as slow, and a change of clock speed 1.1 times."""
_PROBE_EVERY_SECONDS = 3e-4
_PACE_MEMORY_SECONDS = 60
"""A core that has stayed slow for this long is taken to be so."""


class Effort(NamedTuple):
    """Repeat for `seconds`; then on to `runs` runs, unless they take more than `most_seconds`."""

    seconds: float
    runs: int
    most_seconds: float
    patience: float = 0
    """The part of `limits.patience_seconds` that it waits for a slowed core."""


QUICK = Effort(0.003, 4, 0.016, 0.005)
PARALLEL = Effort(0.02, 4, 0.04, 0.02)
"""A team waits for its slowest thread, so anything that wakes on any of its cores disturbs it."""
ROOT = Effort(0.05, 5, 0.25, 0.25)
CAREFUL = Effort(0.1, 7, 0.6, 1)
_TURNS = 5
_TURN = Effort(0.02, 2, 0.05, 0.5 / _TURNS)
LEAST_LAPS, _MOST_LAPS = 4, 40
_LAP_NS, _MOST_RUNS_IN_A_LAP = 3e5, 20


class Run(NamedTuple):
    ns: int
    preempted: bool = False
    """Whether something else had the core for part of it."""
    slowed: bool = False
    """Whether the core was slow before or after it, as when another tenant of the host uses its sibling."""


class Comparison(NamedTuple):
    root_ns: int
    time_ns: int
    spread: tuple[float, float] | None
    """The lowest and the highest speedup among the turns. None if there was time for one turn alone."""


def _probe_ns() -> int:
    start = time.perf_counter_ns()
    sum(range(500))
    return time.perf_counter_ns() - start


class Stopwatch:
    """Times runs, and between them a fixed loop, which shows a slowdown that no clock or counter here does."""

    def __init__(self, probe: Callable[[], int] = _probe_ns, clock: Callable[[], float] = time.monotonic) -> None:
        self._probe, self._clock = probe, clock
        self._least_ns, self._slow = math.inf, False
        self._last_probe = self._last_calm = -math.inf

    def time(self, call: Callable[[], object]) -> Run:
        slow_before = self._is_slow()
        cpu_start, start = time.process_time_ns(), time.perf_counter_ns()
        call()
        elapsed = time.perf_counter_ns() - start
        preempted = time.process_time_ns() - cpu_start + _CLOCK_SLACK_NS < _LEAST_CPU_SHARE * elapsed
        return Run(elapsed, preempted, self._is_slow() or slow_before)

    def _is_slow(self) -> bool:
        if (now := self._clock()) - self._last_probe > _PROBE_EVERY_SECONDS:
            ns = min(self._probe() for _ in range(3))  # the first finds cold caches
            self._least_ns = ns if now - self._last_calm > _PACE_MEMORY_SECONDS else min(ns, self._least_ns)
            self._slow, self._last_probe = ns > _SLOW_PACE * self._least_ns, now
            if not self._slow:
                self._last_calm = now
        return self._slow


def fastest(
    run: Callable[[], Run], first: Run, effort: Effort, patience_seconds: float, cutoff_ns: float | None = None
) -> int:
    """The least time of `run`, which times itself. Disturbances only ever add time, so the least varies least."""
    runs = _round(run, first, effort, cutoff_ns)
    for _ in range(_MOST_ROUNDS - 1):
        if not (best := min(runs)).preempted or best.ns > _LONGEST_REPEATED_NS:
            break
        runs += _round(run, run(), effort, cutoff_ns)
    best_ns, calm = min(runs).ns, sum(not each.slowed for each in runs)
    wanted = 0 if is_loser(best_ns, cutoff_ns) else min(_CALM_RUNS, len(runs))
    deadline = time.perf_counter() + effort.patience * patience_seconds
    while calm < wanted and time.perf_counter() + best_ns / 1e9 < deadline:
        again = run()
        best_ns, calm = min(best_ns, again.ns), calm + (not again.slowed)
    return best_ns


def in_turns(sides: Sequence[tuple[Callable[[], Run], Run]], seconds: float, patience_seconds: float) -> Comparison:
    """Time a root and a schedule alternately, so that a slow spell of the machine hurts both alike.

    Each side comes with its first run, and sits out once another turn would take its runs past `seconds`.
    """
    turns: list[list[int]] = [[] for _ in sides]
    speedups: list[float] = []
    for _ in range(_TURNS):
        playing = [not times or sum(times) + min(times) <= seconds * 1e9 for times in turns]
        if len(speedups) == 1 and not any(playing):  # a spread needs a second turn, of the faster side at least
            least = min(min(turns)[0], _LONGEST_REPEATED_NS)
            playing = [times[0] <= least for times in turns]
        if not any(playing):
            break
        for (run, first), times in compress(zip(sides, turns, strict=True), playing):
            times.append(fastest(run, run() if times else first, _TURN, patience_seconds))
        speedups.append(turns[0][-1] / turns[1][-1])
    root_ns, time_ns = map(min, turns)
    return Comparison(root_ns, time_ns, (min(speedups), max(speedups)) if len(speedups) > 1 else None)


def race(runs: Sequence[Callable[[], int]], rough_ns: Sequence[int], seconds: float) -> list[int]:
    """Time many kernels in short laps, each by its usual share of a lap. The slower half of the laps is left out.

    A shared host changes speed by more than good schedules differ, so their least times would mostly show luck.
    """
    rough = np.maximum(rough_ns, 1)
    counts = np.clip(_LAP_NS // rough, 1 + (rough < _SHORTEST_UNREPEATED_NS), _MOST_RUNS_IN_A_LAP).astype(int)
    laps, random, end = list[list[float]](), np.random.default_rng(0), time.perf_counter() + seconds
    while len(laps) < LEAST_LAPS or (len(laps) < _MOST_LAPS and time.perf_counter() < end):
        times = {n: min(runs[n]() for _ in range(counts[n])) for n in random.permutation(len(runs))}
        laps.append([math.log(max(times[n], 1)) for n in sorted(times)])
    logs = np.array(laps)
    paces = np.median(logs - np.median(logs, 0), 1)
    calm = np.argsort(paces)[: max(3, len(laps) // 2)]
    return [round(ns) for ns in np.exp(np.median(logs[calm] - paces[calm, None], 0) + paces.min())]


def least_ns(call: Callable[[], object], seconds: float) -> float:
    """For a call from Python, as beside a peer. Short ones are timed in batches, to hide the clock's cost."""
    timer = timeit.Timer(call)
    once = min(timer.repeat(2, 1))
    number = max(1, int(_BATCH_SECONDS / once))
    return min(timer.repeat(max(2, int(seconds / once / number)), number)) / number * 1e9


def is_loser(ns: int, cutoff_ns: float | None) -> bool:
    return cutoff_ns is not None and ns > max(cutoff_ns, _SHORTEST_UNREPEATED_NS)


def _round(run: Callable[[], Run], first: Run, effort: Effort, cutoff_ns: float | None) -> list[Run]:
    runs, best, start = [first], first.ns, time.perf_counter() - first.ns / 1e9
    if is_loser(first.ns, cutoff_ns):
        return runs
    while (spent := time.perf_counter() - start) < (
        effort.seconds if len(runs) >= effort.runs else effort.most_seconds
    ):
        if len(runs) > 1 and spent + best / 1e9 > effort.most_seconds:
            break
        runs.append(run())
        best = min(best, runs[-1].ns)
    return runs
