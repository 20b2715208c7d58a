"""What some outputs of a linalg op become on a tile, from what they were."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from mlir_rl.ir.compute import COMBINERS
from mlir_rl.reference import floats, integers
from mlir_rl.reference.frame import Frame
from mlir_rl.reference.interval import Array, Dtype, Interval, select
from mlir_rl.reference.nodes import Node
from mlir_rl.reference.sums import FloatSum, IntegerSum, Rounding
from mlir_rl.reference.terms import Expansion, Factor, Term
from mlir_rl.reference.tiles import Formula, Tile, cut, fitting_sizes

_CACHED_ELEMENTS = 1 << 15
"""A body runs one op at a time, so its arrays should stay in the cache."""
_MULTIPLIED_ELEMENTS = 1 << 18
_FOLDED_ELEMENTS = 1 << 17


class Work(NamedTuple):
    frame: Frame
    op: Node
    operands: Sequence[Interval]
    reduced: list[int]
    """The loops that the outputs do not follow."""


class Sequential:
    """Any body, a point of the reduced loops at a time."""

    def __init__(self, work: Work, slots: Sequence[int]) -> None:
        """`slots` are the outputs' numbers among the operands."""
        block = work.op.blocks[0]
        self._work, self._slots = work, slots
        first = len(block.arguments) - len(block.terminator.operands)
        self._formula = Formula(work.op, [block.terminator.operands[slot - first] for slot in slots])
        self.needs_starts = bool(work.reduced) or any(slot in self._formula.operands for slot in slots)

    def tile_sizes(self, tile: Tile, kept: list[int]) -> dict[int, int]:
        return fitting_sizes(tile, [frozenset(kept)], kept, _CACHED_ELEMENTS)

    def on(self, tile: Tile, starts: list[Interval], _: dict[int, int]) -> list[Interval]:
        if not self._work.reduced:
            return self._step(tile, starts)
        *outer, inner = self._work.reduced
        most = max(1, _CACHED_ELEMENTS // starts[0].value.size)
        for line in cut(tile, dict.fromkeys(outer, 1)):
            left, ahead = line[inner], 1
            while left:
                # An argmax seldom changes, so try several points on the same values, up to the first change.
                points = left[:ahead]
                results = self._step([*line[:inner], points, *line[inner + 1 :]], starts)
                taken = _first_change(starts, results, inner, len(points))
                starts = [each.moved(partial(_column, inner, taken)).tidied() for each in results]
                left, ahead = left[taken + 1 :], min(most, 2 * taken + 1 + (taken + 1 == len(points)))
        return starts

    def _step(self, tile: Tile, carried: list[Interval]) -> list[Interval]:
        frame, _, operands, _ = self._work
        return self._formula.on(frame, operands, tile, dict(zip(self._slots, carried, strict=False)))


def _column(axis: int, position: int, array: Array) -> Array:
    return array.take([position], axis) if array.ndim and array.shape[axis] > 1 else array


def _first_change(before: list[Interval], after: list[Interval], axis: int, length: int) -> int:
    changed = np.arange(length) == length - 1
    for old, new in zip(before, after, strict=True) if length > 1 else ():
        bits = f"u{old.value.itemsize}"
        differs = (np.asarray(old.value).view(bits) != np.asarray(new.value).view(bits)) | (old.spread != new.spread)
        changed |= differs.any(tuple(each for each in range(differs.ndim) if each != axis)).reshape(-1)
    return int(changed.argmax())


class Sum:
    """One output that the body only adds to."""

    needs_starts = True

    def __init__(self, work: Work, expansion: Expansion, terms: list[Term]) -> None:
        self._work, self._expansion, self._terms = work, expansion, terms
        self._values = list(dict.fromkeys(each.value for term in terms for side in term.sides for each in side))
        self._formula = Formula(work.op, self._values)

    def tile_sizes(self, tile: Tile, kept: list[int]) -> dict[int, int]:
        reduced = frozenset(self._work.reduced)
        sides = [loops for term in self._terms for loops in term.loops]
        is_matmul = all(not loops.issuperset(kept) for loops in sides)
        # Long loops are cut first, since a thin matrix multiplies slowly.
        order = sorted(range(len(tile)), key=lambda loop: (loop in reduced, -len(tile[loop]) if is_matmul else loop))
        arrays = [*(loops | reduced for loops in sides), frozenset(kept)]
        return fitting_sizes(tile, arrays, order, _MULTIPLIED_ELEMENTS)

    def on(self, tile: Tile, starts: list[Interval], sizes: dict[int, int]) -> list[Interval]:
        (frame, op, operands, reduced), (start,), expansion = self._work, starts, self._expansion
        length = math.prod(len(tile[loop]) for loop in reduced) * expansion.additions
        rounding = Rounding(length, expansion.additions == 1, expansion.is_plain)
        total = FloatSum(start, rounding, frame.bounds_errors) if start.is_float else IntegerSum(start)
        for part in cut(tile, {loop: sizes[loop] for loop in reduced}):
            values = dict(zip(self._values, self._formula.on(frame, operands, part, {}), strict=True))
            for term in self._terms:
                left, right = (_product(side, values, start.value.dtype) for side in term.sides)
                left = left if term.sign > 0 else left._replace(value=-left.value)
                total.add(left, right, {loop: len(part[loop]) for loop in reduced}, len(tile))
        return [total.result()._replace(sources=frozenset([id(op)]))]


def _product(factors: Sequence[Factor], values: dict[int, Interval], dtype: Dtype) -> Interval:
    one, zero = Interval(np.ones((), dtype)), Interval(np.zeros((), dtype))
    uses: dict[str, Callable[[Interval], Interval]] = {
        "itself": lambda value: value,
        "reciprocal": partial(floats.RULES["arith.divf"], one),
        "if_true": lambda condition: select(condition, one, zero),
        "if_false": lambda condition: select(condition, zero, one),
    }
    multiply = floats.RULES["arith.mulf"] if one.is_float else integers.RULES["arith.muli"]
    return reduce(multiply, [uses[factor.use](values[factor.value]) for factor in factors] or [one])


class Fold:
    """One output that an associative op, such as a maximum, folds a term into."""

    needs_starts = True

    def __init__(self, work: Work, combiner: Node, term: Formula) -> None:
        self._work, self._combiner, self._term = work, combiner, term

    def tile_sizes(self, tile: Tile, _: list[int]) -> dict[int, int]:
        order = sorted(range(len(tile)), key=self._work.reduced.__contains__)
        return fitting_sizes(tile, [frozenset(order)], order, _FOLDED_ELEMENTS)

    def on(self, tile: Tile, starts: list[Interval], sizes: dict[int, int]) -> list[Interval]:
        (frame, _, operands, reduced), (total,), node = self._work, starts, self._combiner
        combine = partial(frame.rules[node.name], frame, node)
        for part in cut(tile, {loop: sizes[loop] for loop in reduced}):
            (term,) = self._term.on(frame, operands, part, {})
            terms = term.moved(partial(np.broadcast_to, shape=[len(each) for each in part]))
            total = combine(total, _folded(combine, terms, reduced))._replace(sources=total.sources | term.sources)
        if node.name != "arith.mulf":
            return [total]
        # In another order, products round that did not in this one.
        dtype, length = total.value.dtype, math.prod(len(tile[loop]) for loop in reduced)
        spread = total.spread + length * floats.epsilon(dtype) * np.abs(total.wide)
        return [floats.rounded(total.wide, spread, dtype, [total])]


def _folded(combine: Callable[[Interval, Interval], Interval], terms: Interval, axes: Sequence[int]) -> Interval:
    """Combine `terms` along `axes` in pairs. Each axis stays, with a length of 1."""

    def part(start: int, end: int) -> Interval:
        return terms.moved(lambda array: array[(slice(None),) * axis + (slice(start, end),)])

    for axis in axes:
        odd = []
        while (length := terms.value.shape[axis]) > 1:
            half = length // 2
            odd += [part(2 * half, length)] * (length % 2)
            terms = combine(part(0, half), part(half, 2 * half))
        terms = reduce(combine, odd, terms)
    return terms


def method_for(work: Work, slots: Sequence[int], whole: Tile) -> Sequential | Sum | Fold:
    """The quickest way to compute these outputs."""
    if not work.reduced or len(slots) > 1:
        return Sequential(work, slots)
    block, (slot,) = work.op.blocks[0], slots
    expansion = Expansion(work.op, slot, whole)
    if work.operands[slot].value.dtype.kind != "b" and (terms := expansion.terms()):
        return Sum(work, expansion, terms)
    yielded = block.terminator.operands[slot - len(block.arguments)]
    for node in (node for node in block.nodes if yielded in node.results and node.name in COMBINERS):
        others = [value for value in node.operands if value != block.arguments[slot]]
        if len(others) == 1 and slot not in (term := Formula(work.op, others)).operands:
            return Fold(work, node, term)
    return Sequential(work, slots)
