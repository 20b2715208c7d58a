"""Self-imitation in the simulator: each program's best schedule so far is kept, and the policy rehearses it.

Some gains take two choices that are each useless alone, such as a cache tile and a copy of that tile. An episode
seldom makes both, and its one gradient step would be lost among the others.
"""

from collections.abc import Sequence
from random import Random

from torch import Tensor

from mlir_rl.agent.agent import Agent
from mlir_rl.agent.imitation import Lesson, imitation_loss, lesson_from
from mlir_rl.agent.policy import Policy
from mlir_rl.agent.rollout import by_program
from mlir_rl.machine import Machine
from mlir_rl.schedule.schedule import Plan
from mlir_rl.search.space import Space

_CHANGES = 4
"""Small changes to the best schedule that are tried each time that its program comes up."""
_LESSONS_PER_STEP = 8


class SelfImitation:
    def __init__(self, agent: Agent, machine: Machine, seed: int) -> None:
        self._agent, self._machine, self._random = agent, machine, Random(seed)
        self._best: dict[str, Plan] = {}
        self._lessons: dict[str, Lesson] = {}

    def note(self, plans: Sequence[Plan]) -> None:
        """The best so far is judged again beside them, since the cost model changes."""
        for key, group in by_program(plans).items():
            menu, old = self._agent.menu, self._best.get(key)
            space = Space(group[0].state.program, menu, self._random.getrandbits(32), self._machine, self._agent)
            best = improved(space, [*filter(None, [old]), *group])
            if best is not old and (lesson := lesson_from(space.root, [(best.schedule, 1)], menu, self._machine)):
                self._best[key], self._lessons[key] = best, lesson

    def loss(self) -> Tensor | float:
        return rehearsal_loss(self._agent.policy, list(self._lessons.values()), self._random)


def improved(space: Space, plans: Sequence[Plan]) -> Plan:
    """The best of the plans, and of a few small changes to that one."""
    best = min(plans, key=space.estimate)
    changed = min([best, *(space.mutated(best) for _ in range(_CHANGES))], key=space.estimate)
    return best if changed is best else min([best, *space.reachable(changed)], key=space.estimate)


def rehearsal_loss(policy: Policy, lessons: Sequence[Lesson], random: Random) -> Tensor | float:
    """On some of the lessons, for each decision."""
    drawn = random.sample(lessons, min(_LESSONS_PER_STEP, len(lessons)))
    decisions = sum(len(lesson.actions) for lesson in drawn)
    return imitation_loss(policy, drawn) * len(drawn) / decisions if drawn else 0.0
