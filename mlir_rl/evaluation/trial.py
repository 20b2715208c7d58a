"""What a subject is given for one program, and what it gives back."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.env.rewards import speedup
from mlir_rl.machine import Machine
from mlir_rl.measure.job import Status
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.transformation import Menu
from mlir_rl.search.driver import Budget, Search, Tried
from mlir_rl.search.space import Guide, Space


class Trial(NamedTuple):
    benchmark: Benchmark
    meter: Meter
    menu: Menu
    measurements: int
    seed: int

    @property
    def machine(self) -> Machine:
        return self.meter.machine_for(self.benchmark.program)

    def search(self, guide: Guide | None) -> Search:
        space = Space(self.benchmark.program, self.menu, self.seed, self.machine, guide)
        return Search(space, self.meter, Budget(measurements=self.measurements), lambda: None)


class Proposal(NamedTuple):
    plan: Plan
    measurements: int
    progress: Sequence[tuple[int, float]] = ()
    """Each speedup that was the best so far, with how many measurements had been spent."""
    failure: tuple[Status, str] | None = None
    """Why the subject has no plan."""


def best_of(tried: Sequence[Tried]) -> Proposal:
    """They are in the order in which they were measured."""
    speedups = [speedup(each.measurement, each.measurement.root_ns) or 0.0 for each in tried]
    bests = [0.0, *accumulate(speedups, max)]
    progress = [(spent, round(best, 4)) for spent, best in enumerate(bests) if spent and best > bests[spent - 1]]
    return Proposal(min(tried, key=lambda each: each.time_ns).plan, len(tried), progress)
