"""Building a schedule one decision at a time. The environment and search both walk this."""

from __future__ import annotations

from random import Random

from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.transformation import Choice, Decisions, Menu, Transformation


class Cursor:
    """`choice` is the decision to make now. Within a transformation, one with a single option makes itself."""

    def __init__(self, plan: Plan, menu: Menu) -> None:
        self.menu = menu
        self.action: type[Transformation] | None
        self._decisions: Decisions[Transformation] | None
        self._arrive(plan)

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
            self._arrive(self.plan.then(finished.value))
            return finished.value
        return None

    def finish_randomly(self, random: Random) -> Plan:
        while not self.done:
            self.choose(random.choice(self.choice.options))
        return self.plan

    def copy(self) -> Cursor:
        return _restored(self.plan, self.menu, self._chosen)

    def __reduce__(self) -> tuple[object, ...]:
        return _restored, (self.plan, self.menu, self._chosen)

    def _answer(self, decisions: Decisions[Transformation], option: int) -> None:
        self.answers.append((self.choice, option))
        self.choice = decisions.send(option)

    def _arrive(self, plan: Plan) -> None:
        state, menu = plan.state, self.menu
        while not state.done and len(state.nest.tile) > menu.max_loops:
            state = state.advanced()
        self.plan = Plan(state, plan.schedule)
        self.action = self._decisions = None
        self.answers: list[tuple[Choice, int]] = []
        self._chosen: list[int] = []
        actions = () if state.done else enumerate(menu.actions)
        offered = tuple(n for n, action in actions if not action.refusal(state) and action.offered(state, menu))
        self.choice = Choice("transformation", offered)


def _restored(plan: Plan, menu: Menu, chosen: list[int]) -> Cursor:
    cursor = Cursor(plan, menu)
    for option in chosen:
        cursor.choose(option)
    return cursor
