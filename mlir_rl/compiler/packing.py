"""The layout of a packed input, and the copy that fills it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from mlir_rl.compiler.cells import RegisterTile, power_of_two_above
from mlir_rl.compiler.emitter import Emitter, Integer, Value
from mlir_rl.compiler.memory import Buffer, View, advance
from mlir_rl.compiler.place import LoopWriter, Place
from mlir_rl.ir.expr import element_bytes
from mlir_rl.schedule.nest import Level, Nest, Packing

_MOST_VECTORS_TRANSPOSED = 8


class PackedLayout:
    """A dimension for each loop level that the input follows, then its register tile, padded to whole vectors."""

    def __init__(self, emit: Emitter, nest: Nest, packing: Packing, lanes: int) -> None:
        self._emit, self._nest, self._access, self._lanes = emit, nest, packing.access, lanes
        inside = (level for level in nest.levels() if level.band is None or level.band >= packing.level)
        self._levels = [level for level in inside if level.loop in packing.access.loops]
        self._register_strides: dict[int, int] = {}
        size = 1
        for loop in sorted(packing.access.loops, key=lambda loop: (loop != nest.vector_loop, self._stride(loop))):
            count = nest.registers[loop]
            if count > 1:
                self._register_strides[loop] = size
                unit = min(lanes, power_of_two_above(count)) if loop == nest.vector_loop else 1
                size *= -(-count // unit) * unit
        self._level_strides: dict[Level, int] = {}
        for level in reversed(self._levels):
            self._level_strides[level] = size
            size *= level.trips
        self.bytes = size * element_bytes(packing.access.type)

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
        padded = tile.vector_loop == self._nest.vector_loop
        return View(emit, tile, element, advance(emit, pointer, offset, element), strides, padded=padded)

    def write_copy(self, pointer: str, place: Place, loops: LoopWriter) -> None:
        """Read the input in the order of its memory, a register tile at a time."""
        access, nest = self._access, self._nest
        source = place.buffers[access.tensor]
        assert isinstance(source, Buffer)
        lane_loop = nest.vector_loop if nest.vector_loop in access.loops else self._contiguous_loop()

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
            replace(loops, keep_as_written=True).write(self._widened(levels), place, [], copy)

    def _stride(self, loop: int) -> int:
        return abs(self._access.flat.strides.get(loop, 1))

    def _contiguous_loop(self) -> int | None:
        contiguous = [level for level in self._levels if level.band is None and self._stride(level.loop) == 1]
        return max(contiguous, key=lambda level: level.span).loop if contiguous else None

    def _widened(self, levels: Sequence[Level]) -> list[Level]:
        """Take a vector's length of the contiguous loop at once, so that transposes stand in for gathers."""
        nest, loop = self._nest, self._contiguous_loop()
        lanes_follow = nest.vector_loop is not None and nest.vector_loop in self._access.loops
        vectors = 1
        for each in self._register_strides:
            vectors *= -(-nest.registers[each] // self._lanes) if each == nest.vector_loop else nest.registers[each]
        too_large = vectors > (_MOST_VECTORS_TRANSPOSED if lanes_follow else 4 * _MOST_VECTORS_TRANSPOSED)
        if loop is None or nest.registers[loop] > 1 or too_large:
            return list(levels)
        if lanes_follow and nest.vector_loop is not None and self._stride(nest.vector_loop) == 1:
            return list(levels)
        step = max(size for size in range(1, self._lanes + 1) if nest.fits(loop, size))
        return [level._replace(step=step) if (level.loop, level.band) == (loop, None) else level for level in levels]
