"""Teaching the policy the decisions that lead to a program's fastest schedules."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlir_rl.agent.policy import Policy, stacked
from mlir_rl.env.actions import ActionTable
from mlir_rl.env.versions import observer_for
from mlir_rl.errors import ScheduleError
from mlir_rl.machine import Machine
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.schedule.transformation import Menu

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
    table, observer = ActionTable(menu), observer_for(menu, machine)
    costs = sorted(((ns * _STEP_PENALTY ** len(each.steps), each) for each, ns in timed), key=lambda pair: pair[0])
    decisions, log_weights = [], list[float]()
    for cost, schedule in costs:
        if cost > _SLOWEST_OVER_BEST * costs[0][0] or len(log_weights) == _SCHEDULES:
            break
        cursor = Cursor(root, menu)
        with suppress(ScheduleError):
            decisions += [
                (
                    observer.observe(cursor),
                    table.mask(cursor.choice),
                    table.number(cursor.choice, option),
                    len(log_weights),
                )
                for option in cursor.retrace(Plan.of(root.state.program, schedule))
            ]
            log_weights.append(-_SHARPNESS * math.log(cost / costs[0][0]))
    if not decisions:
        return None
    observations, masks, actions, owners = zip(*decisions, strict=True)
    halved = {key: each.half() for key, each in stacked(observations).items()}
    return Lesson(halved, torch.from_numpy(np.stack(masks)), *map(torch.tensor, (actions, owners, log_weights)))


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
