"""Building a schedule one decision at a time. The environment and search both walk this."""

from __future__ import annotations

from random import Random

from mlir_rl.errors import ScheduleError
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.transformation import Choice, Decisions, Menu, Transformation


class Cursor:
    """`choice` is the decision to make now. Within a transformation, one with a single option makes itself."""

    def __init__(self, plan: Plan, menu: Menu, stage: int = 0) -> None:
        self.menu = menu
        self.action: type[Transformation] | None
        self._decisions: Decisions[Transformation] | None
        self._arrive(plan, stage)

    @property
    def done(self) -> bool:
        return self.plan.state.done

    def choose(self, option: int) -> Transformation | None:
        """Take one of `choice.options`. Gives the transformation that this completes, if any."""
        self._chosen.append(option)
        try:
            if self._decisions is None:
                self.action = self.menu.actions[option]
                self._decisions = self.action.decide(self.plan.state, self.menu)
                self.choice = next(self._decisions)
            else:
                self._answer(self._decisions, option)
            while len(self.choice.options) == 1:
                self._answer(self._decisions, self.choice.options[0])
        except StopIteration as finished:
            self._arrive(*self._after(finished.value))
            return finished.value
        return None

    def applied(self, tag: str | None, transformation: Transformation) -> Cursor:
        """After a whole transformation, on the current op or on a later one."""
        moved = Cursor(self.plan.at(tag), self.menu) if tag and (self.done or tag != self.plan.state.nest.tag) else self
        plan, stage = moved._after(transformation)
        return Cursor(plan, self.menu, stage)

    def finish_randomly(self, random: Random) -> Plan:
        while not self.done:
            self.choose(random.choice(self.choice.options))
        return self.plan

    def copy(self) -> Cursor:
        return _restored(self.plan, self.menu, self._stage, self._chosen)

    def __reduce__(self) -> tuple[object, ...]:
        return _restored, (self.plan, self.menu, self._stage, self._chosen)

    def _answer(self, decisions: Decisions[Transformation], option: int) -> None:
        self.answers.append((self.choice, option))
        self.choice = decisions.send(option)

    def _after(self, transformation: Transformation) -> tuple[Plan, int]:
        stage = self.menu.stage_after(self._stage, transformation.name)
        if stage is None:
            raise ScheduleError(f"{transformation.name} cannot come now, in this environment's order")
        plan = self.plan.then(transformation)
        return plan, stage if not plan.state.done and plan.state.nest.tag == self.plan.state.nest.tag else 0

    def _arrive(self, plan: Plan, stage: int) -> None:
        state, menu = plan.state, self.menu
        while not state.done and len(state.nest.tile) > menu.max_loops:
            state = state.advanced()
        self.plan, self._stage = (plan, stage) if state is plan.state else (Plan(state, plan.schedule), 0)
        self.action = self._decisions = None
        self.answers: list[tuple[Choice, int]] = []
        self._chosen: list[int] = []
        actions = [] if state.done else list(enumerate(menu.actions))
        if menu.order is not None:
            actions = [(n, action) for n, action in actions if menu.stage_after(self._stage, action.name) is not None]
        offered = tuple(n for n, action in actions if not action.refusal(state) and action.offered(state, menu))
        self.choice = Choice("transformation", offered)


def _restored(plan: Plan, menu: Menu, stage: int, chosen: list[int]) -> Cursor:
    cursor = Cursor(plan, menu, stage)
    for option in chosen:
        cursor.choose(option)
    return cursor
