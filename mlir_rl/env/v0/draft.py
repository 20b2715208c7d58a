"""In v0, transformations are chosen in the order of the schedule's text: from the outermost tiles inwards."""

from __future__ import annotations

from dataclasses import dataclass

from mlir_rl.schedule.actions.stop import Stop
from mlir_rl.schedule.draft import Draft
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Menu, Transformation


@dataclass(frozen=True, eq=False)
class OutsideIn(Draft):
    plan: Plan

    @classmethod
    def start(cls, plan: Plan) -> OutsideIn:
        return cls(plan)

    @property
    def state(self) -> State:
        return self.plan.state

    def refusal(self, action: type[Transformation]) -> str | None:
        return action.refusal(self.state)

    def view(self, action: type[Transformation]) -> State:
        return self.state

    def then(self, transformation: Transformation) -> OutsideIn:
        return OutsideIn(self.plan.then(transformation))

    def written(self, transformation: Transformation, menu: Menu) -> OutsideIn:
        """Text may go beyond the menu."""
        return self.then(transformation)

    def steps_to(self, goal: Plan) -> list[Transformation]:
        tag = self.state.nest.tag
        steps = [step for owner, step in goal.schedule.steps if owner == tag]
        return steps if steps and goal.state.nests[tag].vector_loop is not None else [*steps, Stop()]
