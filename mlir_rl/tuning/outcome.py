"""How a tuning ends: the chosen schedule is checked and timed, in turns with the root if that could be faster."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mlir_rl.errors import ProgramError
from mlir_rl.ir.program import Program
from mlir_rl.measure.job import Measurement, WorkerError
from mlir_rl.measure.meter import BRIEF_SECONDS, PAIRED_SECONDS, Meter
from mlir_rl.schedule.schedule import Plan
from mlir_rl.search.driver import Tried
from mlir_rl.store import Store

_COMPARING_SHARE = 0.02
"""Of the budget, for each side."""


class Tuned(NamedTuple):
    plans: Sequence[Plan]
    """The most promising first."""
    measurements: int
    interrupted: bool
    root_may_win: bool


def checked_root(program: Program, meter: Meter) -> Measurement:
    root = meter.root(program).result()
    if root.status == "crash":  # something else may have killed the worker
        root = meter.root(program).result()
    return passed(root)


def chosen(
    program: Program, tuned: Tuned, meter: Meter, threads: int, budget_seconds: float, store: Store | None
) -> Tried:
    """The first plan that passes its check, or the root if that is as fast or none passes.

    The worker leaves the plan's code in `store`, which spares the caller a second compilation.
    """
    root = Plan.of(program)
    seconds = min(max(BRIEF_SECONDS, _COMPARING_SHARE * budget_seconds), PAIRED_SECONDS)

    def measured(plan: Plan) -> Measurement:
        if tuned.root_may_win:
            return meter.compare(plan, threads, seconds, store).result()
        return meter.submit(plan, threads, afresh=True, with_root=False, store=store).result()

    for plan in (plan for plan in tuned.plans if plan.schedule.steps):
        if (found := measured(plan)).status == "crash":
            found = measured(plan)
        if not found.time_ns:
            checked_root(program, meter)  # the failure may be the program's own
            warnings.warn(f"the chosen schedule fails, and is dropped: {found.detail}", stacklevel=3)
        elif not found.root_ns or found.time_ns < found.root_ns:
            return Tried(plan, found)
        else:
            return Tried(root, replace(found, time_ns=found.root_ns, spread=(1.0, 1.0)))
    return Tried(root, passed(meter.compare(root).result()))


def passed(measurement: Measurement) -> Measurement:
    if measurement.status != "ok":
        raise (WorkerError if measurement.status == "crash" else ProgramError)(measurement.detail)
    return measurement
