"""Learning from search. The agent guides a short search on each program, and then learns from what that measured."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import astuple, dataclass
from itertools import cycle, islice, repeat
from random import Random
from typing import Any, NamedTuple, TypeVar

import torch

from mlir_rl.agent.agent import Agent
from mlir_rl.agent.cost_model import Timings
from mlir_rl.agent.imitation import Lesson, imitation_loss, lesson_from
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.errors import MlirRLError
from mlir_rl.machine import Machine, Target
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.leases import own_core
from mlir_rl.measure.meter import Meter
from mlir_rl.process import uninterrupted
from mlir_rl.schedule.schedule import Plan
from mlir_rl.search.driver import Batches, Budget, Search, Waits, known_plans, run_together
from mlir_rl.search.evolution import evolutionary
from mlir_rl.search.space import Space

_PROGRAMS_PER_ROUND = 8
_PROGRAMS_PER_UPDATE = 8
_MOST_BATCHES = 8
"""A tiny program runs out of schedules."""
_KNOWN_SCHEDULES = 256
_WEIGHT_DECAY = 0.05
_Item = TypeVar("_Item")


@dataclass
class TeacherConfig:
    programs: int = 0
    """How many searches to learn from in all, before PPO starts."""
    measurements: int = 32
    """For each search."""
    updates: int = 4
    """Gradient steps after each search."""
    final_updates: int = 1
    """Further steps for each search so far, at a falling rate, once the last has ended."""
    lr: float = 1.5e-3

    def check(self) -> None:
        for name, value in vars(self).items():
            if not (value > 0 or (value == 0 and name in ("programs", "final_updates"))):
                raise MlirRLError(f"teacher.{name} cannot be {value}")


class _Studied(NamedTuple):
    name: str
    machine: Machine
    threads: int


class Teacher:
    def __init__(
        self, agent: Agent, benchmarks: Sequence[Benchmark], meter: Meter, config: TeacherConfig, seed: int
    ) -> None:
        config.check()
        self._agent, self._meter, self.config = agent, meter, config
        self._random = Random(seed)
        self._order = self._random.sample(benchmarks, len(benchmarks))
        parameters = [{"params": network.parameters()} for network in (agent.policy, agent.cost_model)]
        self._optimizer = torch.optim.AdamW(parameters, config.lr, weight_decay=_WEIGHT_DECAY)
        self.studied: list[_Studied] = []
        self.measurements = 0
        self._settled = 0
        """How many programs had been studied at the last final updates."""
        self._lessons: dict[_Studied, Lesson] = {}
        self._timings: dict[_Studied, Timings] = {}
        self._metrics: dict[str, list[float]] = defaultdict(list)

    @property
    def done(self) -> bool:
        return self._settled >= self.config.programs

    def state_dict(self) -> dict[str, Any]:
        return {
            "studied": [(name, astuple(machine), threads) for name, machine, threads in self.studied],
            "settled": self._settled,
            "measurements": self.measurements,
            "optimizer": self._optimizer.state_dict(),
            "random": self._random.getstate(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.studied = [_Studied(name, Machine(*machine), threads) for name, machine, threads in saved["studied"]]
        self._settled, self.measurements = saved["settled"], saved["measurements"]
        self._optimizer.load_state_dict(saved["optimizer"])
        for parameter, state in list(self._optimizer.state.items()):
            if state["exp_avg"].shape != parameter.shape:  # the cost model of an earlier release had fewer columns
                del self._optimizer.state[parameter]
        self._random.setstate(saved["random"])

    def rounds(self) -> Iterator[dict[str, float]]:
        """Teach until done. Yields the metrics of each round, at a moment that is safe for a checkpoint."""
        by_name = {benchmark.name: benchmark for benchmark in self._order}
        for studied in dict.fromkeys(self.studied):
            if studied.name in by_name:
                self._read_cache(by_name[studied.name], studied)
        for _ in run_together(map(self._study, self._unstudied()), 2 + self._meter.workers):
            if len(self.studied) % _PROGRAMS_PER_ROUND == 0 or len(self.studied) == self.config.programs:
                yield {name: statistics.fmean(values) for name, values in self._metrics.items()}
                self._metrics.clear()
        count = self.config.final_updates * len(self.studied)
        for number in range(count):
            with own_core(), uninterrupted():
                self._update(1 - number / count)
        self._settled = len(self.studied)

    def _unstudied(self) -> list[Benchmark]:
        """Searches end out of order, so those that a resumed run has done are not simply the first."""
        done, left = Counter(each.name for each in self.studied), []
        for benchmark in islice(cycle(self._order), self.config.programs):
            done[benchmark.name] -= 1
            if done[benchmark.name] < 0:
                left.append(benchmark)
        return left[: max(0, self.config.programs - len(self.studied))]

    def _study(self, benchmark: Benchmark) -> Waits:
        studied = _Studied(benchmark.name, self._meter.machine_for(benchmark.program), self._agent.menu.threads)
        yield [root := self._meter.root(benchmark.program)]
        checkable = root.result().status == "ok"
        measurements = (yield from self._search(benchmark, studied.machine)) if checkable else 0
        with own_core(), uninterrupted():
            self.measurements += measurements
            if checkable:
                self._read_cache(benchmark, studied)
                for _ in range(self.config.updates):
                    self._update(1)
            self.studied.append(studied)

    def _search(self, benchmark: Benchmark, machine: Machine) -> Generator[list[Future[Measurement]], None, int]:
        """Gives the number of its measurements."""
        space = Space(benchmark.program, self._agent.menu, self._random.getrandbits(32), machine, self._agent)
        search = Search(space, self._meter, Budget(measurements=self.config.measurements), lambda: None)
        search.recall()
        recalled, firsts = search.count, list[Plan]()
        search.budget.measurements += recalled

        def method(search: Search) -> Batches:
            batches = evolutionary(search)
            for number in range(_MOST_BATCHES):
                with own_core():
                    plans = next(batches)
                firsts.extend(plans[:1])
                yield plans if number else [*plans, space.uniform()]  # the cost model must see bad schedules too
            yield from repeat(())

        yield from search.running(method)
        if firsts and (first_ns := search.time_of(firsts[0])) < math.inf:
            self._metrics["charts/episodic_return"].append(math.log(search.root.time_ns / first_ns))
            self._metrics["charts/log_best_over_first_answer"].append(math.log(search.best.time_ns / first_ns))
        return search.count - recalled

    def _read_cache(self, benchmark: Benchmark, studied: _Studied) -> None:
        program, (_, machine, threads) = benchmark.program, studied
        known = known_plans(program, self._meter.fastest(program, threads, _KNOWN_SCHEDULES, machine, cut_off=True))
        if len(known) > 1:
            self._timings[studied] = Timings.of([(plan.state, ns) for plan, ns in known], Target(machine, threads))
            timed = [(plan.schedule, ns) for plan, ns in known]
            if lesson := lesson_from(Plan.of(program), timed, self._agent.menu.on(threads), machine):
                self._lessons[studied] = lesson

    def _update(self, rate: float) -> None:
        if not self._lessons:
            return
        policy, cost_model = self._agent.policy, self._agent.cost_model
        losses = {
            "losses/imitation": imitation_loss(policy, self._drawn(self._lessons, _PROGRAMS_PER_UPDATE)),
            "losses/cost_model": cost_model.loss(self._drawn(self._timings, 2 * _PROGRAMS_PER_UPDATE)),
        }
        self._optimizer.zero_grad()
        torch.autograd.backward(list(losses.values()))
        for group in self._optimizer.param_groups:
            group["lr"] = rate * self.config.lr
            torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
        self._optimizer.step()
        for name, loss in losses.items():
            self._metrics[name].append(loss.item())

    def _drawn(self, items: dict[_Studied, _Item], count: int) -> list[_Item]:
        return self._random.sample(list(items.values()), min(count, len(items)))
