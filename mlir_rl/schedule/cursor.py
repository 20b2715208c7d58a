"""Building a schedule one decision at a time. The environment and search both walk this."""

from __future__ import annotations

from collections.abc import Iterator
from random import Random

from mlir_rl.errors import ScheduleError
from mlir_rl.schedule.actions.stop import Stop
from mlir_rl.schedule.draft import Draft, nearest_option
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.transformation import Choice, Decisions, Menu, Stage, Transformation


class Cursor:
    """`choice` is the decision to make now. Within a transformation, one with a single option makes itself."""

    def __init__(self, start: Plan | Draft, menu: Menu, stage: int = 0) -> None:
        self.menu = menu
        self.action: type[Transformation] | None
        self._decisions: Decisions[Transformation] | None
        self._arrive(menu.draft.start(start) if isinstance(start, Plan) else start, stage)

    @property
    def plan(self) -> Plan:
        return self.draft.plan

    @property
    def done(self) -> bool:
        return self.draft.state.done

    def choose(self, option: int) -> Transformation | None:
        """Take one of `choice.options`. Gives the transformation that this completes, if any."""
        self._chosen.append(option)
        try:
            if self._decisions is None:
                self.action = self.menu.actions[option]
                self._decisions = self.action.decide(self.draft.view(self.action), self.menu)
                self.choice = next(self._decisions)
            else:
                self._answer(self._decisions, option)
            while len(self.choice.options) == 1:
                self._answer(self._decisions, self.choice.options[0])
        except StopIteration as finished:
            stage = self._stage_after(finished.value)
            self._arrive(*self._moved_to(self.draft.after(finished.value), stage))
            return finished.value
        return None

    def applied(self, tag: str | None, transformation: Transformation) -> Cursor:
        """After a whole transformation, on the current op or on a later one."""
        cursor = self
        if tag and (self.done or tag != self.draft.state.nest.tag):
            cursor = Cursor(Plan(self.draft.state, self.plan.schedule).at(tag), self.menu)
        if cursor.done:
            raise ScheduleError(f"{self.plan.state.program.origin}: {transformation}: every op has been scheduled")
        stage = cursor._stage_after(transformation)
        draft, stage = cursor._moved_to(cursor.draft.written(transformation, self.menu), stage)
        return Cursor(draft, self.menu, stage)

    def retrace(self, goal: Plan) -> Iterator[int]:
        """Yield each option that leads to the loop nests of `goal`, and then take it. Raises where there is none."""
        while not self.done:
            for step in self.draft.steps_to(goal):
                action = type(step)
                if self.draft.refusal(action) is None and step.canonical(self.draft.view(action)) is None:
                    continue
                if action not in self.menu.actions or self.menu.actions.index(action) not in self.choice.options:
                    raise ScheduleError(f"{step} is not on offer")
                for option in (self.menu.actions.index(action), *self.draft.options_for(step, self.menu)):
                    yield option
                    self.choose(option)

    def approach(self, goal: Plan) -> Plan:
        """The plan nearest to `goal` that the decisions can reach. Raises if they cannot reach its structure."""
        while not self.done:
            for step in self.draft.steps_to(goal):
                action = type(step)
                option = self.menu.actions.index(action) if action in self.menu.actions else None
                if option is None or option not in self.choice.options:
                    if step.stage == Stage.STRUCTURE:
                        raise ScheduleError(f"{step} is not on offer")
                elif wanted := step.canonical(view := self.draft.view(action)):
                    while self.choose(option) is None:
                        option = nearest_option(self.choice, wanted, view)
        return self.plan

    def finish_randomly(self, random: Random) -> Plan:
        while not self.done:
            self.choose(random.choice(self.choice.options))
        return self.plan

    def copy(self) -> Cursor:
        return _restored(self.draft, self.menu, self._stage, self._chosen)

    def __reduce__(self) -> tuple[object, ...]:
        return _restored, (self.draft, self.menu, self._stage, self._chosen)

    def _answer(self, decisions: Decisions[Transformation], option: int) -> None:
        self.answers.append((self.choice, option))
        self.choice = decisions.send(option)

    def _stage_after(self, transformation: Transformation) -> int:
        stage = self.menu.stage_after(self._stage, transformation.name)
        if stage is None:
            raise ScheduleError(f"{transformation.name} cannot come now, in this environment's order")
        return stage

    def _moved_to(self, draft: Draft, stage: int) -> tuple[Draft, int]:
        """Each op starts at the first stage of the menu's order."""
        return draft, stage if not draft.state.done and draft.state.nest.tag == self.draft.state.nest.tag else 0

    def _arrive(self, draft: Draft, stage: int) -> None:
        menu = self.menu
        while not draft.state.done and len(draft.state.nest.tile) > menu.max_loops:
            draft, stage = draft.then(Stop()), 0
        self.draft, self._stage = draft, stage
        self.action = self._decisions = None
        self.answers: list[tuple[Choice, int]] = []
        self._chosen: list[int] = []
        self.choice = draft.kept("choice", (menu, stage), self._first_choice)

    def _first_choice(self) -> Choice:
        draft, menu = self.draft, self.menu
        actions = [] if draft.state.done else list(enumerate(menu.actions))
        if menu.order is not None:
            actions = [(n, action) for n, action in actions if menu.stage_after(self._stage, action.name) is not None]
        return Choice("transformation", tuple([n for n, action in actions if draft.offers(action, menu)]))


def _restored(draft: Draft, menu: Menu, stage: int, chosen: list[int]) -> Cursor:
    cursor = Cursor(draft, menu, stage)
    for option in chosen:
        cursor.choose(option)
    return cursor
