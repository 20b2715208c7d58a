"""A register tile, cut into the vectors or scalars that hold it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from mlir_rl.compiler.emitter import Emitter, Integer, Value
from mlir_rl.ir.index import Index


class Cell(NamedTuple):
    offsets: tuple[int, ...]
    """For each loop, the distance from the tile's origin."""
    lanes: int = 1
    """How many lanes hold iterations of the vector loop."""
    width: int = 0
    """How many lanes there are; 0 for a scalar."""

    def moved(self, loop: int, offset: int) -> "Cell":
        return self._replace(offsets=(*self.offsets[:loop], offset, *self.offsets[loop + 1 :]))


def power_of_two_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


@dataclass(frozen=True)
class RegisterTile:
    origin: tuple[Integer, ...]
    sizes: tuple[int, ...]
    vector_loop: int | None
    lanes: int
    """Of a whole vector."""
    step: int = 0
    """If not 0, the vector loop's origin is a multiple of this, and no cell is longer."""

    def cells(self, loops: Sequence[int], around: Cell | None = None, width: int = 0) -> list[Cell]:
        """The cells along `loops`, in that order but with the vector loop innermost.

        A vector is the narrowest that holds its lanes, unless `width` is given. LLVM splits other widths than
        powers of two into scalars, so the rest is masked.
        """
        plain = [loop for loop in loops if loop != self.vector_loop and self.sizes[loop] > 1]
        cells = []
        for offsets in product(*(range(self.sizes[loop]) for loop in plain)):
            cell = around or Cell((0,) * len(self.sizes))
            for loop, offset in zip(plain, offsets, strict=True):
                cell = cell.moved(loop, offset)
            if self.vector_loop is None or self.vector_loop not in loops:
                cells.append(cell)
                continue
            size = self.sizes[self.vector_loop]
            for start in range(0, size, width or self.lanes):
                lanes = min(width or self.lanes, size - start)
                offsets = cell.moved(self.vector_loop, start).offsets
                cells.append(Cell(offsets, lanes, width or max(2, power_of_two_above(lanes))))
        return cells

    def scalar_index(self, emit: Emitter, index: Index, cell: Cell) -> Integer:
        """The value of `index` in the cell's first lane."""
        total = origin_offset(emit, index.strides, self.origin)
        for term, coefficient in index.digits:
            value = emit.divide(self.scalar_index(emit, term.inner, cell), term.divisor, term.modulus)
            total = emit.add(total, emit.scale(value, coefficient))
        return emit.add(total, index.offset + cell_offset(index.strides, cell))

    def vector_index(self, emit: Emitter, index: Index, cell: Cell, element: str) -> Value:
        """The value of `index` in every lane, as integers of type `element`."""

        def combine(op: str, left: Value, right: Value) -> Value:
            return left._replace(name=emit.op(f"arith.{op} {left.name}, {right.name} : {left.type}"))

        def splat(number: int) -> Value:
            return emit.vector_constant([number] * cell.width, element)

        varying = [(term, factor) for term, factor in index.digits if self.vector_loop in term.inner.loops]
        uniform = Index(tuple(term for term in index.terms if term not in varying), index.offset)
        first = Value(emit.integer(self.scalar_index(emit, uniform, cell)), "i64")
        if element != "i64":
            first = emit.convert("arith.trunci", first, element)
        step = 0 if self.vector_loop is None else index.strides.get(self.vector_loop, 0)
        steps = emit.vector_constant([lane * step for lane in range(cell.width)], element)
        total = combine("addi", emit.broadcast(first, cell.width), steps)
        for term, factor in varying:
            value = combine("divui", self.vector_index(emit, term.inner, cell, element), splat(term.divisor))
            if term.modulus:
                value = combine("remui", value, splat(term.modulus))
            total = combine("addi", total, combine("muli", value, splat(factor)))
        return total


def origin_offset(emit: Emitter, strides: Mapping[int, int], origin: Sequence[Integer]) -> Integer:
    total: Integer = 0
    for loop, stride in strides.items():
        total = emit.add(total, emit.scale(origin[loop], stride))
    return total


def cell_offset(strides: Mapping[int, int], cell: Cell) -> int:
    return sum(stride * cell.offsets[loop] for loop, stride in strides.items())
