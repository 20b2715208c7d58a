"""Tuning a program in one piece."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlir_rl.cost.estimate import estimated_cycles
from mlir_rl.ir.program import Program
from mlir_rl.measure.meter import Meter
from mlir_rl.measure.timing import LEAST_LAPS
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.transformation import Menu
from mlir_rl.search.driver import Budget, Method, Search, remembered
from mlir_rl.search.evolution import Population
from mlir_rl.search.space import Guide, Space
from mlir_rl.store import Store
from mlir_rl.tuning.outcome import Tuned, checked_root
from mlir_rl.tuning.progress import Report

_FASTEST, _LIKELIEST, _CONSIDERED = 4, 3, 40
_CLOSING_SECONDS = 0.25
"""For the last check, and for compiling the winner. More would leave a search of a few seconds without a race."""
_MOST_RACING_SECONDS, _RACING_SHARE = 1.5, 0.03
_COMPILING_SECONDS = 0.05
_MARGIN = 1.02
"""By which a finalist must beat the first answer. A smaller lead seldom holds with buffers at other addresses."""
_HOPELESS_OVER_GUESS = 3
_ROOT_CYCLES_PER_BUDGET_SECOND = 1e6
_DOUBTFUL_OVER_GUESS = 2
"""A cached schedule that looks this much slower than the first guess may be a leftover of some random episode."""


@dataclass(frozen=True)
class Setting:
    meter: Meter
    menu: Menu
    method: Method
    seed: int
    guide: Guide | None
    guesses: Store

    def space(self, program: Program) -> Space:
        return Space(program, self.menu, self.seed, self.meter.machine_for(program), self.guide)


def tune_whole(program: Program, setting: Setting, budget: Budget, report: Report) -> Tuned:
    meter, space = setting.meter, setting.space(program)
    guess = first_guess(space)
    if with_root := _root_may_win(space, guess, budget):
        checked_root(program, meter)
    searching = replace(budget, seconds=_searching_seconds(budget.seconds))
    search = Search(space, meter, searching, lambda: report(search.count, search.speedup), with_root)
    try:
        search.recall()
        search.run(setting.method)
        if search.left_running:
            meter.close()
        plans = _finalists(search, guess, meter, budget) if search.count else [guess]
        return Tuned(plans, max(search.count, bool(plans and plans[0].schedule.steps)), False, with_root)
    except KeyboardInterrupt:
        meter.close()
        return Tuned([search.best.plan if search.count else guess], search.count, True, with_root)


def first_answer(program: Program, setting: Setting) -> Tuned:
    """The best schedule in the cache, or else a guess."""
    meter, threads, space = setting.meter, setting.menu.threads, setting.space(program)
    guess, known = first_guess(space), remembered(space, meter)[:1]
    candidates = {plan.schedule: plan for plan in (*known, guess)}
    plans, count = list(candidates.values()), int(any(schedule.steps for schedule in candidates))
    if best_known(space, guess, known) is not plans[0] and len(plans) > 1:
        futures = {schedule: meter.submit(plan, threads, with_root=False) for schedule, plan in candidates.items()}
        plans.sort(key=lambda plan: futures[plan.schedule].result().time_ns or math.inf)
        count = len(plans)
    return Tuned(plans, count, False, _root_may_win(space, guess, Budget(0)))


def best_known(space: Space, guess: Plan, known: Sequence[Plan]) -> Plan:
    """The first of the cache's schedules, unless it is doubtful, or was tuned for one thread and looks slower."""
    if not known:
        return guess
    margin = 1 if guess.state.parallel and not known[0].state.parallel else _DOUBTFUL_OVER_GUESS
    return known[0] if space.estimate(known[0]) <= margin * space.estimate(guess) else guess


def first_guess(space: Space, sampling: bool = True) -> Plan:
    population = Population(space)
    population.sketch(few=True)
    population.consult(sampling)
    return population.best()


def _root_may_win(space: Space, guess: Plan, budget: Budget) -> bool:
    """A root can take minutes, so it runs only if it looks about as fast as the guess, or costs next to nothing."""
    root, other = (estimated_cycles(plan.state, space.target) for plan in (space.root, guess))
    return root < _HOPELESS_OVER_GUESS * other or root < _ROOT_CYCLES_PER_BUDGET_SECOND * budget.seconds


def _searching_seconds(budget: float) -> float:
    """The rest is for the finalists, and for compiling the winner."""
    return budget - min(0.2 * budget, 2 + 0.03 * min(budget, 600))


def _finalists(search: Search, guess: Plan, meter: Meter, budget: Budget) -> list[Plan]:
    """The best of many noisy times is partly luck, so the fastest race the guess and those that the estimate backs."""
    if not (ranked := [each for each in search.ranked() if each is not search.root]):
        return []
    backed = sorted(ranked[:_CONSIDERED], key=lambda each: each.time_ns * search.space.estimate(each.plan))
    offers = [each.plan for each in (*ranked[:1], *backed[:_LIKELIEST], *ranked[1:_FASTEST])]
    if guess.schedule.steps and search.time_of(guess) < _HOPELESS_OVER_GUESS * ranked[0].time_ns:
        offers.insert(1, guess)
    plans = list({plan.schedule: plan for plan in offers}.values())
    seconds = min(budget.seconds_left - _CLOSING_SECONDS, _MOST_RACING_SECONDS + _RACING_SHARE * budget.seconds)
    each_seconds = _COMPILING_SECONDS + (LEAST_LAPS + 2) * ranked[0].time_ns / 1e9
    if len(entrants := plans[: int(max(0, min(len(plans), seconds / each_seconds)))]) < 2:
        return plans
    racing = min(_MOST_RACING_SECONDS, seconds - len(entrants) * _COMPILING_SECONDS)
    times = meter.race(entrants, search.space.menu.threads, racing).result().race_ns
    judged = [
        ns / (_MARGIN if plan.schedule == guess.schedule else 1) for plan, ns in zip(entrants, times, strict=False)
    ]
    return [entrants[number] for number in np.argsort(judged)] + plans[len(times) :]
