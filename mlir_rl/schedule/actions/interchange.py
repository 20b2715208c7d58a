from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from mlir_rl.errors import ScheduleError
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Choice, Decisions, Menu, Stage, Transformation, check_loops, parse_loop


@dataclass(frozen=True)
class Interchange(Transformation):
    """Order the inner loops, and so any later band. Loops left out follow in their present order."""

    name = "interchange"
    stage = Stage.CACHES
    commutes_within = "level"
    overrides_itself = True
    order: tuple[int, ...]

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        order = tuple(map(parse_loop, arguments))
        if not order or len(set(order)) < len(order):
            raise ScheduleError("expected distinct loops, outermost first, such as d1, d0")
        return cls(order)

    def arguments(self) -> list[str]:
        return [f"d{loop}" for loop in self.order]

    @classmethod
    def offered(cls, state: State, menu: Menu) -> bool:
        nest = state.nest
        return nest.reordered_at != len(nest.bands) and _can_change(nest, nest.open_loops)

    @classmethod
    def decide(cls, state: State, menu: Menu) -> Decisions[Self]:
        nest = state.nest
        left, order, changed = nest.open_loops, [], False
        while left:
            options = _may_come_next(nest, left)
            if not changed and not _can_change(nest, left[1:]):
                options = options[1:]
            loop = yield Choice("loop", tuple(sorted(options)))
            changed = changed or loop != left[0]
            order.append(loop)
            left.remove(loop)
        return cls(tuple(order))

    def answer(self, choice: Choice, state: State) -> int | None:
        return next((loop for loop in self.order if loop in choice.options), None)

    def canonical(self, state: State) -> Self | None:
        check_loops(state, self.order)
        present = state.nest.open_loops
        order = [loop for loop in self.order if loop in present] + [loop for loop in present if loop not in self.order]
        return None if order == present else type(self)(tuple(order))

    def apply(self, state: State) -> State:
        nest = state.nest
        if _ordered(nest, self.order) != _ordered(nest, nest.open_loops):
            raise ScheduleError("the reduction is not associative, so its loops keep their order")
        before = nest.reordered_from if nest.reordered_at == len(nest.bands) else nest.order
        if self.cancels(state):
            return state.with_nest(nest._replace(order=before, reordered_at=None))
        order = (*(loop for loop in before if loop not in self.order), *self.order)
        return state.with_nest(nest._replace(order=order, reordered_at=len(nest.bands), reordered_from=before))

    def cancels(self, state: State) -> bool:
        nest = state.nest
        before = tuple(loop for loop in nest.reordered_from if loop in self.order)
        return nest.reordered_at == len(nest.bands) and self.order == before


def _ordered(nest: Nest, loops: Sequence[int]) -> list[int]:
    """Those of `loops` whose order among themselves is fixed."""
    return [loop for loop in loops if nest.is_reduction(loop)] if nest.compute.combiners is None else []


def _may_come_next(nest: Nest, left: list[int]) -> list[int]:
    # Around a register tile, the reductions run innermost whatever the order says.
    if nest.vector_loop is not None and not all(map(nest.is_reduction, left)):
        return [loop for loop in left if not nest.is_reduction(loop)]
    waiting = _ordered(nest, left)[1:]
    return [loop for loop in left if loop not in waiting]


def _can_change(nest: Nest, loops: list[int]) -> bool:
    return any(len(_may_come_next(nest, loops[start:])) > 1 for start in range(len(loops) - 1))
