"""Tuning a program in one piece."""

import math
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlir_rl.ir.program import Program
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.transformation import Menu
from mlir_rl.search.driver import Budget, Method, Search, Tried
from mlir_rl.search.evolution import Nursery
from mlir_rl.search.space import Guide, Space
from mlir_rl.tuning.progress import Report

_FINALISTS = 5
_FIRST_GUESS = Budget(seconds=0.3)
_CLOSE_TO_ROOT = 1.5
_LONGEST_REPEATED_GUESS_NS = 15e6
"""A first answer should come at once, and one long run varies little."""


@dataclass(frozen=True)
class Setting:
    meter: Meter
    menu: Menu
    method: Method
    seed: int
    guide: Guide | None

    def space(self, program: Program) -> Space:
        return Space(program, self.menu, self.seed, self.guide, self.meter.machine_for(program))


class Outcome(NamedTuple):
    best: Tried
    root_ns: float
    measurements: int
    interrupted: bool


def tune_whole(program: Program, setting: Setting, budget: Budget, report: Report) -> Outcome:
    searching = replace(budget, seconds=_searching_seconds(budget.seconds))
    search = Search(setting.space(program), setting.meter, searching, lambda: report(search.count, search.speedup))
    try:
        if not budget.seconds:
            guess(search, setting.meter, afresh=True)
            return Outcome(search.best, search.root.time_ns, search.count, False)
        search.recall()
        search.run(setting.method)
        if not search.count:
            guess(search, setting.meter)
        return Outcome(*_confirmed(search, setting.meter, budget), search.count, False)
    except KeyboardInterrupt:
        return Outcome(search.best, search.root.time_ns, search.count, True)


def guess(search: Search, meter: Meter, afresh: bool = False) -> None:
    """Measure one likely schedule, whatever is left of the budget."""
    space, nursery = search.space, Nursery(search.space)
    if space.guide:
        nursery.consult(space.guide)
    else:
        for number in replace(_FIRST_GUESS, started=time.monotonic()).thoughts(1000, 1):
            nursery.breed(number)
    for plan in nursery.promising(search, 1):
        careful = afresh and bool(plan.schedule.steps)
        search.record(plan, meter.submit(plan, space.menu.threads, careful, _LONGEST_REPEATED_GUESS_NS).result())


def _searching_seconds(budget: float) -> float:
    """The rest is for the finalists, and for compiling the winner."""
    return budget - min(0.2 * budget, 1.5 + 0.03 * min(budget, 600))


def _confirmed(search: Search, meter: Meter, budget: Budget) -> tuple[Tried, float]:
    """The best of many noisy times is too low, so the finalists are timed again, each alone. Also the root's time."""
    root = search.root
    finalists: list[Tried] = []
    longest = 0.0
    for plan, _ in [each for each in search.ranked() if each is not root][:_FINALISTS]:
        if budget.seconds_left < 1.6 * longest and any(each.time_ns < math.inf for each in finalists):
            break
        start = time.monotonic()
        finalists.append(Tried(plan, meter.submit(plan, search.space.menu.threads, afresh=True).result()))
        longest = max(longest, time.monotonic() - start)
    best = min([root, *finalists], key=lambda each: each.time_ns)
    if best is not root and best.time_ns * _CLOSE_TO_ROOT > root.time_ns and root.time_ns / 1e9 < budget.seconds_left:
        again = Tried(root.plan, meter.root(root.plan.state.program, afresh=True).result())
        root = again if again.time_ns < math.inf else root
    return min(root, best, key=lambda each: each.time_ns), root.time_ns
