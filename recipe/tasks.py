"""What the policy learns to schedule: a program for one target, with the best schedules that are known for it."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from pydantic import BaseModel

from measurements.collect import archives
from measurements.programs import programs
from mlir_rl.agent.agent import Agent
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.env.simulator import RANDOM, Simulator
from mlir_rl.machine import Machine
from mlir_rl.schedule.schedule import Plan
from mlir_rl.search.driver import known_plans
from mlir_rl.search.space import Space, structure_key

_THREADS = (1, 1, 1, 1, 1, 2, 2, 2, 4)
_WINNERS, _STRUCTURES = 4, 3


class Task(BaseModel):
    name: str
    machine: Machine
    threads: int
    best: list[tuple[str, int]] = []
    """Each schedule's text, with a number that is proportional to its time."""
    shortfall: float = 0.3
    """The logarithm of how much slower than the best the policy's episodes were, when it last played this."""

    @property
    def benchmark(self) -> Benchmark:
        return benchmarks()[self.name]

    def best_plans(self) -> list[tuple[Plan, int]]:
        return known_plans(self.benchmark.program, self.best)

    def keep(self, space: Space, plans: Sequence[Plan]) -> None:
        """The best of a few structures, since a corrected cost model may prefer another."""
        costs = sorted(((round(space.estimate(plan)), plan) for plan in plans), key=lambda pair: pair[0])
        leaders = {structure_key(plan): (str(plan.schedule), cost) for cost, plan in reversed(costs)}
        self.best = sorted(leaders.values(), key=lambda pair: pair[1])[:_STRUCTURES]

    def space(self, agent: Agent, seed: int) -> Space:
        return Space(self.benchmark.program, agent.menu.on(self.threads), seed, self.machine, agent)


@cache
def benchmarks() -> dict[str, Benchmark]:
    return {each.name: each for split in ("train", "validation") for each in programs(split)}


def read_programs() -> None:
    """Before processes fork, or each would read them again in every stretch."""
    for benchmark in benchmarks().values():
        _ = benchmark.program


def fresh_tasks(seed: int) -> Iterator[Task]:
    """Programs of the train split, each for a random machine and number of threads."""
    random, simulator = np.random.default_rng(seed), Simulator(RANDOM)
    while True:
        for name in random.permutation([each.name for each in programs()]).tolist():
            yield Task(name=name, machine=simulator.machine(random), threads=int(random.choice(_THREADS)))


def measured_tasks() -> list[Task]:
    """The archives' races, with their winners."""
    names = {each.name for each in programs()}
    return [
        Task(
            name=record.name,
            machine=archive.machine,
            threads=record.threads,
            best=sorted(record.times_ns.items(), key=lambda pair: pair[1])[:_WINNERS],
        )
        for archive in archives()
        for record in archive.records
        if record.name in names and record.in_turns
    ]
