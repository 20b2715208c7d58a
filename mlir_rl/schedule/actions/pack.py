import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from mlir_rl.errors import ScheduleError
from mlir_rl.ir.expr import Access, element_bytes
from mlir_rl.schedule.nest import Nest, Packing
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Choice, Decisions, Menu, Stage, Transformation, parse_number, require

MAX_PACKED_BYTES = 64 << 20
MAX_KEPT_BYTES = 1 << 30


@dataclass(frozen=True)
class Pack(Transformation):
    """Copy an input's tile, inside the bands made so far, into the order in which the finished nest reads it."""

    name = "pack"
    stage = Stage.CACHES
    commutes_within = "level"
    operand: int

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        if len(arguments) != 1:
            raise ScheduleError("expected the number of one input, such as 1")
        return cls(parse_number(arguments[0], 0))

    def arguments(self) -> list[str]:
        return [str(self.operand)]

    @classmethod
    def decide(cls, state: State, menu: Menu) -> Decisions[Self]:
        inputs, any_constant = enumerate(state.nest.compute.inputs[: menu.max_operands]), menu.feature_version > 1
        offers = (n for n, access in inputs if not _refusal(state, access, any_constant and _is_once(state, access)))
        return cls((yield Choice("operand", tuple(offers))))

    def answer(self, choice: Choice, state: State) -> int:
        return self.operand

    def apply(self, state: State) -> State:
        nest, access = state.nest, input_at(state.nest, self.operand)
        require(_refusal(state, access, once := _is_once(state, access)))
        return state.with_nest(nest._replace(packings=(*nest.packings, Packing(access, len(nest.bands), once))))


def input_at(nest: Nest, number: int) -> Access:
    inputs = nest.compute.inputs
    if number >= len(inputs):
        raise ScheduleError(f"the inputs are: {', '.join(f'{n} for {a}' for n, a in enumerate(inputs)) or 'none'}")
    return inputs[number]


def _is_once(state: State, access: Access) -> bool:
    return not state.nest.bands and not state.nest.confined and access.tensor in state.program.constants


def _refusal(state: State, access: Access, is_free: bool) -> str | None:
    """A copy that is free pays even if it is read once, since it is then read in the order of memory."""
    nest, producer = state.nest, state.producer_of(access.tensor)
    if producer and producer.site and producer.site.host == nest.tag and producer.site.level > len(nest.bands):
        return f"{producer.tag} computes that input inside a smaller tile"
    if any(packing.access == access for packing in nest.packings):
        return "that input is packed already"
    elements = math.prod([nest.tile[loop] for loop in access.loops])
    if elements == 1:
        return "the tile reads one element of that input"
    if elements == math.prod(nest.tile) and not (is_free and nest.compute.updates):
        return "the tile reads each element of that input once, so a copy gains nothing"
    if elements * element_bytes(access.type) > (most := MAX_KEPT_BYTES if is_free else MAX_PACKED_BYTES):
        return f"the copy would take more than {most >> 20} MiB: tile the op first"
    return None
