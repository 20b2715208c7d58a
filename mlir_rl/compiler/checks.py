"""What can go wrong in each kind of op: the test for it, and the operands that make the op harmless."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from mlir import ir

from mlir_rl.compiler.ranges import Ranges, whole_range
from mlir_rl.ir.bindings import create
from mlir_rl.runtime.faults import BAD_INDEX, ZERO_DIVISOR

_UNSIGNED_DIVISIONS = ("arith.divui", "arith.remui", "arith.ceildivui", "index.divu", "index.remu", "index.ceildivu")
_SIGNED_DIVISIONS = (
    "arith.divsi",
    "arith.remsi",
    "arith.ceildivsi",
    "arith.floordivsi",
    "index.divs",
    "index.rems",
    "index.ceildivs",
    "index.floordivs",
)
_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")


class Check(NamedTuple):
    passed: ir.Value | None
    """None if the op cannot fail."""
    kind: int
    cause: str
    harmless: bool = True
    """Whether a view that the op gives stays inside its buffer even when the check fails."""


def check(op: ir.Operation, ranges: Ranges) -> Check | None:
    """Insert the test that `op` needs, if any, and change its operands so that it cannot trap."""
    return _CHECKS[op.name](op, ranges) if op.name in _CHECKS else None


def constant(number: int, type_: ir.Type) -> ir.Value:
    is_vector = isinstance(type_, ir.VectorType)
    element = type_.element_type if is_vector else type_
    scalar = ir.Attribute.parse(f"{float(number) if isinstance(element, ir.FloatType) else number} : {element}")
    return create(
        "arith.constant", result=type_, value=ir.DenseElementsAttr.get_splat(type_, scalar) if is_vector else scalar
    )


def compare(predicate: str, left: ir.Value, right: ir.Value | int) -> ir.Value:
    type_ = ir.IntegerType.get_signless(1)
    if isinstance(left.type, ir.VectorType):
        type_ = ir.VectorType.get(left.type.shape, type_)
    number = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), _PREDICATES.index(predicate))
    return create("arith.cmpi", [left, _like(left, right)], type_, predicate=number)


def select(condition: ir.Value, then: ir.Value, otherwise: ir.Value | int) -> ir.Value:
    return create("arith.select", [condition, then, _like(then, otherwise)], then.type)


def _like(value: ir.Value, other: ir.Value | int) -> ir.Value:
    return constant(other, value.type) if isinstance(other, int) else other


def _binary(name: str, left: ir.Value, right: ir.Value | int) -> ir.Value:
    return create(f"arith.{name}", [left, _like(left, right)], left.type)


def _all(conditions: Sequence[ir.Value]) -> ir.Value | None:
    if not conditions:
        return None
    total = reduce(lambda a, b: _binary("andi", a, b), conditions)
    if isinstance(total.type, ir.VectorType):
        ir.Context.current.get_dialect_descriptor("vector")  # loads the dialect
        boolean = total.type.element_type
        flat = create("vector.shape_cast", [total], ir.VectorType.get([math.prod(total.type.shape)], boolean))
        return create("vector.reduction", [flat], boolean, kind=ir.Attribute.parse("#vector.kind<and>"))
    return total


def _size(memref: ir.Value, dim: int) -> ir.Value:
    index, size = ir.IndexType.get(), memref.type.shape[dim]
    return constant(size, index) if size >= 0 else create("memref.dim", [memref, constant(dim, index)], index)


def _shape_text(memref: ir.Value) -> str:
    return f"[{', '.join(str(size) if size >= 0 else '?' for size in memref.type.shape)}]"


def _element(op: ir.Operation, ranges: Ranges) -> Check:
    position = 0 if op.name == "memref.load" else 1
    memref, *indices = list(op.operands)[position:]
    conditions = []
    for dim, index in enumerate(indices):
        if not ranges[index].within(0, memref.type.shape[dim] - 1):
            conditions.append(compare("ult", index, _size(memref, dim)))
            op.operands[position + 1 + dim] = select(conditions[-1], index, 0)
    return Check(_all(conditions), BAD_INDEX, f"an index is out of range for the shape {_shape_text(memref)}")


def _slice(op: ir.Operation, ranges: Ranges) -> Check:
    source, dynamic = op.operands[0], iter(range(1, len(op.operands)))
    # For each dimension, a number, and the position of the operand that takes its place if it is dynamic.
    offsets, sizes, strides = (
        [(each, next(dynamic) if each == ir.ShapedType.get_dynamic_size() else None) for each in op.attributes[name]]
        for name in ("static_offsets", "static_sizes", "static_strides")
    )
    conditions, harmless = [], True
    for dim, parts in enumerate(zip(offsets, sizes, strides, strict=True)):
        (offset, at), (size, _), (stride, _) = parts
        room = source.type.shape[dim] - ((size - 1) * stride + 1 if size else 0)
        if min(size, stride, source.type.shape[dim], room) < 0 or (at is None and not 0 <= offset <= room):
            values = [constant(each, ir.IndexType.get()) if at is None else op.operands[at] for each, at in parts]
            conditions.append(_fits(_size(source, dim), *values))
            harmless = False
        elif at is not None and not ranges[op.operands[at]].within(0, room):
            conditions.append(compare("ule", op.operands[at], room))
            op.operands[at] = select(conditions[-1], op.operands[at], 0)
    return Check(_all(conditions), BAD_INDEX, f"a slice is out of range for the shape {_shape_text(source)}", harmless)


def _fits(length: ir.Value, offset: ir.Value, size: ir.Value, stride: ir.Value) -> ir.Value:
    steps = _binary("subi", size, 1)
    # With both factors held to the length, their product cannot overflow.
    step = _binary("maxsi", _binary("minsi", stride, length), _binary("muli", length, -1))
    last = _binary("addi", offset, _binary("muli", steps, step))
    inside = _all([compare("ult", each, length) for each in (offset, steps, last)])
    return select(compare("eq", size, 0), compare("ule", offset, length), inside)


def _equal_sizes(op: ir.Operation, _: Ranges) -> Check | None:
    first, second = list(op.operands) + list(op.results)
    if not all(isinstance(each.type, ir.MemRefType) for each in (first, second)):
        return None
    sizes = enumerate(zip(first.type.shape, second.type.shape, strict=True))
    # A cast takes on the sizes that it does not state.
    dims = [dim for dim, (a, b) in sizes if (a < 0 <= b if len(op.results) else min(a, b) < 0)]
    passed = _all([compare("eq", _size(first, dim), _size(second, dim)) for dim in dims])
    return Check(passed, BAD_INDEX, f"a size does not match the shape {_shape_text(second)}", not dims)


def _allocation(op: ir.Operation, ranges: Ranges) -> Check:
    passed = _all([compare("sge", size, 0) for size in op.operands if ranges[size].low < 0])
    return Check(passed, BAD_INDEX, "a tensor has a negative size")


def _division(op: ir.Operation, ranges: Ranges) -> Check:
    dividend, divisor = op.operands
    conditions = [compare("ne", divisor, 0)] if ranges[divisor].holds(0) else []
    passed, least = _all(conditions), whole_range(dividend.type).low
    if op.name in _SIGNED_DIVISIONS and ranges[divisor].holds(-1) and ranges[dividend].holds(least):
        # The CPU traps on this quotient too. Dividing by 1 instead gives what wrapping would.
        conditions.append(_binary("ori", compare("ne", dividend, least), compare("ne", divisor, -1)))
    for condition in conditions:
        op.operands[1] = select(condition, op.operands[1], 1)
    return Check(passed, ZERO_DIVISOR, "an integer is divided by zero")


def _power(op: ir.Operation, ranges: Ranges) -> Check | None:
    base, exponent = op.operands
    if not ranges[base].holds(0) or ranges[exponent].low >= 0:
        return None
    defined = _binary("ori", compare("ne", base, 0), compare("sge", exponent, 0))
    op.operands[0] = select(defined, base, 1)
    return Check(_all([defined]), ZERO_DIVISOR, "zero is raised to a negative power")


_CHECKS: dict[str, Callable[[ir.Operation, Ranges], Check | None]] = {
    **dict.fromkeys(("memref.load", "memref.store"), _element),
    "memref.subview": _slice,
    **dict.fromkeys(("memref.copy", "memref.cast"), _equal_sizes),
    "memref.alloc": _allocation,
    **dict.fromkeys(_UNSIGNED_DIVISIONS + _SIGNED_DIVISIONS, _division),
    "math.ipowi": _power,
}
