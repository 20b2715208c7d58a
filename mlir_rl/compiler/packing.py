"""The layout of a packed input, and the copy that fills it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from mlir_rl.compiler.cells import RegisterTile, power_of_two_above
from mlir_rl.compiler.emitter import AS_WRITTEN, Emitter, Integer, Value
from mlir_rl.compiler.memory import CACHE_LINE, StridedPointer, View, advance, prefetch
from mlir_rl.compiler.place import LoopWriter, Place
from mlir_rl.ir.expr import Access, element_bytes, row_major_strides
from mlir_rl.schedule.tree import For, Microkernel

_MOST_VECTORS_TRANSPOSED = 8


class PackedLayout:
    """A dimension for each loop level that the input follows, then its register tile, padded to whole vectors."""

    def __init__(self, emit: Emitter, access: Access, inside: Sequence[For], kernel: Microkernel, lanes: int) -> None:
        self._emit, self._kernel, self._access, self._lanes = emit, kernel, access, lanes
        self._levels = [level for level in inside if level.loop in access.loops]
        self._register_strides: dict[int, int] = {}
        size = 1
        for loop in sorted(access.loops, key=lambda loop: (loop != kernel.vector_loop, self._stride(loop))):
            count = kernel.sizes[loop]
            if count > 1:
                self._register_strides[loop] = size
                unit = min(lanes, power_of_two_above(count)) if loop == kernel.vector_loop else 1
                size *= -(-count // unit) * unit
        self._tile_elements = size
        self._level_strides: dict[For, int] = {}
        for level in reversed(self._levels):
            self._level_strides[level] = size
            size *= level.trips
        self.bytes = size * element_bytes(access.type)

    def view(self, pointer: str, place: Place, tile: RegisterTile) -> View:
        emit, element = self._emit, self._access.type
        offset = self._offset(place, self._level_strides)
        # The copy may take several steps at once of a loop that the register tile does not span.
        strides = {level.loop: stride for level, stride in self._level_strides.items() if level.band is None}
        strides |= self._register_strides
        padded = tile.vector_loop == self._kernel.vector_loop
        return View(emit, tile, element, advance(emit, pointer, offset, element), strides, padded=padded)

    def prefetch_next_panel(self, pointer: str, place: Place, reuses: Sequence[For]) -> None:
        """The panels lie in the order of their use. Spread over all passes, the fetch hides behind arithmetic."""
        inner = {level: stride for level, stride in self._level_strides.items() if level.accumulating}
        outer = {level: stride for level, stride in self._level_strides.items() if not level.accumulating}
        trips, size = [level.trips for level in reuses], element_bytes(self._access.type)
        step = -(-self._tile_elements // math.prod(trips))
        shares = {level: stride // self._tile_elements * step for level, stride in inner.items()}
        steps = math.prod(level.trips for level in inner)
        shares |= {level: count * steps * step for level, count in zip(reuses, row_major_strides(trips), strict=True)}
        first = self._emit.add(self._offset(place, outer | shares), steps * self._tile_elements)
        for line in range(0, step, CACHE_LINE // size):
            prefetch(self._emit, advance(self._emit, pointer, self._emit.add(first, line), self._access.type), level=2)

    def _offset(self, place: Place, strides: Mapping[For, int]) -> Integer:
        emit = self._emit
        offset: Integer = 0
        for level, stride in strides.items():
            distance = place.distances[level.loop, level.band]
            whole, rest = divmod(stride, level.step)
            moved = emit.scale(emit.divide(distance, level.step), stride) if rest else emit.scale(distance, whole)
            offset = emit.add(offset, moved)
        return offset

    def write_copy(self, pointer: str, place: Place, loops: LoopWriter) -> None:
        """Read the input in the order of its memory, a register tile at a time."""
        access, kernel = self._access, self._kernel
        source = place.buffers[access.tensor]
        assert isinstance(source, StridedPointer)
        lane_loop = kernel.vector_loop if kernel.vector_loop in access.loops else self._contiguous_loop()

        def copy(place: Place, _: list[Value]) -> list[Value]:
            tile = RegisterTile(place.starts, place.sizes, lane_loop, self._lanes)
            reading, writing = View.of(self._emit, tile, source, access), self.view(pointer, place, tile)
            cells = tile.cells(sorted(access.loops, key=self._stride, reverse=True))
            # One column of vectors at a time, so that a transposed block leaves the registers before the next.
            column = [0 if lane_loop is None else cell.offsets[lane_loop] for cell in cells]
            for _column, group in groupby(sorted(range(len(cells)), key=column.__getitem__), column.__getitem__):
                writing.store({cells[number]: reading.load(cells[number]) for number in group})
            return []

        levels = sorted(self._levels, key=lambda level: -self._stride(level.loop) * level.step)
        with self._emit.scope():
            replace(loops, hints=AS_WRITTEN).write(self._widened(levels, loops.extents), place, [], copy)

    def _stride(self, loop: int) -> int:
        return abs(self._access.flat.strides.get(loop, 1))

    def _contiguous_loop(self) -> int | None:
        contiguous = [level for level in self._levels if level.band is None and self._stride(level.loop) == 1]
        return max(contiguous, key=lambda level: level.span).loop if contiguous else None

    def _widened(self, levels: Sequence[For], extents: tuple[int, ...]) -> list[For]:
        """Take a vector's length of the contiguous loop at once, so that transposes stand in for gathers."""
        kernel, loop = self._kernel, self._contiguous_loop()
        lanes_follow = kernel.vector_loop is not None and kernel.vector_loop in self._access.loops
        vectors = 1
        for each in self._register_strides:
            vectors *= -(-kernel.sizes[each] // self._lanes) if each == kernel.vector_loop else kernel.sizes[each]
        too_large = vectors > (_MOST_VECTORS_TRANSPOSED if lanes_follow else 4 * _MOST_VECTORS_TRANSPOSED)
        if loop is None or kernel.sizes[loop] > 1 or too_large:
            return list(levels)
        if lanes_follow and kernel.vector_loop is not None and self._stride(kernel.vector_loop) == 1:
            return list(levels)
        inner = next(level for level in levels if (level.loop, level.band) == (loop, None))
        sizes = range(1, min(self._lanes, inner.span) + 1)
        step = max(size for size in sizes if inner.span == extents[loop] or inner.span % size == 0)
        return [level._replace(step=step) if level is inner else level for level in levels]
