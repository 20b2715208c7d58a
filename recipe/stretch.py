"""A few minutes of one kind of work, on every core."""

import gc
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from typing import NamedTuple

import torch

from mlir_rl.agent.agent import Agent
from mlir_rl.machine import core_count
from mlir_rl.process import seldom_collecting
from recipe.tasks import Task


class Stretch(NamedTuple):
    seconds: float
    start: float
    end: float
    """These two say which part of its kind of work it is, from 0 to 1. Learning rates fall over the whole."""
    seed: int

    def progress(self) -> Iterator[float]:
        """Yields until the time is up, and at least once."""
        begun, share = time.monotonic(), 0.0
        while share < 1:
            yield self.start + share * (self.end - self.start)
            share = (time.monotonic() - begun) / self.seconds


Work = Callable[[Agent, list[Task], Stretch], list[Task]]
"""It may change the agent, and gives the tasks as they stand afterwards."""

_agent: Agent
"""A forked process inherits it. Pickling would move the cost model's weights from under their NumPy views."""


def on_every_core(work: Work, agent: Agent, tasks: list[Task], stretch: Stretch) -> list[Task]:
    """Each process takes its share of the tasks, and all update one policy without locks, as in Hogwild."""
    cores = core_count()
    agent.policy.share_memory()
    shares = (tasks[number::cores] for number in range(cores))
    stretches = (stretch._replace(seed=stretch.seed * cores + number) for number in range(cores))
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _prepare, (agent,)) as pool:
        return list(chain.from_iterable(pool.map(_do, [work] * cores, shares, stretches)))


def _prepare(agent: Agent) -> None:
    global _agent
    _agent = agent
    torch.set_flush_denormal(True)
    gc.freeze()


@seldom_collecting()
def _do(work: Work, tasks: list[Task], stretch: Stretch) -> list[Task]:
    return work(_agent, tasks, stretch)
