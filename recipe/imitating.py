"""The start: searches in the simulator, and a policy that imitates their winners and those of measured races."""

from random import Random

import torch

from mlir_rl.agent.agent import Agent
from mlir_rl.agent.imitation import Lesson, imitation_loss, lesson_from
from mlir_rl.search.evolution import Population
from recipe.stretch import Stretch
from recipe.tasks import Task, fresh_tasks

_BRED, _KEPT = 60, 3
_LESSONS_PER_STEP, _RISING_STEPS = 8, 50
_LR, _WEIGHT_DECAY = 1.2e-3, 0.05


def search(agent: Agent, tasks: list[Task], stretch: Stretch) -> list[Task]:
    """Once the policy has learned something, its schedule joins the sketches that a search starts from."""
    found = []
    for number, (_, task) in enumerate(zip(stretch.progress(), fresh_tasks(stretch.seed), strict=False)):
        population = Population(space := task.space(agent, number))
        sketched = population.sketch()
        if stretch.start:
            population.consult(sampling=False)
        for each in range(_BRED):
            population.breed(each)
        plans = dict.fromkeys((*sketched[:1], *population.leaders()[:_KEPT]))
        task.keep(space, [near for plan in plans for near in space.reachable(plan)])
        found += [task] * bool(task.best)
    return tasks + found


def _lesson(task: Task, agent: Agent) -> Lesson | None:
    space = task.space(agent, 0)
    timed = [(near.schedule, cost) for plan, cost in task.best_plans() for near in space.reachable(plan)]
    return lesson_from(space.root, timed, space.menu, task.machine)


def imitate(agent: Agent, tasks: list[Task], stretch: Stretch) -> list[Task]:
    policy, random, lessons = agent.policy, Random(stretch.seed), dict[int, Lesson | None]()
    optimizer = torch.optim.AdamW(policy.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    for step, progress in enumerate(stretch.progress()):
        drawn = random.choices(range(len(tasks)), k=_LESSONS_PER_STEP)
        lessons |= {number: _lesson(tasks[number], agent) for number in drawn if number not in lessons}
        if batch := [lesson for number in drawn if (lesson := lessons[number])]:
            optimizer.param_groups[0]["lr"] = _LR * min(step / _RISING_STEPS, 1 - progress)
            optimizer.zero_grad()
            imitation_loss(policy, batch).backward()  # type: ignore[no-untyped-call]
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0, foreach=True)
            optimizer.step()
    return tasks
