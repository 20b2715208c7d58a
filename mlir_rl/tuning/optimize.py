"""From a program and a budget to the fastest checked kernel found."""

import math
import warnings
from dataclasses import dataclass, replace

from mlir_rl.compiler.kernel import Kernel
from mlir_rl.env.actions import default_menu
from mlir_rl.errors import MlirRLError
from mlir_rl.files import AnyPath
from mlir_rl.ir.compute import MAX_LOOPS
from mlir_rl.ir.program import Program
from mlir_rl.limits import Limits
from mlir_rl.machine import host
from mlir_rl.measure.meter import Meter, measurer_for
from mlir_rl.process import uninterrupted
from mlir_rl.schedule.schedule import Schedule
from mlir_rl.search.driver import Budget
from mlir_rl.search.methods import GUIDED, METHODS
from mlir_rl.search.space import Guide
from mlir_rl.tuning.blocks import is_large
from mlir_rl.tuning.framework import check_against_framework
from mlir_rl.tuning.network import timed_blocks, tune_blocks
from mlir_rl.tuning.outcome import checked_root
from mlir_rl.tuning.progress import progress_bar
from mlir_rl.tuning.single import Setting, first_answer, tune_whole

_FIRST_BATCH = 5
_PATIENCE_SHARE = 0.01
"""Of the budget, for each finalist."""


@dataclass(frozen=True)
class Result:
    kernel: Kernel
    schedule: Schedule
    time_ns: int
    root_time_ns: int
    measurements: int
    """How many schedules were tried."""
    interrupted: bool
    """Whether Ctrl-C ended the search."""
    speedup_spread: tuple[float, float] | None = None
    """The lowest and the highest speedup among the turns in which both were timed. None if there was only one."""
    detail: str = ""
    """What limits the worth of the check or the time, if anything does."""

    @property
    def speedup(self) -> float:
        return self.root_time_ns / self.time_ns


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
) -> Result:
    """Search for `budget` seconds, or until `measurements` schedules have been tried. 0 takes the first answer.

    `policy` is a checkpoint, or its run's folder, that guides the search in place of the shipped one.
    `measure="ray"` measures on the Ray cluster at `address`, or else on a local one.
    Timing the root is outside the budget. The result is checked against the reference, and never slower than the root.
    An imported program's kernel is also compared with PyTorch on the example inputs, and a mismatch raises.
    """
    _check(program, budget, method, measurements)
    menu = replace(default_menu(threads), max_loops=MAX_LOOPS, max_operands=MAX_LOOPS)
    program.load_weights()  # if they are missing, say so before the search
    limits = Limits.in_force()
    limits.patience_seconds = min(limits.patience_seconds, _PATIENCE_SHARE * max(budget, 1))
    with Meter(limits=limits, make_measurer=measurer_for(measure, address)) as meter:
        meter.check_fits(program)
        meter.warm_up(_FIRST_BATCH if budget else 1)
        guide = guide_for(method, policy)
        if (machine := meter.machine_for(program)) != host():
            warnings.warn(f"it is tuned and timed on {machine.key}, and compiled for {host().key}", stacklevel=2)
        setting = Setting(meter, menu, METHODS[method], seed, guide)
        blocks = timed_blocks(program, setting) if is_large(program) else None
        if budget and not blocks:
            checked_root(program, meter)
        limit = Budget(budget, math.inf if measurements is None else measurements)
        with progress_bar(program.name, limit, progress) as report:
            if blocks:
                outcome = tune_blocks(program, blocks, setting, limit, report)
            else:
                outcome = tune_whole(program, setting, limit, report) if budget else first_answer(program, setting)
    (plan, found), count, interrupted = outcome
    assert found.time_ns and found.root_ns
    if found.detail:
        warnings.warn(found.detail, stacklevel=2)
    kernel = Kernel(plan, threads)
    check_against_framework(kernel)
    return Result(kernel, kernel.schedule, found.time_ns, found.root_ns, count, interrupted, found.spread, found.detail)


def guide_for(method: str, policy: AnyPath | None) -> Guide | None:
    if method != GUIDED:
        if policy is not None:
            raise MlirRLError(f"policy is for the method {GUIDED}; {method} search uses none")
        return None
    # These import torch, which the other methods need not wait for.
    with uninterrupted():
        from mlir_rl.agent.agent import load_agent
        from mlir_rl.agent.checkpoint import SHIPPED

    return load_agent(SHIPPED if policy is None else policy)


def _check(program: Program, budget: float, method: str, measurements: int | None) -> None:
    if not isinstance(program, Program):
        raise MlirRLError(f"optimize takes a Program, as from Program.from_file, not a {type(program).__name__}")
    if method not in METHODS:
        raise MlirRLError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    if not isinstance(budget, int | float) or not budget >= 0 or (budget == math.inf and measurements is None):
        raise MlirRLError(f"budget must be a number of seconds, at least 0, not {budget!r}")
    if measurements is not None and not (isinstance(measurements, int) and measurements > 0):
        raise MlirRLError(f"measurements must be a whole number of at least 1, not {measurements!r}")
