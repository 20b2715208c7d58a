from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from mlir_rl.schedule.nest import Band, Nest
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

MAX_BANDS = 4


@dataclass(frozen=True)
class Tile(Transformation):
    """Add a band of loops, in the current order, that step over tiles of the given sizes."""

    name = "tile"
    stage = Stage.CACHES
    parallel: ClassVar[bool] = False
    sizes: Sizes

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        return cls(tuple(sorted(parse_sizes(arguments))))

    def arguments(self) -> list[str]:
        return format_sizes(self.sizes)

    @classmethod
    def refusal(cls, state: State) -> str | None:
        if state.nest.unrolled:
            return "the op is already unrolled"
        return f"an op has at most {MAX_BANDS} levels of tiles" if len(state.nest.bands) >= MAX_BANDS else None

    @classmethod
    def loop_refusal(cls, nest: Nest, loop: int) -> str | None:
        if nest.is_reduction(loop) and nest.compute.combiners is None:
            return f"the reduction over d{loop} is not associative, so it keeps its order"
        if nest.is_reduction(loop) and not nest.compute.can_spill:
            return f"partial results over d{loop} do not fit the fused output's type"
        return None

    @classmethod
    def offered(cls, state: State, menu: Menu) -> bool:
        nest = state.nest
        loops = cls._loops(nest)
        if len(loops) == 1 and nest.inner_tile and not cls.parallel:
            return len(_multiples(nest, menu, loops[0])) > 1
        return bool(loops)

    @classmethod
    def decide(cls, state: State, menu: Menu) -> Decisions[Self]:
        nest = state.nest
        loops, sizes, is_new = cls._loops(nest), list[tuple[int, int]](), cls.parallel or not nest.inner_tile
        for loop in loops:
            options, unit = _multiples(nest, menu, loop), _unit(nest, loop)
            # The last loop sees to it that the tile is neither the whole op nor the tile inside it.
            if loop == loops[-1] and not is_new:
                options = options[1:]
            multiple = yield Choice("size", (WHOLE, *options) if sizes or loop != loops[-1] else options, loop, unit)
            is_new |= multiple != 1
            if multiple != WHOLE:
                sizes.append((loop, multiple * unit))
        return cls(tuple(sorted(sizes)))

    @classmethod
    def _loops(cls, nest: Nest) -> list[int]:
        return [loop for loop in nest.order if nest.tile[loop] > _unit(nest, loop) and not cls.loop_refusal(nest, loop)]

    def answer(self, choice: Choice, state: State) -> int:
        return next((size for loop, size in self.sizes if loop == choice.loop), WHOLE)

    def canonical(self, state: State) -> Self | None:
        check_loops(state, [loop for loop, _ in self.sizes])
        sizes = tuple((loop, size) for loop, size in self.sizes if size < state.nest.tile[loop])
        return type(self)(sizes) if sizes else None

    def apply(self, state: State) -> State:
        nest, sizes = state.nest, dict(self.sizes)
        for loop, size in self.sizes:
            require(self.loop_refusal(nest, loop) or misfit(nest, loop, size))
        band = Band(tuple((loop, sizes[loop]) for loop in nest.order if loop in sizes), self.parallel)
        tile = tuple(sizes.get(loop, size) for loop, size in enumerate(nest.tile))
        return state.with_nest(nest._replace(tile=tile, bands=(*nest.bands, band)))


def _unit(nest: Nest, loop: int) -> int:
    return (nest.inner_tile or nest.registers)[loop]


def _multiples(nest: Nest, menu: Menu, loop: int) -> tuple[int, ...]:
    """Of the tile that is inside already. The first is always 1."""
    unit, whole = _unit(nest, loop), nest.tile[loop]
    smaller = menu.sizes[: bisect_left(menu.sizes, whole / unit)]
    return smaller if whole == nest.compute.extents[loop] else tuple(n for n in smaller if nest.fits(loop, n * unit))


def misfit(nest: Nest, loop: int, size: int) -> str | None:
    return None if nest.fits(loop, size) else f"{size} does not divide d{loop}'s tile of {nest.tile[loop]}"
