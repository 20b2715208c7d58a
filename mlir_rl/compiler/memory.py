"""Loading and storing the cells of a register tile, with the cheapest instructions that the strides allow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import mul
from typing import NamedTuple

from mlir_rl.compiler.cells import Cell, RegisterTile, cell_offset, origin_offset, power_of_two_above
from mlir_rl.compiler.emitter import Emitter, Integer, Value, type_text
from mlir_rl.ir.expr import Access, Tensor, element_bytes
from mlir_rl.ir.index import Index, is_aligned, weighted_sum

Strides = Mapping[Tensor, tuple[int, ...] | None]
"""Of each operand's buffer; None for one that is passed by value."""
# For each element type that memory holds as another: that type, and the ops to it and back.
_STORED_AS = {
    "bf16": ("i16", "arith.bitcast", "arith.bitcast"),
    "i1": ("i8", "arith.extui", "arith.trunci"),
    "index": ("i64", "arith.index_cast", "arith.index_cast"),
}
_LARGEST_SHUFFLED_STRIDE = 4
_FEWEST_TRANSPOSED = 3
CACHE_LINE = 64
_I32_LIMIT = 1 << 31
_NO_DIGITS = Index()


def stored_type(element: str) -> str:
    return _STORED_AS[element][0] if element in _STORED_AS else element


def advance(emit: Emitter, pointer: str, count: Integer, element: str) -> str:
    if count == 0:
        return pointer
    offset = emit.integer(count)
    return emit.op(f"llvm.getelementptr {pointer}[{offset}] : (!llvm.ptr, i64) -> !llvm.ptr, {stored_type(element)}")


def prefetch(emit: Emitter, pointer: str, level: int) -> None:
    """Into that level of cache."""
    hints = f"rw = 0 : i32, hint = {4 - level} : i32, cache = 1 : i32"
    emit.statement(f'"llvm.intr.prefetch"({pointer}) <{{{hints}}}> : (!llvm.ptr) -> ()')


class StridedPointer(NamedTuple):
    pointer: str
    strides: tuple[int, ...]
    """In elements, for each dimension of the tensor."""
    offset: int = 0

    def position(self, access: Access) -> Index:
        return weighted_sum([*zip(access.indices, self.strides, strict=True), (Index((), self.offset), 1)])

    def at(self, corner: Sequence[int]) -> "StridedPointer":
        return self._replace(offset=self.offset + sum(map(mul, corner, self.strides)))


@dataclass(frozen=True)
class View:
    """One operand as a register tile sees it."""

    emit: Emitter
    tile: RegisterTile
    element: str
    pointer: str
    """At the tile's origin, digits aside."""
    strides: Mapping[int, int]
    digits: Index = _NO_DIGITS
    reach: int = 0
    """No digit moves further than this."""
    padded: bool = False
    """Whether whole vectors may be loaded and stored, past their last lane."""

    @classmethod
    def of(cls, emit: Emitter, tile: RegisterTile, buffer: StridedPointer, access: Access) -> "View":
        position = buffer.position(access)
        offset = emit.add(origin_offset(emit, position.strides, tile.origin), position.offset)
        reach = sum(size * abs(stride) for size, stride in zip(access.tensor.shape, buffer.strides, strict=True))
        pointer = advance(emit, buffer.pointer, offset, access.type)
        return cls(emit, tile, access.type, pointer, position.strides, Index(position.digits), reach)

    def load(self, cell: Cell) -> Value:
        value = self._load(cell)
        if self.element in _STORED_AS:
            return self.emit.convert(_STORED_AS[self.element][2], value, self.element)
        return value

    def disguised(self) -> "View":
        """The same memory, through a pointer that LLVM takes for another. It then shares no load with this view."""
        pointer = self.emit.op(f'llvm.inline_asm "", "=r,0" {self.pointer} : (!llvm.ptr) -> !llvm.ptr')
        return replace(self, pointer=pointer)

    def prefetch(self, cells: Sequence[Cell]) -> None:
        """Once for each cache line in which a cell starts. An address outside the buffer does no harm."""
        size = element_bytes(self.element)
        for cell in {cell_offset(self.strides, cell) * size // CACHE_LINE: cell for cell in cells}.values():
            prefetch(self.emit, self._address(cell), level=1)

    def store(self, values: Mapping[Cell, Value]) -> None:
        emit = self.emit
        values = {cell: emit.broadcast(value, cell.width) for cell, value in values.items()}
        if self.element in _STORED_AS:
            stored, op, _ = _STORED_AS[self.element]
            values = {cell: emit.convert(op, value, stored) for cell, value in values.items()}
        for cell, value in values.items():
            stride = self._lane_stride(cell)
            if stride == 1 or not cell.width:
                self._store_run(value, self._address(cell), cell.lanes)
            elif (across := self._contiguous_loop()) is None:
                mask, pointers = emit.mask(cell.lanes, cell.width), self._pointers(cell)
                emit.statement(
                    f"llvm.intr.masked.scatter {value.name}, {pointers.name}, {mask.name} {self._alignment} : "
                    f"{value.type}, {mask.type} into {pointers.type}"
                )
            elif cell.offsets[across] % self.tile.lanes == 0:
                count = min(self.tile.lanes, self.tile.sizes[across] - cell.offsets[across])
                columns = [values[cell.moved(across, cell.offsets[across] + number)] for number in range(count)]
                for lane, row in enumerate(transpose(emit, columns, cell.lanes)):
                    self._store_run(row, self._address(cell, lane), count)

    @property
    def _alignment(self) -> str:
        return f"{{alignment = {element_bytes(self.element)} : i32}}"

    def _lane_stride(self, cell: Cell) -> int | None:
        """The distance between lanes; None where it varies."""
        loop = self.tile.vector_loop
        if not cell.width or loop is None:
            return 0
        if loop not in self.digits.loops:
            return self.strides.get(loop, 0)
        block = 0 if loop in self.strides or not self.tile.step else self.digits.block_along(loop)
        return 1 if is_aligned(block, self.tile.step, self.tile.lanes) else None

    def _contiguous_loop(self) -> int | None:
        """Another loop of the tile that runs along memory, so that a transpose can stand in for gathers."""
        if self.digits.terms:
            return None
        loops = (loop for loop, stride in self.strides.items() if stride == 1)
        return next((loop for loop in loops if self.tile.sizes[loop] >= _FEWEST_TRANSPOSED), None)

    def _address(self, cell: Cell, lane: int = 0) -> str:
        pointer = advance(self.emit, self.pointer, self.tile.scalar_index(self.emit, self.digits, cell), self.element)
        offset = cell_offset(self.strides, cell) + (lane and lane * (self._lane_stride(cell) or 0))
        return advance(self.emit, pointer, offset, self.element)

    def _pointers(self, cell: Cell) -> Value:
        emit, loop = self.emit, self.tile.vector_loop
        assert loop is not None
        stride = self.strides.get(loop, 0)
        element = "i32" if self.reach + abs(stride) * cell.width < _I32_LIMIT else "i64"
        offsets = emit.vector_constant([lane * stride for lane in range(cell.width)], element)
        # Digits that the lanes share move the base, which leaves the rest for LLVM to hoist out of inner loops.
        varying = tuple(term for term in self.digits.digits if loop in term[0].inner.loops)
        shared = Index(tuple(term for term in self.digits.terms if term not in varying))
        if varying:
            moving = self.tile.vector_index(emit, Index(varying), cell, element)
            offsets = offsets._replace(name=emit.op(f"arith.addi {offsets.name}, {moving.name} : {offsets.type}"))
        distance = emit.add(self.tile.scalar_index(emit, shared, cell), cell_offset(self.strides, cell))
        base = advance(emit, self.pointer, distance, self.element)
        name = emit.op(
            f"llvm.getelementptr {base}[{offsets.name}] : (!llvm.ptr, {offsets.type}) -> "
            f"{type_text('!llvm.ptr', cell.width)}, {stored_type(self.element)}"
        )
        return Value(name, "!llvm.ptr", cell.width)

    def _load(self, cell: Cell) -> Value:
        stride = self._lane_stride(cell)
        if stride == 0:
            return self._load_run(self._address(cell), 0, 0)
        if stride == 1:
            return self._load_run(self._address(cell), cell.lanes, cell.width)
        if stride is not None and 1 < stride <= _LARGEST_SHUFFLED_STRIDE:
            span = (cell.lanes - 1) * stride + 1
            run = self._load_run(self._address(cell), span, power_of_two_above(stride) * cell.width)
            return self.emit.shuffle(run, run, range(0, stride * cell.width, stride))
        if (across := self._contiguous_loop()) is None:
            return self._masked("gather", self._pointers(cell), cell.lanes, cell.width)
        column = cell.offsets[across] % self.tile.lanes
        first = cell.moved(across, cell.offsets[across] - column)
        count = min(self.tile.lanes, self.tile.sizes[across] - first.offsets[across])
        key = (self._address(first), stride, first, count)
        return self.emit.remembered(key, lambda: self._load_transposed(first, count))[column]

    def _load_transposed(self, first: Cell, count: int) -> list[Value]:
        width = power_of_two_above(max(2, count))
        rows = [self._load_run(self._address(first, lane), count, width) for lane in range(first.lanes)]
        return [resized(self.emit, column, first.width) for column in transpose(self.emit, rows, count)]

    def _load_run(self, pointer: str, lanes: int, width: int) -> Value:
        if lanes < width and not self.padded:
            return self._masked("load", Value(pointer, "!llvm.ptr"), lanes, width)
        stored = stored_type(self.element)
        alignment = f"{{alignment = {element_bytes(stored)}}}"
        name = self.emit.op(f"llvm.load {pointer} {alignment} : !llvm.ptr -> {type_text(stored, width)}")
        return Value(name, stored, width)

    def _masked(self, kind: str, where: Value, lanes: int, width: int) -> Value:
        emit, stored = self.emit, stored_type(self.element)
        mask, type_ = emit.mask(lanes, width), type_text(stored, width)
        zero = emit.constant(f"dense<{'0' if stored[0] == 'i' else '0.0'}> : {type_}")
        name = emit.op(
            f"llvm.intr.masked.{kind} {where.name}, {mask.name}, {zero} {self._alignment} : "
            f"({where.type}, {mask.type}, {type_}) -> {type_}"
        )
        return Value(name, stored, width)

    def _store_run(self, value: Value, pointer: str, lanes: int) -> None:
        if lanes < value.width and not self.padded:
            mask = self.emit.mask(lanes, value.width)
            self.emit.statement(
                f"llvm.intr.masked.store {value.name}, {pointer}, {mask.name} {self._alignment} : "
                f"{value.type}, {mask.type} into !llvm.ptr"
            )
        else:
            alignment = f"{{alignment = {element_bytes(value.element)}}}"
            self.emit.statement(f"llvm.store {value.name}, {pointer} {alignment} : {value.type}, !llvm.ptr")


def resized(emit: Emitter, value: Value, width: int) -> Value:
    """The first lanes of `value`, repeated if it has too few."""
    return value if value.width == width else emit.shuffle(value, value, [lane % value.width for lane in range(width)])


def transpose(emit: Emitter, rows: Sequence[Value], count: int) -> list[Value]:
    """The first `count` columns of `rows`, each in the narrowest vector that holds it.

    The matrix is laid end to end in vectors as wide as its longer side. Interleaving its two halves rotates the
    bits of every element's position by one, so doing that once for each bit of the row number transposes it.
    """
    height, length = power_of_two_above(max(2, len(rows))), power_of_two_above(max(2, count))
    width = max(height, length)
    vectors = [resized(emit, rows[min(number, len(rows) - 1)], length) for number in range(height)]
    while vectors[0].width < width:
        joined = range(2 * vectors[0].width)
        vectors = [emit.shuffle(a, b, joined) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    halves = [[start + lane // 2 + lane % 2 * width for lane in range(width)] for start in (0, width // 2)]
    for _ in range(height.bit_length() - 1):
        pairs = zip(vectors, vectors[len(vectors) // 2 :], strict=False)
        vectors = [emit.shuffle(a, b, lanes) for a, b in pairs for lanes in halves]
    places = (divmod(column * height, width) for column in range(count))
    return [
        vectors[vector] if height == width else emit.shuffle(vectors[vector], vectors[vector], range(at, at + height))
        for vector, at in places
    ]
