"""Adding up a long sum in blocks, as BLAS libraries do.

Each addition rounds to the size of the running total. A block starts from zero, so its total stays small.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir_rl.compiler.emitter import Integer, Value
from mlir_rl.compiler.place import Inner, LoopWriter, Place, Step
from mlir_rl.ir.compute import Compute
from mlir_rl.schedule.tree import For

_MOST_PLAIN_TERMS, _BLOCK_TERMS = 512, 256
_LEAST_BLOCK_TERMS = 32
"""A shorter block would not repay the addition that ends it."""

Add = Callable[[list[Value], list[Value]], list[Value]]


def is_blocked(compute: Compute, levels: Sequence[For]) -> bool:
    """`levels` are the loops through which the accumulators stay in registers."""
    is_sum = {(each.name, each.type) for each in compute.combiners or ()} == {("arith.addf", "f32")}
    terms = math.prod(loop.extent for loop in compute.loops if loop.reduction)
    return is_sum and terms > _MOST_PLAIN_TERMS and _terms(levels) >= _LEAST_BLOCK_TERMS


def sum_in_blocks(
    loops: LoopWriter, levels: Sequence[For], place: Place, zeros: list[Value], update: Inner, add: Add
) -> list[Value]:
    """The innermost level that spans more than a block is cut into blocks of about equal length."""
    counts = {number: round(_terms(levels[number:]) / _BLOCK_TERMS) for number in range(len(levels))}
    cut = max((number for number, count in counts.items() if count > 1), default=None)
    if cut is None:
        return loops.write(levels, place, zeros, update)
    steps = -(-levels[cut].trips // counts[cut])
    blocks = _BlockWriter(loops.emit, loops.extents, loops.hints, steps, zeros, add)

    def inside(place: Place, sums: list[Value]) -> list[Value]:
        return loops.write(levels[cut + 1 :], place, sums, update)

    def at_the_cut(place: Place, totals: list[Value]) -> list[Value]:
        return blocks.write([levels[cut]], place, totals, inside)

    return loops.write(levels[:cut], place, zeros, at_the_cut)


def _terms(levels: Sequence[For]) -> int:
    return math.prod(level.span if level.band is None else level.trips for level in levels)


@dataclass(frozen=True)
class _BlockWriter(LoopWriter):
    steps: int
    zeros: list[Value]
    add: Add

    def loop(self, start: Integer, end: Integer, step: int, carried: list[Value], body: Step) -> list[Value]:
        emit, plain = self.emit, super().loop

        def block(first: Integer, totals: list[Value]) -> list[Value]:
            if self.steps == 1:
                return self.add(totals, body(first, self.zeros))
            length = emit.minimum(emit.add(end, emit.scale(first, -1)), self.steps * step)
            # Counted from zero and known not to be empty, the loop needs neither a guard nor a second index.
            length = emit.arithmetic("maxsi", length, 1)
            sums = plain(0, length, step, self.zeros, lambda at, sums: body(emit.add(first, at), sums))
            return self.add(totals, sums)

        return plain(start, end, self.steps * step, carried, block)
