"""Teaching the policy the decisions that lead to a program's fastest schedules."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlir_rl.agent.policy import Policy, stacked
from mlir_rl.env.actions import ActionTable
from mlir_rl.env.observation import Observer
from mlir_rl.machine import Machine
from mlir_rl.schedule.actions.stop import Stop
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.schedule.transformation import WHOLE, Menu, Transformation

_SCHEDULES = 4
_SLOWEST_OVER_BEST = 1.12
_STEP_PENALTY = 1.005
_SHARPNESS = 30
"""A schedule that is 3% slower counts for less than half as much."""
_LIKELIHOOD_EXPONENT = 0.3
"""Many schedules are about as fast, and a blend of them is not. So those that the policy leans to count for more."""


class Lesson(NamedTuple):
    """The decisions behind a few schedules of one program."""

    observations: dict[str, Tensor]
    masks: Tensor
    actions: Tensor
    owners: Tensor
    """The schedule that each decision belongs to."""
    log_weights: Tensor


def lesson_from(root: Plan, timed: Sequence[tuple[Schedule, int]], menu: Menu, machine: Machine) -> Lesson | None:
    """None if the menu cannot spell any of the fastest schedules."""
    table, observer = ActionTable(menu), Observer(menu, machine)
    costs = sorted(((ns * _STEP_PENALTY ** len(each.steps), each) for each, ns in timed), key=lambda pair: pair[0])
    decisions, log_weights = [], list[float]()
    for cost, schedule in costs:
        if cost > _SLOWEST_OVER_BEST * costs[0][0] or len(log_weights) == _SCHEDULES:
            break
        cursor = Cursor(root, menu)
        own = [
            (observer.observe(cursor), table.mask(cursor.choice), table.number(cursor.choice, option), len(log_weights))
            for option in retrace(cursor, schedule)
        ]
        if own and cursor.done and cursor.plan.schedule == schedule:
            decisions += own
            log_weights.append(-_SHARPNESS * math.log(cost / costs[0][0]))
    if not decisions:
        return None
    observations, masks, actions, owners = zip(*decisions, strict=True)
    halved = {key: each.half() for key, each in stacked(observations).items()}
    return Lesson(halved, torch.from_numpy(np.stack(masks)), *map(torch.tensor, (actions, owners, log_weights)))


def retrace(cursor: Cursor, schedule: Schedule) -> Iterator[int]:
    """Yield each option that leads to `schedule`, and then take it. Ends early where there is none."""
    steps = list(reversed(schedule.steps))
    while not cursor.done:
        wanted = steps.pop()[1] if steps and steps[-1][0] == cursor.plan.state.nest.tag else Stop()
        while True:
            option = _option_towards(cursor, wanted)
            if option is None or option not in cursor.choice.options:
                return
            yield option
            if cursor.choose(option):
                break


def _option_towards(cursor: Cursor, wanted: Transformation) -> int | None:
    choice, actions = cursor.choice, cursor.menu.actions
    if choice.kind == "transformation":
        return actions.index(type(wanted)) if type(wanted) in actions else None
    answer = wanted.answer(choice)
    if answer is None:
        return next((option for option in choice.options if cursor.copy().choose(option) == wanted), None)
    return WHOLE if choice.kind == "size" and answer not in choice.options else answer


def imitation_loss(policy: Policy, lessons: Sequence[Lesson]) -> Tensor:
    keys = lessons[0].observations
    observations = {key: torch.cat([lesson.observations[key] for lesson in lessons]).float() for key in keys}
    logits, _ = policy(observations, torch.cat([lesson.masks for lesson in lessons]))
    logs = logits.log_softmax(-1).gather(1, torch.cat([lesson.actions for lesson in lessons])[:, None])[:, 0]
    losses = []
    for lesson, own in zip(lessons, logs.split([len(lesson.actions) for lesson in lessons]), strict=True):
        likelihoods = torch.zeros_like(lesson.log_weights).index_add(0, lesson.owners, own)
        losses.append(-(lesson.log_weights + _LIKELIHOOD_EXPONENT * likelihoods).logsumexp(0) / _LIKELIHOOD_EXPONENT)
    return torch.stack(losses).mean()
