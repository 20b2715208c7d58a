"""Users' own actions. Each stands for built-in transformations, so its schedules replay where it is not defined."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

from mlir_rl.errors import MlirRLError, ScheduleError
from mlir_rl.ir.compute import Loop
from mlir_rl.schedule.actions import ACTIONS, CUSTOM
from mlir_rl.schedule.schedule import Plan, scan
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Transformation

_RESERVED = frozenset(ACTIONS) - {"prefetch", "fold", "layout", "winograd"}
"""Those came after the first release, which left their names to users."""


class Action(ABC):
    """Defining a subclass with a `name` makes that name available to an environment's `actions`."""

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            if cls.name in _RESERVED or not re.fullmatch("[a-z][a-z0-9_]*", cls.name):
                raise MlirRLError(f"{cls.__name__}: the name {cls.name!r} is taken, or is not in lower_snake_case")
            CUSTOM[cls.name] = type(cls.__name__, (_Custom,), {"name": cls.name, "action": cls})

    @abstractmethod
    def expand(self, loops: Sequence[Loop]) -> str | None:
        """The text of the transformations to apply to the current op, or None if this action is not for it.

        `loops[n]` is `dn`, with its `extent` inside the tiles made so far, and whether it is a `reduction`.
        The action is masked wherever that text is illegal or changes nothing.
        """


@dataclass(frozen=True)
class _Custom(Transformation):
    action: ClassVar[type[Action]]

    @classmethod
    def refusal(cls, state: State) -> str | None:
        parts = cls()._expanded(state)
        try:
            plan = reduce(lambda plan, part: plan.at(state.nest.tag).then(part), parts, Plan(state))
        except ScheduleError as error:
            return str(error)
        return None if plan.schedule.steps else "it changes nothing here"

    def parts(self, state: State) -> Sequence[Transformation]:
        if refusal := self.refusal(state):
            raise ScheduleError(f"{self.name}: {refusal}")
        return self._expanded(state)

    def apply(self, state: State) -> State:
        return Plan(state).then(self).state

    def _expanded(self, state: State) -> list[Transformation]:
        nest = state.nest
        loops = [Loop(size, nest.is_reduction(loop)) for loop, size in enumerate(nest.tile)]
        return [part for _, part in scan(self.action().expand(loops) or "")]
