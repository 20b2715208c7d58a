"""Measuring what a search method proposes, until the budget is spent."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from mlir_rl.errors import ScheduleError
from mlir_rl.ir.program import Program
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.meter import Meter
from mlir_rl.measure.session import ROOT
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.search.space import Space

_REMEMBERED = 8
_CUTOFF_OVER_BEST = 2
_GIVE_UP_OVER_BEST = 4
_LEAST_PATIENCE_SECONDS = 0.5
"""Giving up on a run costs a new worker, which takes about as long as this."""
_BARREN_BATCHES = 50
"""After this many in a row with nothing new, the program has no more schedules to offer."""


@dataclass
class Budget:
    """Whichever runs out first."""

    seconds: float = math.inf
    measurements: float = math.inf
    started: float = field(default_factory=time.monotonic)
    share: float = 1
    """The part of `seconds` that a search may count on, when several take turns."""

    @property
    def seconds_left(self) -> float:
        return self.seconds - (time.monotonic() - self.started)

    def timed_range(self, most: int, share: float) -> Iterator[int]:
        """Counts to `most`, but stops once that has taken `share` of the search's time, or the time is up."""
        end = time.monotonic() + min(share * self.share * self.seconds, self.seconds_left)
        for number in range(most):
            yield number
            if time.monotonic() > end:
                return


class Tried(NamedTuple):
    plan: Plan
    measurement: Measurement

    @property
    def time_ns(self) -> float:
        return self.measurement.time_ns or math.inf


class Search:
    """Methods think between batches, never during one, so that they disturb no timing."""

    def __init__(
        self, space: Space, meter: Meter, budget: Budget, report: Callable[[], None], with_root: bool = True
    ) -> None:
        """Without the root, which may be slow, there is no speedup."""
        self.space, self.budget = space, budget
        self._meter, self._report, self._with_root = meter, report, with_root
        root = meter.root(space.root.state.program).result() if with_root else Measurement("ok")
        self.best = self.root = Tried(space.root, root)
        self.tried: dict[Schedule, Tried] = {space.root.schedule: self.best}
        self._batches: Batches | None = None
        self._waiting: Sequence[Plan] = ()
        self._barren = 0
        self.left_running = False
        """Whether the time ran out on a measurement, which the meter's owner may want to stop."""

    @property
    def count(self) -> int:
        return len(self.tried) - 1

    @property
    def speedup(self) -> float | None:
        return self.root.time_ns / self.best.time_ns if self._with_root else None

    @property
    def spent(self) -> bool:
        budget = self.budget
        return budget.seconds_left <= 0 or self.count >= budget.measurements or self._barren >= _BARREN_BATCHES

    def ranked(self) -> list[Tried]:
        """Those that are `ok`, fastest first."""
        return sorted((each for each in self.tried.values() if each.time_ns < math.inf), key=lambda t: t.time_ns)

    def time_of(self, plan: Plan) -> float:
        return self.tried[plan.schedule].time_ns if plan.schedule in self.tried else math.inf

    def untried(self, plans: Sequence[Plan]) -> list[Plan]:
        plans = [plan for plan in plans if plan.schedule not in self.tried and self.space.allows(plan)]
        return list({plan.schedule: plan for plan in plans}.values())

    def recall(self) -> None:
        """Start from the best schedules in the cache. The first is taken even when no time is left."""
        threads = self.space.menu.threads
        if plans := self.untried(remembered(self.space, self._meter)):
            self.record(plans[0], self._meter.submit(plans[0], threads, with_root=self._with_root).result())
        self.measure(plans)

    def run(self, method: "Method") -> None:
        self._wait_through(self.running(method))

    def advance(self, method: "Method", count: int | None = None) -> None:
        """Measure the method's next batch, or up to `count` plans of it."""
        self._wait_through(self._advancing(method, count))

    def measure(self, plans: Sequence[Plan]) -> None:
        """In order, on all workers, as far as the budget goes."""
        self._wait_through(self._measuring(plans))

    def running(self, method: "Method") -> "Waits":
        """The whole search, for a caller that runs several at once."""
        while not self.spent:
            yield from self._advancing(method)

    def _advancing(self, method: "Method", count: int | None = None) -> "Waits":
        if self.spent:
            return
        self._batches = self._batches or method(self)
        batch, before = self._waiting or next(self._batches), self.count
        self._waiting = batch[count:] if count else ()
        yield from self._measuring(batch[:count])
        self._barren = self._barren + 1 if self.count == before else 0

    def _measuring(self, plans: Sequence[Plan]) -> "Waits":
        waiting = self.untried(plans)[::-1]
        running: dict[Future[Measurement], Plan] = {}
        while self.budget.seconds_left > 0:
            room = min(self._meter.workers, self.budget.measurements - self.count)
            while waiting and len(running) < room:
                plan = waiting.pop()
                running[self._submit(plan)] = plan
            if not running:
                return
            yield list(running)
            for future in [each for each in running if each.done()]:
                self.record(running.pop(future), future.result())
            self._report()
        late = wait(running, _LEAST_PATIENCE_SECONDS / 2)
        for future in late.done:
            self.record(running[future], future.result())
        self.left_running |= bool(late.not_done)

    def _wait_through(self, waits: "Waits") -> None:
        for futures in waits:
            wait(futures, min(self.budget.seconds_left, 0.25), FIRST_COMPLETED)

    def record(self, plan: Plan, measurement: Measurement) -> None:
        tried = self.tried[plan.schedule] = Tried(plan, measurement)
        self.best = min(self.best, tried, key=lambda each: each.time_ns)

    def _submit(self, plan: Plan) -> Future[Measurement]:
        best_ns = self.best.time_ns
        patience = max(_LEAST_PATIENCE_SECONDS, _GIVE_UP_OVER_BEST * best_ns / 1e9)
        cutoff_ns, seconds = (_CUTOFF_OVER_BEST * best_ns, patience) if best_ns < math.inf else (None, None)
        return self._meter.submit(plan, self.space.menu.threads, False, cutoff_ns, seconds, self._with_root)


def run_together(searches: Iterable["Waits"], count: int) -> Iterator[None]:
    """Keep `count` going, so that workers measure for some while this process thinks. Yields as each one ends."""
    waiting, running = iter(searches), dict["Waits", list[Future[Measurement]]]()
    while running := running | {search: [] for search in islice(waiting, count - len(running))}:
        ready = (each for each, futures in running.items() if not futures or any(f.done() for f in futures))
        if (search := next(ready, None)) is None:
            wait([future for futures in running.values() for future in futures], return_when=FIRST_COMPLETED)
        elif (futures := next(search, None)) is not None:
            running[search] = futures
        else:
            del running[search]
            yield


def remembered(space: Space, meter: Meter) -> list[Plan]:
    """The cache's best schedules. Those of other toolchains have no time that counts, but were probably tuned."""
    program, threads = space.root.state.program, space.menu.threads
    timed = [pair for pair in meter.fastest(program, threads, _REMEMBERED) if pair[0] != ROOT]
    outdated = [(text, 0) for text in meter.outdated(program, threads, _REMEMBERED) if text != ROOT]
    return [plan for plan, _ in known_plans(program, timed + outdated) if space.allows(plan)]


def known_plans(program: Program, timed: Sequence[tuple[str, int]]) -> list[tuple[Plan, int]]:
    plans = []
    for text, time_ns in timed:
        with suppress(ScheduleError):  # a later release may share this cache
            plans.append((Plan.of(program, Schedule.parse(text)), time_ns))
    return plans


Waits = Iterator[list[Future[Measurement]]]
"""Yields the measurements that are under way, and can go on once one of them is done."""
Batches = Generator[Sequence[Plan], None, None]
Method = Callable[[Search], Batches]
"""Yields plans to measure, without end. When it goes on, their times are in the search."""
