"""Tuning a large program block by block, with most of the budget spent where most of its time is."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from mlir_rl.ir.program import Program
from mlir_rl.search.driver import Budget, Search
from mlir_rl.tuning.blocks import Block, assemble, cut
from mlir_rl.tuning.outcome import Tuned, compared
from mlir_rl.tuning.progress import Report
from mlir_rl.tuning.single import Setting, guess

_SECONDS_PER_MEASUREMENT = 0.15
_COMPILE_SECONDS_PER_BLOCK = 0.25
"""The assembled program is compiled twice: to be checked, and for the caller."""
_TURN = 16
_MANY = 10_000
_CONCENTRATION = 0.8
"""Gains shrink as a search goes on, so a block's share of the budget grows more slowly than its share of the time."""


class _BlockSearch:
    def __init__(self, block: Block, setting: Setting, budget: Budget, report: Callable[[], None]) -> None:
        self.block = block
        self.search = Search(setting.space(block.program), setting.meter, budget, report)
        self._method, self._meter = setting.method, setting.meter
        self.search.recall()
        self.recalled = self.search.count
        known = setting.meter.fastest(block.program, setting.menu.threads, _MANY, cut_off=True)
        self._seconds = _SECONDS_PER_MEASUREMENT * (1 + len(known))

    @property
    def time_ns(self) -> float:
        return len(self.block.places) * self.search.best.time_ns

    @property
    def urgency(self) -> float:
        return self.time_ns**_CONCENTRATION / self._seconds

    def advance(self, count: int) -> None:
        start = time.monotonic()
        self.search.advance(self._method, count)
        if self.search.left_running:
            self._meter.close()
        self._seconds += time.monotonic() - start


def timed_blocks(program: Program, setting: Setting) -> dict[Block, int]:
    """Each block whose root can be checked, with the time that it takes in all its places."""
    roots = {block: setting.meter.root(block.program) for block in cut(program)}
    return {block: len(block.places) * ns for block, root in roots.items() if (ns := root.result().time_ns)}


def tune_blocks(program: Program, roots: dict[Block, int], setting: Setting, budget: Budget, report: Report) -> Tuned:
    meter, searches = setting.meter, list[_BlockSearch]()
    finishing = 2 + _COMPILE_SECONDS_PER_BLOCK * sum(len(block.places) for block in roots)
    searching = replace(budget, seconds=budget.seconds - min(0.4 * budget.seconds, finishing))

    def show() -> None:
        saved = sum(roots[each.block] - each.time_ns for each in searches)
        report(_count(searches), sum(roots.values()) / (sum(roots.values()) - saved))

    interrupted = False
    try:
        total = sum(map(math.sqrt, roots.values()))
        for block in sorted(roots, key=roots.__getitem__, reverse=True):
            own = replace(searching, measurements=math.inf, share=math.sqrt(roots[block]) / total)
            searches.append(_BlockSearch(block, setting, own, show))
        _search(searches, setting, searching)
    except KeyboardInterrupt:
        interrupted = True
        meter.close()
    plan = assemble(program, {each.block: each.search.best.plan.schedule for each in searches})
    whole = compared(program, [plan], meter, setting.menu.threads, 0 if interrupted else budget.seconds)
    return Tuned(whole, _count(searches), interrupted)


def _search(searches: Sequence[_BlockSearch], setting: Setting, budget: Budget) -> None:
    def room(wanted: int) -> int:
        return int(min(wanted, budget.measurements - _count(searches)))

    # One unscheduled block can outweigh all the others, so each gets a schedule even if that passes the deadline.
    for each in searches:
        if not each.search.count and room(1):
            each.advance(room(setting.meter.workers if budget.measurements == math.inf else 1))
            if not each.search.count:
                guess(each.search, setting.meter)
    while room(1) and (open_ := [each for each in searches if not each.search.spent]):
        max(open_, key=lambda each: each.urgency).advance(room(_TURN))


def _count(searches: Sequence[_BlockSearch]) -> int:
    return sum(each.search.count - each.recalled for each in searches)
