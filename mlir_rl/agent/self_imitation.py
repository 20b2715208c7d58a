"""Self-imitation in the simulator: each program's best schedule so far is kept, and the policy rehearses it.

Some gains take two choices that are each useless alone, such as a cache tile and a copy of that tile. An episode
seldom makes both, and its one gradient step would be lost among the others.
"""

from collections.abc import Sequence
from random import Random

from torch import Tensor

from mlir_rl.agent.agent import Agent
from mlir_rl.agent.imitation import Lesson, imitation_loss, lesson_from
from mlir_rl.machine import Target
from mlir_rl.schedule.schedule import Plan
from mlir_rl.search.space import Space

_CHANGES = 4
"""Small changes to the best schedule that are tried each time that its program comes up."""
_LESSONS_PER_STEP = 8


class SelfImitation:
    def __init__(self, agent: Agent, seed: int) -> None:
        self._agent, self._random = agent, Random(seed)
        self._best: dict[tuple[str, Target], Plan] = {}
        self._lessons: dict[tuple[str, Target], Lesson] = {}

    def note(self, plans: Sequence[Plan], target: Target) -> Plan:
        """Plans of one program. Gives its best so far, which is judged again, since the cost model changes."""
        program, menu = plans[0].state.program, self._agent.menu.on(target.threads)
        space = Space(program, menu, self._random.getrandbits(32), target.machine, self._agent)
        old = self._best.get(key := (program.hash, target))
        best = min([*filter(None, [old]), *plans], key=space.estimate)
        changed = min([best, *(space.mutated(best) for _ in range(_CHANGES))], key=space.estimate)
        if changed is not best:
            best = min([best, *space.reachable(changed)], key=space.estimate)
        if best is not old and (lesson := lesson_from(space.root, [(best.schedule, 1)], menu, target.machine)):
            self._best[key], self._lessons[key] = best, lesson
        return best

    def loss(self) -> Tensor | float:
        """For each decision."""
        lessons = self._random.sample(list(self._lessons.values()), min(_LESSONS_PER_STEP, len(self._lessons)))
        decisions = sum(len(lesson.actions) for lesson in lessons)
        return imitation_loss(self._agent.policy, lessons) * len(lessons) / decisions if lessons else 0.0
