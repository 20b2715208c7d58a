from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from mlir_rl.errors import ScheduleError
from mlir_rl.ir.expr import Access
from mlir_rl.schedule.actions.pack import input_at
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Choice, Decisions, Menu, Stage, Transformation, parse_number, require

MAX_DISTANCE = 64


@dataclass(frozen=True)
class Prefetch(Transformation):
    """Before each register tile, ask the cache for what it will read of an input `distance` tiles later.

    The distance counts steps of the innermost loop that moves through that input. Where several register tiles
    pass over one panel of weights that are packed once, each fetches a share of the next panel instead.
    """

    name = "prefetch"
    stage = Stage.CACHES
    commutes_within = "level"
    operand: int
    distance: int

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        if len(arguments) != 2:
            raise ScheduleError("expected the number of an input and a distance, such as 1, 8")
        return cls(parse_number(arguments[0], 0), parse_number(arguments[1], 1))

    def arguments(self) -> list[str]:
        return [str(self.operand), str(self.distance)]

    @classmethod
    def decide(cls, state: State, menu: Menu) -> Decisions[Self]:
        inputs = enumerate(state.nest.compute.inputs[: menu.max_operands])
        operand = yield Choice("operand", tuple(n for n, access in inputs if not _refusal(state.nest, access)))
        return cls(operand, (yield Choice("size", tuple(size for size in menu.sizes if size <= MAX_DISTANCE))))

    def answer(self, choice: Choice, state: State) -> int:
        return self.operand if choice.kind == "operand" else self.distance

    def apply(self, state: State) -> State:
        nest, access = state.nest, input_at(state.nest, self.operand)
        require(_refusal(nest, access))
        require(f"the distance is at most {MAX_DISTANCE}" if self.distance > MAX_DISTANCE else None)
        return state.with_nest(nest._replace(prefetches=(*nest.prefetches, (access, self.distance))))


def _refusal(nest: Nest, access: Access) -> str | None:
    if any(each == access for each, _ in nest.prefetches):
        return "that input is prefetched already"
    return None if any(nest.outer_tile[loop] > 1 for loop in access.loops) else "the op reads one element of that input"
