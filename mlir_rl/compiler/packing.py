"""The layout of a packed input, and the copy that fills it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from mlir_rl.compiler.cells import RegisterTile, power_of_two_above
from mlir_rl.compiler.emitter import Emitter, Integer, Value
from mlir_rl.compiler.memory import StridedPointer, View, advance
from mlir_rl.compiler.place import LoopWriter, Place
from mlir_rl.ir.expr import Access, element_bytes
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
        self._level_strides: dict[For, int] = {}
        for level in reversed(self._levels):
            self._level_strides[level] = size
            size *= level.trips
        self.bytes = size * element_bytes(access.type)

    def view(self, pointer: str, place: Place, tile: RegisterTile) -> View:
        emit, element = self._emit, self._access.type
        offset: Integer = 0
        for level, stride in self._level_strides.items():
            distance = place.distances[level.loop, level.band]
            whole, rest = divmod(stride, level.step)
            moved = emit.scale(emit.divide(distance, level.step), stride) if rest else emit.scale(distance, whole)
            offset = emit.add(offset, moved)
        # The copy may take several steps at once of a loop that the register tile does not span.
        strides = {level.loop: stride for level, stride in self._level_strides.items() if level.band is None}
        strides |= self._register_strides
        padded = tile.vector_loop == self._kernel.vector_loop
        return View(emit, tile, element, advance(emit, pointer, offset, element), strides, padded=padded)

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
            replace(loops, keep_as_written=True).write(self._widened(levels, loops.extents), place, [], copy)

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
