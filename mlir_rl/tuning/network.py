"""Tuning a large program block by block, with most of the budget spent where most of its time is."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from mlir_rl.cost.model import CYCLES_PER_NS
from mlir_rl.ir.program import Program
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.search.driver import Budget, Search, known_plans, remembered
from mlir_rl.search.structure import structured
from mlir_rl.tuning.blocks import Block, assemble, cut
from mlir_rl.tuning.outcome import Tuned
from mlir_rl.tuning.progress import Report
from mlir_rl.tuning.single import Setting, best_known, first_guess

_SECONDS_PER_MEASUREMENT = 0.15
_FINISHING_SECONDS_PER_BLOCK = 0.1
_TURN = 12
_MANY = 10_000
_CONCENTRATION = 0.8
"""Gains shrink as a search goes on, so a block's share of the budget grows more slowly than its share of the time."""


class _BlockSearch:
    def __init__(self, block: Block, guess: Plan, setting: Setting, budget: Budget, report: Callable[[], None]) -> None:
        self.block, self._guess, self._method, self._meter = block, guess, setting.method, setting.meter
        self.search = Search(setting.space(block.program), setting.meter, budget, report, with_root=False)
        self.search.recall()
        self.recalled = self.search.count
        known = setting.meter.fastest(block.program, setting.menu.threads, _MANY, cut_off=True)
        self._seconds = _SECONDS_PER_MEASUREMENT * (1 + len(known))
        self._guessed_ns = self.search.space.estimate(guess) / CYCLES_PER_NS

    @property
    def schedule(self) -> Schedule:
        """The guess stands if nothing passed, which may be the fault of the block's inputs. The whole is checked."""
        best = self.search.best
        return best.plan.schedule if best.time_ns < math.inf else self._guess.schedule

    @property
    def urgency(self) -> float:
        time_ns = self._guessed_ns if self.search.best.time_ns == math.inf else self.search.best.time_ns
        return (len(self.block.places) * time_ns) ** _CONCENTRATION / self._seconds

    def advance(self, count: int) -> None:
        start = time.monotonic()
        if guesses := self.search.untried([self._guess]):
            self.search.measure(guesses)
        if count > len(guesses):
            self.search.advance(self._method, count - len(guesses))
        if self.search.left_running:
            self._meter.close()
        self._seconds += time.monotonic() - start


def tune_blocks(program: Program, setting: Setting, budget: Budget, report: Report) -> Tuned | None:
    """None if the program has no block."""
    structure = structured(program)
    guesses = {block: _guess(block, setting) for block in cut(structure, setting.meter.machine_for(program))}
    if not guesses:
        return None
    schedules = {block: plan.schedule for block, plan in guesses.items()}
    searches, interrupted = list[_BlockSearch](), False
    finishing = min(0.4 * budget.seconds, 1.5 + _FINISHING_SECONDS_PER_BLOCK * len(guesses))
    if (searching := replace(budget, seconds=budget.seconds - finishing)).seconds_left > 0:
        try:
            _search(guesses, searches, setting, searching, lambda: report(_count(searches), None))
        except KeyboardInterrupt:
            interrupted = True
            setting.meter.close()
    schedules |= {each.block: each.schedule for each in searches}
    return Tuned([assemble(structure, schedules)], _count(searches), interrupted, root_may_win=False)


def _guess(block: Block, setting: Setting) -> Plan:
    """Guesses are stored, since a warm start has no time to make them again."""
    space = setting.space(block.program)
    text = setting.guesses.get(block.program.hash, lambda: str(first_guess(space, sampling=False).schedule).encode())
    known = known_plans(block.program, [(text.decode(), 0)])
    guess = known[0][0] if known else space.root
    return best_known(space, guess, remembered(space, setting.meter))


def _search(
    guesses: Mapping[Block, Plan],
    searches: list[_BlockSearch],
    setting: Setting,
    budget: Budget,
    show: Callable[[], None],
) -> None:
    """It adds to `searches` as it goes, so that Ctrl-C loses none."""

    def room(wanted: int) -> int:
        return int(min(wanted, budget.measurements - _count(searches)))

    weights = {
        block: math.sqrt(len(block.places) * setting.space(block.program).estimate(plan))
        for block, plan in guesses.items()
    }
    for block, guess in guesses.items():
        own = replace(budget, measurements=math.inf, share=weights[block] / sum(weights.values()))
        searches.append(_BlockSearch(block, guess, setting, own, show))
    while room(1) and (open_ := [each for each in searches if not each.search.spent]):
        max(open_, key=lambda each: each.urgency).advance(room(_TURN))


def _count(searches: Sequence[_BlockSearch]) -> int:
    return sum(each.search.count - each.recalled for each in searches)
