"""Correcting the scalar ops that upstream chose, where they do not give what XLA does. No linalg op is added."""

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mlir_rl.importers.stablehlo.lowering.building import Values, create, scalar


def saturate(op: Any) -> Values:
    """A float beyond an integer's range gives the nearer end, and NaN gives 0. In arith, both are undefined."""
    (value,), type_ = op.operands, op.result.type
    is_signed = op.name == "arith.fptosi"
    low, high = (-(2 ** (type_.width - 1)), 2 ** (type_.width - 1)) if is_signed else (0, 2**type_.width)
    # Powers of two are exact in any float, or else round to infinity, which serves as well.
    floor, ceiling = scalar(float(low), value.type), scalar(float(high), value.type)
    is_small = arith.cmpf(arith.CmpFPredicate.OLE, value, floor)
    is_large = arith.cmpf(arith.CmpFPredicate.OGE, value, ceiling)
    is_outside = arith.ori(arith.cmpf(arith.CmpFPredicate.ULE, value, floor), is_large)
    inside = create(op.name, [arith.select(is_outside, scalar(0, value.type), value)], [type_]).result
    largest = scalar(high - 1 if is_signed else -1, type_)
    return [arith.select(is_large, largest, arith.select(is_small, scalar(low, type_), inside))]


def add_booleans(op: Any) -> Values | None:
    """The sum of two booleans is their disjunction, and does not wrap around."""
    return [arith.ori(*op.operands)] if str(op.result.type) == "i1" else None


def limit_index(op: Any) -> None:
    """An unsigned index of 2**63 or more would pass for a negative one, and be clamped to the wrong end."""
    (value,) = op.operands
    if isinstance(value.type, ir.IntegerType) and value.type.width == 64:
        op.operands[0] = arith.minui(value, scalar(2**63 - 1, value.type))
