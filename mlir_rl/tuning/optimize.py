"""From a program and a budget to the fastest checked kernel found."""

import math
import timeit
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib.metadata import version

from mlir_rl.compiler.kernel import Kernel
from mlir_rl.env.actions import default_menu
from mlir_rl.errors import MlirRLError
from mlir_rl.files import AnyPath
from mlir_rl.ir.compute import MAX_LOOPS
from mlir_rl.ir.program import Program
from mlir_rl.ir.weights import Example
from mlir_rl.limits import Limits
from mlir_rl.machine import host
from mlir_rl.measure.cache import cache_folder, toolchain
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.meter import BRIEF_SECONDS, Meter, measurer_for
from mlir_rl.measure.spare import SPARES
from mlir_rl.process import seldom_collecting, uninterrupted
from mlir_rl.schedule.actions.winograd import Winograd, slack_of
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.schedule.transformation import Menu
from mlir_rl.search.driver import Budget
from mlir_rl.search.methods import GUIDED, METHODS
from mlir_rl.search.space import Guide
from mlir_rl.store import FOLDER_NAME, Store
from mlir_rl.tuning.blocks import is_large
from mlir_rl.tuning.framework import check_against_framework
from mlir_rl.tuning.network import tune_blocks
from mlir_rl.tuning.outcome import chosen, passed
from mlir_rl.tuning.progress import progress_bar
from mlir_rl.tuning.single import Setting, first_answer, tune_whole

_FIRST_BATCH = 5
_RUNS_HERE = 2
_PATIENCE_SHARE = 0.01
"""Of the budget, for each finalist."""


@dataclass(frozen=True)
class Result:
    kernel: Kernel
    schedule: Schedule
    time_ns: int
    measurements: int
    """How many schedules were tried."""
    interrupted: bool
    """Whether Ctrl-C ended the search."""
    detail: str
    """What limits the worth of the check or the time, if anything does."""
    _compare: Callable[[], Measurement] = field(repr=False, compare=False)

    @cached_property
    def _comparison(self) -> Measurement:
        return self._compare()

    @property
    def root_time_ns(self) -> int:
        """A root that the search did not need is timed when this is first read, which can take minutes."""
        assert self._comparison.root_ns
        return self._comparison.root_ns

    @property
    def speedup(self) -> float:
        return self.root_time_ns / self.time_ns

    @property
    def speedup_spread(self) -> tuple[float, float] | None:
        """The lowest and the highest speedup among the turns in which both were timed. None if there was only one."""
        spread = self._comparison.spread
        return spread and (min(spread[0], self.speedup), max(spread[1], self.speedup))


@seldom_collecting()
def optimize(
    program: Program,
    budget: float = 30,
    threads: int = 1,
    *,
    policy: AnyPath | None = None,
    method: str = GUIDED,
    measurements: int | None = None,
    seed: int = 0,
    progress: bool = True,
    measure: str = "local",
    address: str | None = None,
    winograd: bool = True,
) -> Result:
    """Search for `budget` seconds, or until `measurements` schedules have been tried. 0 takes the first answer.

    `policy` is a checkpoint, or its run's folder, that guides the search in place of the shipped one.
    `measure="ray"` measures on the Ray cluster at `address`, or else on a local one.
    `winograd=False` keeps convolutions to their plain sums, which round less and keep an infinity where it belongs.
    The result is checked against the reference, and an imported program's against PyTorch on its example inputs. An
    imported network gets the second check alone, and a mismatch there raises.
    """
    _check(program, budget, method, measurements)
    limit = Budget(budget, math.inf if measurements is None else measurements)
    menu = menu_for(threads, winograd)
    program.load_weights()  # if they are missing, say so before the search
    limits, example = Limits.in_force(), program.load_example()
    limits.patience_seconds = min(limits.patience_seconds, _PATIENCE_SHARE * max(budget, 1))
    store = Store(cache_folder() / FOLDER_NAME, f"{toolchain()}, mlir-rl {version('mlir-rl')}")
    make_measurer = measurer_for(measure, address, leaves_spares=True)
    with Meter(workers=None if budget else 1, limits=limits, make_measurer=make_measurer) as meter:
        meter.check_fits(program)
        if budget:
            meter.warm_up(_FIRST_BATCH)
        if not (is_large(program) and (example or budget)):
            meter.prepare(program)
        if (machine := meter.machine_for(program)) != host():
            warnings.warn(f"it is tuned and timed on {machine.key}, and compiled for {host().key}", stacklevel=2)
        guide = guide_for(method, policy)
        scope = (store.scope, machine.key, threads, winograd, guide and guide.fingerprint)
        setting = Setting(meter, menu, METHODS[method], seed, guide, store._replace(scope=str(scope)))
        with progress_bar(program.name, limit, progress) as report:
            blocks = tune_blocks(program, setting, limit, report) if is_large(program) else None
            tuned = blocks or (
                tune_whole(program, setting, limit, report) if budget else first_answer(program, setting)
            )
        if blocks and example:
            plan, found = tuned.plans[0], Measurement("ok")
        else:
            shared = store if measure == "local" else None  # a cluster's workers have disks of their own
            plan, found = chosen(program, tuned, meter, threads, 0 if tuned.interrupted else budget, shared)
    if tuned.interrupted:
        SPARES.release()
    if found.detail:
        warnings.warn(found.detail, stacklevel=2)
    kernel = Kernel(plan, threads, store)
    store.trim()
    if example:
        check_against_framework(kernel, example, slack_of(plan.state))
        found = found if found.time_ns else replace(found, time_ns=_time_here(kernel, example))
    assert found.time_ns
    compare = partial(_compared, found, plan, threads, meter)
    return Result(kernel, kernel.schedule, found.time_ns, tuned.measurements, tuned.interrupted, found.detail, compare)


def _time_here(kernel: Kernel, example: Example) -> int:
    return round(1e9 * min(timeit.repeat(partial(kernel, *example.arguments), number=1, repeat=_RUNS_HERE)))


def _compared(found: Measurement, plan: Plan, threads: int, meter: Meter) -> Measurement:
    if found.root_ns:
        return found
    with meter:
        return passed(meter.compare(plan, threads, BRIEF_SECONDS).result())


def menu_for(threads: int, winograd: bool) -> Menu:
    menu = replace(default_menu(threads), max_loops=MAX_LOOPS, max_operands=MAX_LOOPS)
    return replace(menu, actions=tuple(each for each in menu.actions if winograd or each is not Winograd))


def guide_for(method: str, policy: AnyPath | None) -> Guide | None:
    if method != GUIDED:
        if policy is not None:
            raise MlirRLError(f"policy is for the method {GUIDED}; {method} search uses none")
        return None
    # These import torch, which the other methods need not wait for.
    with uninterrupted():
        from mlir_rl.agent.agent import load_agent, shipped_agent
        from mlir_rl.agent.checkpoint import SHIPPED

    return shipped_agent().on(host()) if policy in (None, SHIPPED) else load_agent(policy)


def _check(program: Program, budget: float, method: str, measurements: int | None) -> None:
    if not isinstance(program, Program):
        raise MlirRLError(f"optimize takes a Program, as from Program.from_file, not a {type(program).__name__}")
    if method not in METHODS:
        raise MlirRLError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    if not isinstance(budget, int | float) or not budget >= 0 or (budget == math.inf and measurements is None):
        raise MlirRLError(f"budget must be a number of seconds, at least 0, not {budget!r}")
    if measurements is not None and not (isinstance(measurements, int) and measurements > 0):
        raise MlirRLError(f"measurements must be a whole number of at least 1, not {measurements!r}")
