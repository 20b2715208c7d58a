"""How a tuning ends: the chosen schedule is checked, and timed in turns with the root."""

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

_COMPARING_SHARE = 0.02
"""Of the budget, for each side."""


class Tuned(NamedTuple):
    best: Tried
    measurements: int
    interrupted: bool


def checked_root(program: Program, meter: Meter) -> Measurement:
    root = meter.root(program).result()
    if root.status == "crash":  # something else may have killed the worker
        root = meter.root(program).result()
    return _passed(root)


def compared(program: Program, plans: Sequence[Plan], meter: Meter, threads: int, budget_seconds: float) -> Tried:
    """The first of `plans` that passes its check, or the root if that is as fast or none passes."""
    root = Plan.of(program)
    seconds = min(max(BRIEF_SECONDS, _COMPARING_SHARE * budget_seconds), PAIRED_SECONDS)
    for plan in (plan for plan in plans if plan.schedule.steps):
        found = meter.compare(plan, threads, seconds).result()
        if found.status == "crash":
            found = meter.compare(plan, threads, seconds).result()
        if not found.root_ns:  # the failure is the root's
            return Tried(root, _passed(found))
        if not found.time_ns:
            warnings.warn(f"the chosen schedule fails, and is dropped: {found.detail}", stacklevel=4)
        elif found.time_ns < found.root_ns:
            return Tried(plan, found)
        else:
            return Tried(root, replace(found, time_ns=found.root_ns, spread=(1.0, 1.0)))
    return Tried(root, _passed(meter.compare(root).result()))


def _passed(root: Measurement) -> Measurement:
    if root.status != "ok":
        raise (WorkerError if root.status == "crash" else ProgramError)(root.detail)
    return root
