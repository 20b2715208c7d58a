from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from mlir_rl.errors import ScheduleError
from mlir_rl.ir.compute import Compute
from mlir_rl.ir.expr import Access, Expr, Tensor
from mlir_rl.ir.views import Alias
from mlir_rl.schedule.actions.flatten import TOUCHED
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Choice, Decisions, Menu, Transformation, parse_number, require


@dataclass(frozen=True)
class Fold(Transformation):
    """Read the source of an operand's reshapes and slices directly, which brings its producer within reach."""

    name = "fold"
    operand: int

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        if len(arguments) != 1:
            raise ScheduleError("expected the number of one operand, such as 0")
        return cls(parse_number(arguments[0], 0))

    def arguments(self) -> list[str]:
        return [str(self.operand)]

    @classmethod
    def refusal(cls, state: State) -> str | None:
        if not state.storage.views:
            return "the program has no reshape or slice"
        return None if state.nest.untouched else TOUCHED

    @classmethod
    def decide(cls, state: State, menu: Menu) -> Decisions[Self]:
        offers: dict[Tensor, int] = {}
        for position, access in enumerate(state.nest.compute.reads[: menu.max_operands]):
            if not _refusal(state, access.tensor):
                offers.setdefault(access.tensor, position)
        return cls((yield Choice("operand", tuple(offers.values()))))

    def answer(self, choice: Choice, state: State) -> int:
        return self.operand

    def canonical(self, state: State) -> Self:
        tensor = operand_at(state.nest, self.operand).tensor
        return type(self)([access.tensor for access in state.nest.compute.reads].index(tensor))

    def apply(self, state: State) -> State:
        nest = state.nest
        compute, first = nest.compute, operand_at(nest, self.operand).tensor
        require(_refusal(state, first))
        tensor = first
        while isinstance(view := state.storage.views.get(tensor), Alias):
            compute, tensor = _through(compute, tensor, view), view.element.tensor
        return state.rewired([nest._replace(compute=compute, folded=True)]).without_unread(first)


def operand_at(nest: Nest, number: int) -> Access:
    reads = nest.compute.reads
    if number >= len(reads):
        raise ScheduleError(f"the operands are: {', '.join(f'{n} for {a}' for n, a in enumerate(reads)) or 'none'}")
    return reads[number]


def _refusal(state: State, tensor: Tensor) -> str | None:
    return None if isinstance(state.storage.views.get(tensor), Alias) else "that operand is no reshape or slice"


@lru_cache(maxsize=4096)
def _through(compute: Compute, tensor: Tensor, view: Alias) -> Compute:
    def change(node: Expr) -> Expr:
        if isinstance(node, Access) and node.tensor == tensor:
            return view.element.substitute(dict(enumerate(node.indices))).simplified(compute.extents)
        return node

    return compute.rewritten(change)
