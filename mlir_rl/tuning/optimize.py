"""From a program and a budget to the fastest checked kernel found."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Never

from tqdm import tqdm

from mlir_rl.compiler.kernel import Kernel
from mlir_rl.env.actions import make_menu
from mlir_rl.errors import MlirRLError, ProgramError, ScheduleError
from mlir_rl.ir.compute import MAX_LOOPS
from mlir_rl.ir.program import Program
from mlir_rl.measure.meter import Meter
from mlir_rl.registry import DEFAULT_ID, presets
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.search.driver import Budget, Search, Tried
from mlir_rl.search.evolution import Nursery
from mlir_rl.search.methods import METHODS
from mlir_rl.search.space import Space

DEFAULT_METHOD = "evolutionary"
_FINALISTS = 5
_REMEMBERED = 8
_FIRST_GUESS = Budget(seconds=0.3)
_CLOSE_TO_ROOT = 1.5


@dataclass(frozen=True)
class Result:
    kernel: Kernel
    schedule: Schedule
    time_ns: int
    root_time_ns: int
    measurements: int
    """How many schedules were tried."""
    interrupted: bool
    """Whether Ctrl-C ended the search. The time is then the search's own, not a fresh one."""

    @property
    def speedup(self) -> float:
        return self.root_time_ns / self.time_ns


def optimize(
    program: Program,
    budget: float = 30,
    threads: int = 1,
    *,
    method: str = DEFAULT_METHOD,
    measurements: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Search for `budget` seconds, or until `measurements` schedules have been tried.

    Timing the root comes first, and is outside the budget. The result is checked against the root, and never slower.
    """
    _check(program, budget, method, measurements)
    preset = presets()[DEFAULT_ID]
    space = Space(program, make_menu(preset["actions"], preset["sizes"], MAX_LOOPS, MAX_LOOPS, threads), seed)
    with Meter() as meter:
        meter.check_fits(program)
        root = meter.root(program).result()
        if root.status != "ok":
            raise ProgramError(root.detail)
        whole = Budget(budget, math.inf if measurements is None else measurements)
        interrupted = False
        with _progress_bar(program, whole, progress) as bar:
            search = Search(space, meter, replace(whole, seconds=_searching_seconds(budget)), bar.show)
            best, root_ns = search.best, search.best.time_ns
            try:
                _explore(search, meter, method)
                best, root_ns = _confirmed(search, meter, whole)
            except KeyboardInterrupt:
                best, interrupted = search.best, True
    kernel = Kernel(best.plan, threads)
    return Result(kernel, kernel.schedule, int(best.time_ns), int(root_ns), search.count, interrupted)


def _check(program: Program, budget: float, method: str, measurements: int | None) -> None:
    if not isinstance(program, Program):
        raise MlirRLError(f"optimize takes a Program, as from Program.from_file, not a {type(program).__name__}")
    if method not in METHODS:
        raise MlirRLError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    if not isinstance(budget, int | float) or not budget >= 0 or (budget == math.inf and measurements is None):
        raise MlirRLError(f"budget must be a number of seconds, at least 0, not {budget!r}")
    if measurements is not None and not (isinstance(measurements, int) and measurements > 0):
        raise MlirRLError(f"measurements must be a whole number of at least 1, not {measurements!r}")


def _searching_seconds(budget: float) -> float:
    """The rest is for the finalists, and for compiling the winner."""
    return budget - min(0.3 * budget, 1.5 + 0.03 * min(budget, 600))


def _explore(search: Search, meter: Meter, method: str) -> None:
    program, threads = search.space.root.state.program, search.space.menu.threads
    remembered = []
    for text in meter.fastest(program, threads, _REMEMBERED):
        with suppress(ScheduleError):  # a later release may share this cache
            remembered.append(Plan.of(program, Schedule.parse(text)))
    if remembered:
        search.record(remembered[0], meter.submit(remembered[0], threads).result())
    search.measure(remembered)
    search.run(METHODS[method])
    if not search.count:
        nursery = Nursery(search.space)
        for number in replace(_FIRST_GUESS, started=time.monotonic()).thoughts(1000, 1):
            nursery.breed(number)
        for plan in nursery.promising(search, 1):
            search.record(plan, meter.submit(plan, threads).result())


def _confirmed(search: Search, meter: Meter, budget: Budget) -> tuple[Tried, float]:
    """The best of many noisy times is too low, so the finalists are timed again, each alone. Also the root's time."""
    root = search.tried[search.space.root.schedule]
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


class _Bar:
    def __init__(self, bar: "tqdm[Never]", budget: Budget) -> None:
        self._bar, self._budget = bar, budget

    def show(self, search: Search) -> None:
        budget, root = self._budget, search.tried[search.space.root.schedule]
        speedup = root.time_ns / search.best.time_ns
        self._bar.set_postfix_str(f"{search.count} tried, best {speedup:.2f}x", refresh=False)
        share = max((time.monotonic() - budget.started) / (budget.seconds or 1), search.count / budget.measurements)
        self._bar.update(min(1.0, share) - self._bar.n)


@contextmanager
def _progress_bar(program: Program, budget: Budget, shown: bool) -> Iterator[_Bar]:
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    seconds = 0.2 if sys.stderr.isatty() else 5
    with tqdm(desc=program.name, total=1, bar_format=layout, disable=not shown, mininterval=seconds, miniters=0) as bar:
        yield _Bar(bar, budget)
