"""Correcting the simulator where the policy exploits it, with measurements that idle workers make meanwhile."""

from collections import defaultdict
from collections.abc import Sequence
from random import Random

from mlir_rl.agent.agent import Agent
from mlir_rl.agent.cost_model import Fitting, Timings
from mlir_rl.agent.rollout import by_program
from mlir_rl.machine import Target
from mlir_rl.measure.meter import Meter
from mlir_rl.measure.promises import Promise
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.search.space import Space

_SAMPLES, _CHANGES, _CHANGES_DRAWN = 4, 6, 10
_SLOWEST_OVER_BEST = 1.6
"""In the model's eyes. It is seldom that wrong, and slow schedules take longest to measure."""
_PROGRAMS_PER_WORKER = 3
"""Under way at once, so that a worker has enough to do until the next update."""
_LEAST_MEASUREMENTS = 150
"""With fewer, the model would mostly learn their noise."""
_STEPS, _LR, _WEIGHT_DECAY = 2, 7e-4, 3.0


class Calibration:
    """It never waits for a measurement."""

    def __init__(self, agent: Agent, meter: Meter, seed: int) -> None:
        self._agent, self._meter, self._random = agent, meter, Random(seed)
        self._threads = agent.menu.threads
        self._fitting = Fitting(agent.cost_model, _WEIGHT_DECAY)
        self._under_way: list[list[tuple[Plan, Promise]]] = []
        self._asked: dict[str, set[Schedule]] = defaultdict(set)
        self._timings: list[Timings] = []
        """Only times that were taken together are compared, since a shared host changes speed."""

    def measure(self, plans: Sequence[Plan]) -> int:
        """Start on some of a batch's schedules, of the programs that have had fewest. Gives how many."""
        groups = by_program(plans)
        room, count = _PROGRAMS_PER_WORKER * (self._meter.workers - 1) - len(self._under_way), 0
        for key in sorted(groups, key=lambda key: len(self._asked[key]))[:room]:
            new = {plan.schedule: plan for plan in self._around(groups[key]) if plan.schedule not in self._asked[key]}
            self._asked[key].update(new)
            self._under_way.append([(plan, self._meter.submit(plan, self._threads)) for plan in new.values()])
            count += len(new)
        return count

    def learn(self) -> dict[str, float]:
        """From the measurements that have ended."""
        for group in [group for group in self._under_way if all(promise.done() for _, promise in group)]:
            self._under_way.remove(group)
            if timed := [(plan.state, ns) for plan, promise in group if (ns := promise.result().time_ns)]:
                machine = self._meter.machine_for(timed[0][0].program)
                self._timings.append(Timings.of(timed, Target(machine, self._threads)))
        if sum(len(each.log_times) for each in self._timings) < _LEAST_MEASUREMENTS:
            return {}
        losses = [self._fitting.step(self._timings, _LR) for _ in range(_STEPS)]
        return {"losses/cost_model": sum(losses) / _STEPS}

    def _around(self, samples: list[Plan]) -> list[Plan]:
        """The best samples, and small changes to them, which show what a policy that is sure of itself passes over."""
        program = samples[0].state.program
        machine = self._meter.machine_for(program)
        space = Space(program, self._agent.menu, self._random.getrandbits(32), machine, self._agent)
        best = sorted({plan.schedule: plan for plan in samples}.values(), key=space.estimate)[:_SAMPLES]
        changed = [space.mutated(self._random.choice(best)) for _ in range(_CHANGES_DRAWN)]
        slowest = _SLOWEST_OVER_BEST * space.estimate(best[0])
        return [plan for plan in (*best, *changed) if space.estimate(plan) < slowest][: _SAMPLES + _CHANGES]
