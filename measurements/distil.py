"""Make the shipped policy: it imitates short searches in the simulator, which start from the v0 policy's schedules."""

import argparse
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import torch
from tqdm import tqdm, trange

from mlir_rl.agent import checkpoint
from mlir_rl.agent.agent import Agent, load_agent
from mlir_rl.agent.imitation import Lesson, imitation_loss, lesson_from
from mlir_rl.benchmarks.sources import select
from mlir_rl.cost.model import shipped_model
from mlir_rl.env.actions import default_menu, menu_of
from mlir_rl.env.simulator import RANDOM, Simulator
from mlir_rl.machine import core_count
from mlir_rl.registry import presets
from mlir_rl.search.evolution import Population
from mlir_rl.search.space import Space

_BRED = 60
_LESSONS_PER_STEP, _HIDDEN = 8, 128


@cache
def _guide() -> Agent:
    agent = load_agent(checkpoint.SHIPPED, menu_of(presets()["MlirRL-v0"], 1))
    agent.cost_model.take(shipped_model().parameters)
    return agent


def pickled_lesson(seed: int) -> bytes:
    """As bytes, since torch would hand over each tensor through a file of its own."""
    random, benchmarks = np.random.default_rng(seed), select("mixed")
    program, machine = benchmarks[seed % len(benchmarks)].program, Simulator(RANDOM).machine(random)
    menu = default_menu(int(random.choice([1, 1, 1, 2, 2, 4])))
    population = Population(space := Space(program, menu, seed, machine, _guide()))
    population.consult()
    for number in range(_BRED):
        population.breed(number)
    timed = [(plan.schedule, round(cycles)) for cycles, plan in population.members()]
    return pickle.dumps(lesson_from(space.root, timed, menu, machine))


def imitate(agent: Agent, lessons: list[Lesson], steps: int, lr: float) -> None:
    optimizer, random = torch.optim.AdamW(agent.policy.parameters(), lr, weight_decay=0.05, fused=True), Random(0)
    for step in trange(steps, desc="Imitating", mininterval=10):
        optimizer.param_groups[0]["lr"] = lr * min(step / 100, 1 - step / steps)
        optimizer.zero_grad()
        imitation_loss(agent.policy, random.sample(lessons, _LESSONS_PER_STEP)).backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(agent.policy.parameters(), 1.0, foreach=True)
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=4500)
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--out", type=Path, default=checkpoint.locate(checkpoint.SHIPPED))
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with ProcessPoolExecutor(core_count()) as pool:
        found = pool.map(pickled_lesson, range(options.searches), chunksize=8)
        lessons = list(filter(None, map(pickle.loads, tqdm(found, "Searching", options.searches, mininterval=10))))
    print(f"{len(lessons)} searches ended in schedules that the actions can spell")
    imitate(agent := Agent.untrained(default_menu(), _HIDDEN), lessons, options.steps, options.lr)
    checkpoint.save(options.out, {key: value for key, value in agent.contents().items() if key != "cost_model"})


if __name__ == "__main__":
    main()
