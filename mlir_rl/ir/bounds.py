"""Refusing what is sure to go wrong, whatever the inputs: an access out of range, a division by zero in an index."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from mlir import ir

from mlir_rl.errors import ProgramError
from mlir_rl.ir.aliasing import allocation_of
from mlir_rl.ir.bindings import body_of, defined_by, place, shape_and_element, users, walk
from mlir_rl.ir.generic import Generic, divides_negative
from mlir_rl.ir.index import Index
from mlir_rl.ir.shapes import CASTS

_MOST_POINTS = 1 << 20
_BAD_DIVISOR = re.compile(r"(mod|floordiv|ceildiv) (0|-\d+)")
# For each op, the operand that it indexes. Its indices, or else its offsets, sizes and strides, come last.
_ELEMENT_OPS = {"tensor.extract": 0, "memref.load": 0, "tensor.insert": 1, "memref.store": 1}
_SLICE_OPS = {"tensor.extract_slice": 0, "memref.subview": 0, "tensor.insert_slice": 1}


def access_refusal(generic: Generic) -> str | None:
    """Upstream's verifier tries only the first and the last iteration, and skips dimensions of size 0."""
    extents = [loop.extent for loop in generic.loops]
    arguments = body_of(generic.op).arguments
    for number, access in enumerate(generic.accesses):
        is_touched = 0 not in extents and (number >= generic.input_count or bool(users(arguments[number])))
        for dim, (index, size) in enumerate(zip(access.indices, access.tensor.shape, strict=True)):
            where = f"dimension {dim} of operand {number} ({access.tensor.type_text})"
            if index.loop is not None and size != extents[index.loop]:
                return f"{where} has size {size}, and loop d{index.loop} has {extents[index.loop]} iterations"
            if is_touched and (value := _value_outside(index, extents, size)) is not None:
                return f"the index {index} reaches {value}, which is out of range for {where}"
    return None


def _value_outside(index: Index, extents: Sequence[int], size: int) -> int | None:
    low, high = index.bounds(extents)
    if index.digits and (low < 0 or high >= size or divides_negative(index, extents)):
        # Terms that share a loop need not reach their extremes together, so these bounds prove no fault.
        values = _evaluate(index, _grid(sorted(index.loops), extents))
        low, high = int(np.min(values)), int(np.max(values))
    return low if low < 0 else high if high >= size else None


def _grid(loops: Sequence[int], extents: Sequence[int]) -> dict[int, Any]:
    """Every iteration of the loops, or where those are too many, the ones nearest their ends."""
    points, room = {}, _MOST_POINTS
    for done, loop in enumerate(sorted(loops, key=extents.__getitem__)):
        count = min(extents[loop], max(1, int(room ** (1 / (len(loops) - done)))))
        points[loop] = np.r_[: count // 2, extents[loop] - (count - count // 2) : extents[loop]]
        room //= count
    return dict(zip(points, np.ix_(*points.values()), strict=True))


def _evaluate(index: Index, loops: Mapping[int, Any]) -> Any:
    total = index.offset
    for term, coefficient in index.terms:
        if isinstance(term, int):
            value = loops[term]
        else:
            value = _evaluate(term.inner, loops) // term.divisor
            value = value % term.modulus if term.modulus else value
        total = total + coefficient * value
    return total


def check_divisors(function: ir.Operation, origin: str) -> None:
    """Upstream's passes abort on these, so this comes before any of them."""
    for op in walk(function):
        if op.name.startswith(("affine.", "linalg.")):
            for name in {"map", "condition", "indexing_maps", "lowerBoundMap", "upperBoundMap"} & set(op.attributes):
                if found := _BAD_DIVISOR.search(str(op.attributes[name])):
                    cause = f"an index has '{found[0]}'; its divisor must be above 0"
                    raise ProgramError(f"{place(op.location, origin)}: {op.name}: {cause}")


def check_constant_operands(function: ir.Operation, origin: str) -> None:
    """An index under a loop or a condition may never be used, so it is left to the kernel's own guards."""
    for op in walk(function)[1:]:
        for cause in chain(_shape_faults(op), _faults(op) if op.parent.operation == function else ()):
            raise ProgramError(f"{place(op.location, origin)}: {op.name}: {cause}")


def _shape_faults(op: ir.Operation) -> Iterator[str]:
    if op.name in CASTS:
        source, target = _uncast(op.operands[0]), op.result.type
        if source.has_static_shape and target.has_static_shape and source.shape != target.shape:
            yield f"its operand is a {source}, which is no {target}"
    elif op.name == "tensor.expand_shape":
        (sizes,) = _mixed(op, 1, "static_output_shape")
        if any(size not in (None, own) and own >= 0 for size, own in zip(sizes, op.result.type.shape, strict=True)):
            yield f"its output_shape is not that of {op.result.type}"


def _uncast(value: ir.Value) -> ir.Type:
    """The value's type, or the static one that it was cast from."""
    source = value
    while not source.type.has_static_shape and defined_by(source, *CASTS):
        source = source.owner.operands[0]
    return source.type if source.type.has_static_shape else value.type


def _faults(op: ir.Operation) -> Iterator[str]:
    name = op.name
    if name in _ELEMENT_OPS and not _may_be_discarded(op):
        indexed, *indices = list(op.operands)[_ELEMENT_OPS[name] :]
        yield from _outside(_uncast(indexed), [[_constant(index)] for index in indices])
    elif name in _SLICE_OPS:
        offsets, sizes, strides = _mixed(op, _SLICE_OPS[name] + 1, "static_offsets", "static_sizes", "static_strides")
        if any(size is not None and size < 0 for size in sizes):
            yield "a size is negative"
        if all(sizes):
            spans = zip(offsets, sizes, strides, strict=True)
            ends = [[at, at + (n - 1) * step] if at is not None and n and step else [at] for at, n, step in spans]
            yield from _outside(_uncast(op.operands[_SLICE_OPS[name]]), ends)
    elif name == "tensor.pad":
        low, high = _mixed(op, 1, "static_low", "static_high")
        yield from ("its padding is negative; crop with tensor.extract_slice" for n in low + high if (n or 0) < 0)
    elif name in ("tensor.empty", "memref.alloc", "memref.alloca"):
        yield from ("a size is negative" for size in op.operands if (_constant(size) or 0) < 0)
    elif name == "scf.for" and (step := _constant(op.operands[2])) is not None and step <= 0:
        yield f"its step is {step}, and must be above 0"
    elif name == "memref.reinterpret_cast" and isinstance(base := allocation_of(op.operands[0]), ir.Value):
        (offset,), sizes, strides = _mixed(op, 1, "static_offsets", "static_sizes", "static_strides")
        if offset is not None and all(sizes) and None not in strides and base.type.has_static_shape:
            reaches = [((size or 1) - 1) * (stride or 0) for size, stride in zip(sizes, strides, strict=True)]
            ends = [[offset + sum(pick(reach, 0) for reach in reaches) for pick in (min, max)]]
            if base.type.element_type == op.result.type.element_type:
                yield from _outside(ir.MemRefType.get([int(np.prod(base.type.shape))], base.type.element_type), ends)


def _outside(type_: ir.Type, indices: Sequence[Sequence[int | None]]) -> Iterator[str]:
    for dim, (values, size) in enumerate(zip(indices, shape_and_element(type_)[0], strict=True)):
        for value in values:
            if value is not None and (value < 0 or 0 <= size <= value):
                yield f"the index {value} is out of range for dimension {dim} of {type_}"


def _may_be_discarded(load: ir.Operation) -> bool:
    """A bad load does no harm when nothing uses it, or when it is the side that a select does not choose."""
    if not load.name.endswith(("extract", "load")):
        return False
    pending, seen = [load], {load}
    for op in pending:
        fresh = {user for result in op.results for user in users(result) if user.name.startswith(("arith.", "math."))}
        pending += fresh - seen
        seen |= fresh
    return not users(load.result) or any(op.name == "arith.select" for op in pending)


def _mixed(op: ir.Operation, first: int, *names: str) -> list[list[int | None]]:
    """The numbers in those attributes, with each dynamic one taken from the operands that start at `first`."""
    operands, dynamic = iter(list(op.operands)[first:]), ir.ShapedType.get_dynamic_size()
    return [[_constant(next(operands)) if n == dynamic else n for n in op.attributes[name]] for name in names]


def _constant(value: ir.Value) -> int | None:
    return value.owner.attributes["value"].value if defined_by(value, "arith.constant", "index.constant") else None
