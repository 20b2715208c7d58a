from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from mlir_rl.schedule.nest import Band, Nest
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import (
    WHOLE,
    Choice,
    Decisions,
    Menu,
    Sizes,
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
        loops = (loop for loop in nest.open_loops if not cls.loop_refusal(nest, loop))
        return any(_splits(nest, loop, size) for loop in loops for size in menu.sizes)

    @classmethod
    def decide(cls, state: State, menu: Menu) -> Decisions[Self]:
        nest = state.nest
        loops = (loop for loop in nest.open_loops if not cls.loop_refusal(nest, loop))
        offers = [(loop, tuple(size for size in menu.sizes if _splits(nest, loop, size))) for loop in loops]
        offers = [offer for offer in offers if offer[1]]
        sizes: list[tuple[int, int]] = []
        for loop, options in offers:
            may_skip = sizes or loop != offers[-1][0]
            size = yield Choice("size", (WHOLE, *options) if may_skip else options, loop)
            if size != WHOLE:
                sizes.append((loop, size))
        return cls(tuple(sorted(sizes)))

    def answer(self, choice: Choice) -> int:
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
        return state.with_nest(replace(nest, tile=tile, bands=(*nest.bands, band)))


def _splits(nest: Nest, loop: int, size: int) -> bool:
    return size < nest.tile[loop] and nest.fits(loop, size)


def misfit(nest: Nest, loop: int, size: int) -> str | None:
    return None if nest.fits(loop, size) else f"{size} does not divide d{loop}'s tile of {nest.tile[loop]}"
