"""The symbolic loop nest of one op."""

from __future__ import annotations

from typing import Literal, NamedTuple

from mlir_rl.ir.compute import Compute
from mlir_rl.ir.expr import Access

Helper = Literal["", "copy", "gather", "filter", "image", "product", "partial"]
"""What a nest does for its source, if a transformation made it."""


class Band(NamedTuple):
    """One level of tiling: `(loop, step)` pairs, outermost first."""

    steps: tuple[tuple[int, int], ...]
    parallel: bool = False


class Packing(NamedTuple):
    """An input that is copied, inside the first `level` bands, into the order in which it is read."""

    access: Access
    level: int
    once: bool = False
    """Whether the copy is of a whole constant, and so is made on the first call alone."""


class BoundLoop(NamedTuple):
    """A producer's loop that covers only its host's tile, with one iteration for each `divisor` of the host's."""

    loop: int
    host_loop: int
    divisor: int = 1


class Site(NamedTuple):
    """A place inside the first `level` bands of another nest, where a producer computes what that tile needs."""

    host: str
    level: int
    binding: tuple[BoundLoop, ...] = ()


class Nest(NamedTuple):
    """Bands of tile loops, then inner loops in `order`, then a register tile.

    Every size divides the size above it in the same loop, the loop's whole extent aside. So each loop has one
    remainder, at its very end, and code generation can give that remainder a static size.
    """

    source: str
    """The tag of the program's op that it comes from."""
    helper: Helper
    compute: Compute
    tile: tuple[int, ...]
    """What is left of each loop inside the bands."""
    order: tuple[int, ...]
    registers: tuple[int, ...]
    """Iterations of each loop that are unrolled, as vector lanes or as copies of the body."""
    bands: tuple[Band, ...] = ()
    packings: tuple[Packing, ...] = ()
    prefetches: tuple[tuple[Access, int], ...] = ()
    """Inputs, each with how many steps ahead it is fetched."""
    vector_loop: int | None = None
    site: Site | None = None
    outer_tile: tuple[int, ...] = ()
    """What is left of each loop at the site, before any band."""
    fused: tuple[str, ...] = ()
    reordered_at: int | None = None
    """How many bands there were at the last interchange."""
    reordered_from: tuple[int, ...] = ()
    """The order before the first interchange among that many bands."""
    inner_tile: tuple[int, ...] = ()
    """A cache tile that will go inside the next band. Only a nest that is being decided from the inside out has one."""
    folded: bool = False
    """Whether it reads through a reshape or a slice."""
    helped: bool = False
    """Whether a transformation has made a helper for it."""
    once: bool = False
    """Whether it makes a constant for its host to pack, and so runs on the first call alone."""

    @classmethod
    def of(cls, source: str, compute: Compute, helper: Helper = "") -> Nest:
        count, extents = len(compute.loops), compute.extents
        return cls(source, helper, compute, extents, tuple(range(count)), (1,) * count, outer_tile=extents)

    @property
    def tag(self) -> str:
        return f"{self.source}.{self.helper}" if self.helper else self.source

    def confined_to(self, site: Site, host: Nest) -> Nest:
        sizes = host.tile_at(site.level)
        bound = {loop: sizes[host_loop] // divisor for loop, host_loop, divisor in site.binding}
        tile = tuple(min(extent, bound.get(loop, extent)) for loop, extent in enumerate(self.compute.extents))
        return self._replace(site=site, tile=tile, outer_tile=tile)

    def computing(self, compute: Compute) -> Nest:
        """This untouched nest with another computation, whose bound loops have not changed."""
        bound = self.bound_loops
        tile = tuple(self.tile[loop] if loop in bound else extent for loop, extent in enumerate(compute.extents))
        fresh = Nest.of(self.source, compute, self.helper)
        return fresh._replace(
            site=self.site, fused=self.fused, folded=self.folded, helped=self.helped, tile=tile, outer_tile=tile
        )

    @property
    def untouched(self) -> bool:
        """Whether nothing refers to the loops yet, so that they may still be redefined."""
        touched = self.bands or self.packings or self.prefetches or self.unrolled
        return not touched and self.order == tuple(range(len(self.order)))

    @property
    def bound_loops(self) -> frozenset[int]:
        return frozenset(binding.loop for binding in self.site.binding) if self.site else frozenset()

    @property
    def confined(self) -> bool:
        return self.site is not None and self.site.level > 0

    @property
    def unrolled(self) -> bool:
        return max(self.registers, default=1) > 1

    @property
    def open_loops(self) -> list[int]:
        """The inner loops that have more than one iteration, outermost first."""
        return [loop for loop in self.order if self.tile[loop] > 1]

    def is_reduction(self, loop: int) -> bool:
        return self.compute.loops[loop].reduction

    def fits(self, loop: int, size: int) -> bool:
        """Whether `size` may be the next size of `loop`."""
        tile = self.tile[loop]
        return size <= tile and (tile == self.compute.extents[loop] or tile % size == 0)

    def tile_at(self, level: int) -> tuple[int, ...]:
        tile = list(self.outer_tile)
        for band in self.bands[:level]:
            for loop, step in band.steps:
                tile[loop] = step
        return tuple(tile)
