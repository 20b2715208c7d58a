from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from mlir_rl.schedule.actions.tile import misfit
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.registers import overflow, room_for
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import (
    WHOLE,
    Choice,
    Decisions,
    Menu,
    Sizes,
    Stage,
    Transformation,
    check_loops,
    format_sizes,
    parse_sizes,
    require,
)


@dataclass(frozen=True)
class Vectorize(Transformation):
    """Compute a register tile at a time, and end the op.

    The first loop named runs across vector lanes; the others, all parallel, are unrolled. Accumulators stay in
    registers while the inner reduction loops run.
    """

    name = "vectorize"
    stage = Stage.REGISTERS
    sizes: Sizes

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        first, *others = parse_sizes(arguments)
        return cls((first, *sorted(others)))

    def arguments(self) -> list[str]:
        return format_sizes(self.sizes)

    @classmethod
    def refusal(cls, state: State) -> str | None:
        return "integer division could trap in an unused lane" if state.nest.compute.can_trap else None

    @classmethod
    def offered(cls, state: State, menu: Menu) -> bool:
        nest = state.nest
        return any(not _lane_refusal(nest, loop) and _has_size(nest, menu, loop) for loop in nest.open_loops)

    @classmethod
    def decide(cls, state: State, menu: Menu) -> Decisions[Self]:
        nest = state.nest
        loops = [loop for loop in sorted(nest.open_loops) if not _lane_refusal(nest, loop)]
        lanes = yield Choice("loop", tuple(loop for loop in loops if _has_size(nest, menu, loop)))
        sizes: dict[int, int] = {}
        # Innermost first: those loops share the most data with the lanes.
        others = [loop for loop in reversed(nest.open_loops) if loop != lanes and not nest.is_reduction(loop)]
        for loop in [lanes, *others]:
            room = room_for(nest, _registers(nest, sizes), lanes, loop)
            offers = [size for size in menu.sizes if 1 < size < nest.tile[loop] and nest.fits(loop, size)] + [WHOLE]
            options = [size for size in offers if room(size or nest.tile[loop])]
            size = yield Choice("size", tuple(options if loop == lanes else [1, *options]), loop)
            if size != 1:
                sizes[loop] = size or nest.tile[loop]
        return cls(((lanes, sizes.pop(lanes)), *sorted(sizes.items())))

    def answer(self, choice: Choice, state: State) -> int:
        return self.sizes[0][0] if choice.loop is None else dict(self.sizes).get(choice.loop, 1)

    def canonical(self, state: State) -> Self:
        check_loops(state, [loop for loop, _ in self.sizes])
        first, *others = ((loop, min(size, state.nest.tile[loop])) for loop, size in self.sizes)
        return type(self)((first, *(other for other in others if other[1] > 1)))

    def apply(self, state: State) -> State:
        nest = state.nest
        (lanes, width), *others = self.sizes
        require(_lane_refusal(nest, lanes) or (f"d{lanes} has one iteration to vectorize" if width < 2 else None))
        for loop, _ in others:
            require(f"d{loop} is a reduction: name it first, or unroll it" if nest.is_reduction(loop) else None)
        for loop, size in self.sizes:
            require(misfit(nest, loop, size))
        registers = _registers(nest, dict(self.sizes))
        require(overflow(nest, registers, lanes))
        return state.with_nest(nest._replace(registers=registers, vector_loop=lanes)).advanced()


def _lane_refusal(nest: Nest, loop: int) -> str | None:
    if nest.is_reduction(loop) and nest.compute.combiners is None:
        return f"the reduction over d{loop} is not associative, so it keeps its order"
    return f"d{loop} is already unrolled" if nest.registers[loop] > 1 else None


def _registers(nest: Nest, sizes: Mapping[int, int]) -> tuple[int, ...]:
    return tuple(sizes.get(loop, size) for loop, size in enumerate(nest.registers))


def _has_size(nest: Nest, menu: Menu, loop: int) -> bool:
    room = room_for(nest, nest.registers, loop, loop)
    return any(size > 1 and nest.fits(loop, size) and room(size) for size in (*menu.sizes, nest.tile[loop]))
