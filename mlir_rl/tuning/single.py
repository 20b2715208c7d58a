"""Tuning a program in one piece."""

import math
import time
from dataclasses import dataclass, replace

from mlir_rl.env.actions import default_menu
from mlir_rl.ir.program import Program
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.transformation import Menu
from mlir_rl.search.driver import Budget, Method, Search, Tried, remembered
from mlir_rl.search.evolution import Population
from mlir_rl.search.space import Guide, Space
from mlir_rl.tuning.outcome import Tuned, compared
from mlir_rl.tuning.progress import Report

_FINALISTS = 5
_COMPARING_SECONDS = 0.8
_FIRST_GUESS = Budget(seconds=0.3)
_DOUBTFUL_OVER_GUESS = 2
"""A cached schedule that looks this much slower than the first guess may be a leftover of some random episode."""


@dataclass(frozen=True)
class Setting:
    meter: Meter
    menu: Menu
    method: Method
    seed: int
    guide: Guide | None

    def space(self, program: Program) -> Space:
        return Space(program, self.menu, self.seed, self.meter.machine_for(program), self.guide)


def tune_whole(program: Program, setting: Setting, budget: Budget, report: Report) -> Tuned:
    meter, threads = setting.meter, setting.menu.threads
    searching = replace(budget, seconds=_searching_seconds(budget.seconds))
    search = Search(setting.space(program), meter, searching, lambda: report(search.count, search.speedup))
    try:
        search.recall()
        search.run(setting.method)
        if search.left_running:
            meter.close()
        if not search.count:
            guess(search, meter)
        finalists = _finalists(search, meter, budget)
        return Tuned(compared(program, finalists, meter, threads, budget.seconds), search.count, False)
    except KeyboardInterrupt:
        meter.close()
    try:
        return Tuned(compared(program, [search.best.plan], meter, threads, 0), search.count, True)
    except KeyboardInterrupt:
        return Tuned(search.best, search.count, True)


def first_answer(program: Program, setting: Setting) -> Tuned:
    """The best schedule in the cache, or else a guess. The root, which may be slow, runs in the comparison alone."""
    meter, threads, space = setting.meter, setting.menu.threads, setting.space(program)
    guessed = _first_guess(space)
    candidates = {plan.schedule: plan for plan in (*remembered(program, meter, threads)[:1], guessed)}
    plans, count = list(candidates.values()), int(any(schedule.steps for schedule in candidates))
    if space.estimate(plans[0]) > _DOUBTFUL_OVER_GUESS * space.estimate(guessed):
        futures = {schedule: meter.submit(plan, threads) for schedule, plan in candidates.items()}
        plans.sort(key=lambda plan: futures[plan.schedule].result().time_ns or math.inf)
        count = len(plans)
    return Tuned(compared(program, plans, meter, threads, 0), count, False)


def guess(search: Search, meter: Meter) -> None:
    """Measure one likely schedule, whatever is left of the budget."""
    for plan in search.untried([_first_guess(search.space)]):
        search.record(plan, meter.submit(plan, search.space.menu.threads).result())


def _first_guess(space: Space) -> Plan:
    population, shown = Population(space), default_menu()
    if space.guide:
        population.consult(space.guide)
    # A policy passes over an op with more loops than it can be shown.
    if not space.guide or any(len(nest.tile) > shown.max_loops for nest in space.root.state.nests.values()):
        for number in replace(_FIRST_GUESS, started=time.monotonic()).timed_range(1000, 1):
            population.breed(number)
    return population.best()


def _searching_seconds(budget: float) -> float:
    """The rest is for the finalists, and for compiling the winner."""
    return budget - min(0.2 * budget, 2 + 0.03 * min(budget, 600))


def _finalists(search: Search, meter: Meter, budget: Budget) -> list[Plan]:
    """The best of many noisy times is too low, so the fastest few are timed again, each alone, and put in order."""
    plans = [each.plan for each in search.ranked() if each is not search.root][:_FINALISTS]
    timed: list[Tried] = []
    longest = 0.0
    for plan in plans if len(plans) > 1 else ():
        if budget.seconds_left < max(3 * longest, _COMPARING_SECONDS):
            break
        start = time.monotonic()
        timed.append(Tried(plan, meter.submit(plan, search.space.menu.threads, afresh=True).result()))
        longest = max(longest, time.monotonic() - start)
    passed = [each for each in timed if each.time_ns < math.inf]
    return [each.plan for each in sorted(passed, key=lambda each: each.time_ns)] + plans[len(timed) :]
