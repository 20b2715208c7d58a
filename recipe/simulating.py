"""Reinforcement learning in the simulator, on varied machines and numbers of threads."""

import math
import statistics
from collections import deque
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice
from random import Random

import numpy as np
import torch

from measurements.programs import programs
from mlir_rl.agent import ppo
from mlir_rl.agent.agent import Agent
from mlir_rl.agent.imitation import Lesson, lesson_from
from mlir_rl.agent.rollout import Rollout, finished, playing
from mlir_rl.agent.self_imitation import improved, rehearsal_loss
from mlir_rl.env.environment import SIMULATED, MlirRLEnv
from mlir_rl.env.simulator import MACHINES, Simulator
from mlir_rl.env.vector import MlirRLVectorEnv
from mlir_rl.registry import DEFAULT_ID, presets
from mlir_rl.search.space import STEP_PENALTY
from recipe.stretch import Stretch
from recipe.tasks import Task, fresh_tasks

CONFIG = ppo.PPOConfig(
    lr=6e-4,
    benchmarks_per_update=24,
    episodes_per_benchmark=6,
    temperature=0.2,
    epochs=1,
    minibatch_size=256,
    gae_lambda=1.0,  # the reward comes last, and anything less would pass little of it on to the first decisions
    ent_coef=0.06,
    vf_coef=0.05,
    self_imitation=0.2,
)
_FROM_SCRATCH = replace(CONFIG, lr=1.2e-3, ent_coef=0.15, epochs=2)
_FRESH_TASKS_PER_SECOND = 2
_LEAST_PRIORITY, _MOST_PRIORITY = 0.05, 0.5
_LESSONS_KEPT = 512
_LAST_PART = 0.2
"""Of the run. In it, the learning rate falls to zero."""


def simulate(agent: Agent, tasks: list[Task], stretch: Stretch, config: ppo.PPOConfig = CONFIG) -> list[Task]:
    """A task comes up more often the further its episodes fall short of its best known schedule, which is rehearsed."""
    random, generator = Random(stretch.seed), torch.Generator().manual_seed(stretch.seed)
    optimizer = torch.optim.Adam(agent.policy.parameters(), eps=1e-5, fused=True)
    size, lessons = config.episodes_per_benchmark, deque[Lesson](maxlen=_LESSONS_KEPT)
    for progress in stretch.progress():
        priorities = [_LEAST_PRIORITY + min(task.shortfall, _MOST_PRIORITY) for task in tasks]
        drawn = random.choices(tasks, priorities, k=config.benchmarks_per_update)
        rollout = played(agent, [task for task in drawn for _ in range(size)], generator)
        # The cost model's small mistakes would otherwise pay for transformations that do nothing.
        rollout.rewards[-1] -= math.log(STEP_PENALTY) * np.array([len(each.schedule.steps) for each in rollout.plans])
        for number, task in enumerate(drawn):
            space, plans = task.space(agent, random.getrandbits(32)), rollout.plans[number * size : (number + 1) * size]
            known = [plan for plan, _ in task.best_plans()]
            task.keep(space, [best := improved(space, [*known, *plans]), *known])
            task.shortfall = math.log(statistics.geometric_mean(map(space.estimate, plans)) / space.estimate(best))
            lessons.extend(filter(None, [lesson_from(space.root, [(best.schedule, 1)], space.menu, task.machine)]))
        rehearsal = partial(rehearsal_loss, agent.policy, lessons, random)
        annealed = replace(config, lr=config.lr * min(1, (1 - progress) / _LAST_PART))
        ppo.update(agent.policy, optimizer, rollout, annealed, progress, generator, rehearsal)
    return tasks


def simulate_from_scratch(agent: Agent, tasks: list[Task], stretch: Stretch) -> list[Task]:
    """With no search before it, the tasks start without a best schedule."""
    fresh = islice(fresh_tasks(stretch.seed), math.ceil(_FRESH_TASKS_PER_SECOND * stretch.seconds))
    return simulate(agent, [*tasks, *fresh], stretch, _FROM_SCRATCH)


def validation_speedup(agent: Agent) -> float:
    """The geometric mean of the likeliest schedules' simulated speedups, with a few targets in turn."""
    targets = cycle([(MACHINES["zen3"], 1), (MACHINES["zen5"], 1), (MACHINES["skylake-sp"], 2)])
    pairs = zip(programs("validation"), targets, strict=False)
    tasks = [Task(name=each.name, machine=machine, threads=threads) for each, (machine, threads) in pairs]
    return math.exp(played(agent, tasks, None).returns.mean())


def played(agent: Agent, tasks: list[Task], generator: torch.Generator | None) -> Rollout:
    """One episode of each."""
    model, distinct = agent.cost_model.model, {id(task): task for task in tasks}
    envs = {
        key: _env(task.threads).variant([task.benchmark], Simulator(task.machine, model))
        for key, task in distinct.items()
    }
    vector = MlirRLVectorEnv(len(tasks), lockstep=True, like=[envs[id(task)] for task in tasks])
    return finished(playing(agent.policy, vector, [task.name for task in tasks], generator))


@cache
def _env(threads: int) -> MlirRLEnv:
    return MlirRLEnv(**presets()[DEFAULT_ID], threads=threads, measure=SIMULATED)
