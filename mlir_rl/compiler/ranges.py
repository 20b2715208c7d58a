"""The least and greatest value of each integer in a function, as far as a single pass can tell."""

import operator
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from mlir import ir

from mlir_rl.ir.bindings import body_of, is_linalg


class Range(NamedTuple):
    """Both ends are included, and signed."""

    low: int
    high: int

    def within(self, low: int, high: int) -> bool:
        return low <= self.low and self.high <= high

    def holds(self, number: int) -> bool:
        return self.low <= number <= self.high


# The extremes of these lie at the ends of their operands' ranges.
_MONOTONIC: dict[str, Callable[..., int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.minsi": min,
    "arith.maxsi": max,
    **dict.fromkeys(("arith.index_cast", "arith.extsi", "arith.trunci"), int),
}
_QUOTIENTS = ("arith.divsi", "arith.divui", "arith.floordivsi")


def whole_range(type_: ir.Type) -> Range:
    element = type_.element_type if isinstance(type_, ir.VectorType) else type_
    half = 1 << ((element.width if isinstance(element, ir.IntegerType) else 64) - 1)
    return Range(-half, half - 1)


class Ranges:
    def __init__(self, ops: Sequence[ir.Operation]) -> None:
        """`ops` are in program order."""
        self._known: dict[ir.Value, Range] = {}
        for op in ops:
            if op.name == "scf.for" and "unsignedCmp" not in op.attributes:
                start, end = self[op.operands[0]], self[op.operands[1]]
                self._known[body_of(op).arguments[0]] = Range(start.low, max(start.low, end.high - 1))
            elif len(op.results) == 1 and isinstance(op.result.type, ir.IntegerType | ir.IndexType):
                found = self._range_of(op)
                if found and found.within(*whole_range(op.result.type)):  # otherwise it may wrap
                    self._known[op.result] = found

    def __getitem__(self, value: ir.Value) -> Range:
        return self._known.get(value) or whole_range(value.type)

    def _range_of(self, op: ir.Operation) -> Range | None:
        name, operands = op.name, [self[value] for value in op.operands]
        natural = [each for each in operands if each.low >= 0]
        if name == "arith.constant" and whole_range(op.result.type).high < 1 << 63:  # the bindings read no more bits
            value = int(op.attributes["value"].value)
            return Range(value, value)
        if name == "linalg.index":
            return _loop_range(op)
        if name in _MONOTONIC:
            return _hull([_MONOTONIC[name](*ends) for ends in product(*operands)])
        if name == "arith.select":
            return _hull([*operands[1], *operands[2]])
        if name in ("arith.extui", "arith.index_castui"):
            return natural[0] if natural else Range(0, 2 * whole_range(op.operands[0].type).high + 1)
        if name in ("arith.andi", "arith.minui") and natural:
            return Range(0, min(each.high for each in natural))
        if name in ("arith.remsi", "arith.remui") and operands[1].low > 0:
            most = operands[1].high - 1
            return Range(-most if name == "arith.remsi" and operands[0].low < 0 else 0, most)
        if name in _QUOTIENTS and len(natural) == 2 and operands[1].low > 0:
            return _hull([a // b for a, b in product(*operands)])
        return None


def _hull(numbers: Sequence[int]) -> Range:
    return Range(min(numbers), max(numbers))


def _loop_range(index: ir.Operation) -> Range | None:
    op = index.parent.operation
    if not is_linalg(op) or "indexing_maps" not in op.attributes:
        return None
    loop = ir.AffineDimExpr.get(index.attributes["dim"].value)
    for operand, map_ in zip(op.operands, op.attributes["indexing_maps"], strict=True):
        for dim, result in enumerate(map_.value.results):
            if result == loop and operand.type.shape[dim] > 0:
                return Range(0, operand.type.shape[dim] - 1)
    return None
