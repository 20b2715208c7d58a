from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from mlir_rl.schedule.actions.tile import misfit
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.registers import overflow
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import (
    WHOLE,
    Choice,
    Decisions,
    Menu,
    Stage,
    Transformation,
    check_loops,
    format_sizes,
    parse_one_size,
    require,
)

MAX_COPIES = 16


@dataclass(frozen=True)
class Unroll(Transformation):
    """Unroll iterations of a reduction loop. They then share what they load, as overlapping windows do."""

    name = "unroll"
    stage = Stage.REGISTERS
    commutes_within = "level"
    loop: int
    size: int

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        return cls(*parse_one_size(arguments))

    def arguments(self) -> list[str]:
        return format_sizes(((self.loop, self.size),))

    @classmethod
    def offered(cls, state: State, menu: Menu) -> bool:
        return next(_loops(state.nest, menu), None) is not None

    @classmethod
    def decide(cls, state: State, menu: Menu) -> Decisions[Self]:
        nest = state.nest
        loop = yield Choice("loop", tuple(_loops(nest, menu)))
        size = yield Choice("size", tuple(_sizes(nest, menu, loop)), loop)
        return cls(loop, size or nest.tile[loop])

    def answer(self, choice: Choice, state: State) -> int:
        return self.loop if choice.kind == "loop" else self.size

    def canonical(self, state: State) -> Self | None:
        check_loops(state, [self.loop])
        size = min(self.size, state.nest.tile[self.loop])
        return type(self)(self.loop, size) if size > 1 else None

    def apply(self, state: State) -> State:
        nest = state.nest
        require(_loop_refusal(nest, self.loop) or _size_refusal(nest, self.loop, self.size))
        return state.with_nest(nest._replace(registers=_registers(nest, self.loop, self.size)))


def _loops(nest: Nest, menu: Menu) -> Iterator[int]:
    loops = (loop for loop in sorted(nest.open_loops) if not _loop_refusal(nest, loop))
    return (loop for loop in loops if next(_sizes(nest, menu, loop), None) is not None)


def _sizes(nest: Nest, menu: Menu, loop: int) -> Iterator[int]:
    offers = [*(size for size in menu.sizes if 1 < size < min(nest.tile[loop], MAX_COPIES + 1)), WHOLE]
    return (size for size in offers if not _size_refusal(nest, loop, size or nest.tile[loop]))


def _loop_refusal(nest: Nest, loop: int) -> str | None:
    if not nest.is_reduction(loop):
        return f"d{loop} is parallel: name it in vectorize, which unrolls the register tile"
    if nest.compute.combiners is None and loop != max(filter(nest.is_reduction, nest.open_loops)):
        return "the reduction is not associative, so only its innermost loop can be unrolled"
    return f"d{loop} is already unrolled" if nest.registers[loop] > 1 else None


def _size_refusal(nest: Nest, loop: int, size: int) -> str | None:
    if size > MAX_COPIES:
        return f"a loop is unrolled at most {MAX_COPIES} times"
    return misfit(nest, loop, size) or overflow(nest, _registers(nest, loop, size), nest.vector_loop)


def _registers(nest: Nest, loop: int, size: int) -> tuple[int, ...]:
    return (*nest.registers[:loop], size, *nest.registers[loop + 1 :])
