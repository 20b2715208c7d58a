"""Giving every tensor a buffer. Upstream decides which, once the program is in a form that it gets right."""

from itertools import islice

from mlir import ir

from mlir_rl.compiler.control_flow import yield_into_fixed_buffers
from mlir_rl.compiler.placeholders import create_generic
from mlir_rl.ir.aliasing import input_count
from mlir_rl.ir.bindings import (
    body_of,
    create,
    defined_by,
    defining_op,
    integer,
    is_linalg,
    run_passes,
    segments,
    users,
    walk,
)

_MATERIALIZE = "bufferization.materialize_in_destination"
_FILL_BODIES = ("linalg.yield", "arith.constant", "builtin.unrealized_conversion_cast")
_MOST_ANALYZED_USES = 32
_ONE_SHOT = (
    "eliminate-empty-tensors,"
    "one-shot-bufferize{allow-return-allocs-from-loops unknown-type-conversion=identity-layout-map}"
)


def bufferize(module: ir.Module, kernel: ir.Operation) -> None:
    # These fold what they visit, so they come before the insertions that put results in their own buffers.
    run_passes(kernel, "convert-elementwise-to-linalg,lower-affine,lift-cf-to-scf")
    for op in walk(kernel):
        if op.name == _MATERIALIZE:
            _rewrite_materialization(op, kernel)
        elif op.name == "bufferization.to_tensor" and "restrict" not in op.attributes:
            _read_from_copy(op)
        elif op.name == "tensor.bitcast":
            _bitcast_elements(op)
        elif op.name == "ub.poison" and isinstance(op.result.type, ir.RankedTensorType):
            with ir.InsertionPoint(op):
                op.result.replace_all_uses_with(create("tensor.empty", result=op.result.type))
            op.erase()
    yield_into_fixed_buffers(kernel)
    _unshare_fills(kernel)
    _shorten_analysis(kernel)
    run_passes(module, _ONE_SHOT)


def _rewrite_materialization(op: ir.Operation, kernel: ir.Operation) -> None:
    """Let a result be computed in its own buffer, in a way that upstream's analysis can follow.

    Given a `restrict` memref, upstream computes the result's first ancestor there, but does not count the final
    store as a write to that ancestor's buffer. Another result that descends from it is then overwritten.
    """
    source, destination = op.operands
    if len(op.results):  # as a value, the result is the source
        op.result.replace_all_uses_with(source)
        op.erase()
    elif "restrict" in op.attributes:
        del op.attributes["restrict"]
        is_private = defining_op(destination) is None and len(users(destination)) == 1
        if is_private and op.parent.operation == kernel:
            with ir.InsertionPoint.at_block_begin(body_of(kernel)):
                tensor = _to_tensor(destination, source.type)
            with ir.InsertionPoint(op):
                op.operands[0] = _insert_whole(source, tensor)


def _insert_whole(source: ir.Value, destination: ir.Value) -> ir.Value:
    shape = source.type.shape
    bounds = {"offsets": [0] * len(shape), "sizes": shape, "strides": [1] * len(shape)}
    attributes = {f"static_{name}": ir.DenseI64ArrayAttr.get(values) for name, values in bounds.items()}
    return create("tensor.insert_slice", [source, destination], source.type, **attributes, **segments(1, 1, 0, 0, 0))


def _to_tensor(memref: ir.Value, type_: ir.Type, writable: bool = True) -> ir.Value:
    flags = dict.fromkeys(["restrict", *["writable"] * writable], ir.UnitAttr.get())
    return create("bufferization.to_tensor", [memref], type_, **flags)


def _read_from_copy(op: ir.Operation) -> None:
    """Upstream takes only tensors whose memory nothing else touches."""
    (memref,) = op.operands
    with ir.InsertionPoint(op):
        index, shape = ir.IndexType.get(), memref.type.shape
        sizes = [
            create("memref.dim", [memref, integer(dim, index)], index) for dim, size in enumerate(shape) if size < 0
        ]
        dense = ir.MemRefType.get(shape, memref.type.element_type)
        copy = op.operands[0] = create("memref.alloc", sizes, dense, **segments(len(sizes), 0))
        create("memref.copy", [memref, copy])
    op.attributes["restrict"] = ir.UnitAttr.get()


def _bitcast_elements(op: ir.Operation) -> None:
    type_ = op.result.type

    def cast(arguments: list[ir.Value]) -> list[ir.Value]:
        # `arith` takes signless integers alone. The casts to and from those vanish in LLVM, which has no others.
        value = arguments[0]
        value = create("builtin.unrealized_conversion_cast", [value], _signless(value.type))
        value = create("arith.bitcast", [value], _signless(type_.element_type))
        return [create("builtin.unrealized_conversion_cast", [value], type_.element_type)]

    with ir.InsertionPoint(op):
        maps = [ir.AffineMap.get_identity(type_.rank)] * 2
        generic = create_generic([op.operands[0]], [create("tensor.empty", result=type_)], maps, cast)
    op.result.replace_all_uses_with(generic.result)
    op.erase()


def _signless(type_: ir.Type) -> ir.Type:
    return ir.IntegerType.get_signless(type_.width) if isinstance(type_, ir.IntegerType) else type_


def _unshare_fills(kernel: ir.Operation) -> None:
    """Repeat a fill for each op that starts from it, which costs less than the copy that upstream would make."""
    for fill in [op.operation for op in body_of(kernel).operations if _is_fill(op.operation)]:
        uses = [(use.owner.operation, use.operand_number) for use in fill.result.uses]
        starts = [(op, number) for op, number in uses if op.name == "linalg.generic" and number >= input_count(op)]
        if len(uses) < 2:
            continue
        for op, number in starts:
            with ir.InsertionPoint(op) as point:
                empty = create("tensor.empty", result=fill.result.type)
                copy = fill.clone(point).operation
            copy.operands[len(copy.operands) - 1] = empty
            op.operands[number] = copy.result
        if len(starts) == len(uses):
            fill.erase()


def _is_fill(op: ir.Operation) -> bool:
    if not is_linalg(op) or len(op.results) != 1 or len(body_of(op).operations) > 2:
        return False
    *inputs, output = op.operands
    body = body_of(op).operations[0].operation.name  # a placeholder's body is a cast
    reads_memory = any(isinstance(value.type, ir.ShapedType) for value in inputs)
    return body in _FILL_BODIES and not reads_memory and defined_by(output, "tensor.empty")


def _shorten_analysis(kernel: ir.Operation) -> None:
    """Upstream compares each use of a buffer with every other, so hide the uses that cannot conflict.

    A tensor that goes through a memref and back is a new one to the analysis, and no copy is made.
    """
    updates: dict[ir.Value, int] = {}
    """For a tensor with a buffer to itself, how many ops have updated that in a row."""
    for op in [each.operation for each in body_of(kernel).operations]:
        for number, result in enumerate(op.results):
            if not isinstance(result.type, ir.RankedTensorType) or not result.type.has_static_shape:
                continue
            if op.name == "linalg.generic":
                start = op.operands[input_count(op) + number]
                if start in updates and _has_one_use(start):
                    updates[result] = updates[start] + 1
                elif _is_read_only(start):  # the op works on a copy
                    updates[result] = 1
            elif op.name == "tensor.empty":
                updates[result] = 0
            uses = [(use.owner.operation, use.operand_number) for use in result.uses]
            reads = [(user, at) for user, at in uses if user.name == "linalg.generic" and at < input_count(user)]
            if len(reads) > _MOST_ANALYZED_USES and (
                _is_read_only(result) or (result in updates and len(reads) == len(uses))
            ):
                _hide(op, result, reads, writable=False)
            elif updates.get(result, 0) >= _MOST_ANALYZED_USES and len(uses) == 1:
                updates[_hide(op, result, uses, writable=True)] = 0


def _has_one_use(value: ir.Value) -> bool:
    return len(list(islice(value.uses, 2))) == 1


def _is_read_only(tensor: ir.Value) -> bool:
    return defined_by(tensor, "arith.constant", "bufferization.to_tensor") and "writable" not in tensor.owner.attributes


def _hide(op: ir.Operation, tensor: ir.Value, uses: list[tuple[ir.Operation, int]], writable: bool) -> ir.Value:
    """Give each of `uses` a tensor of its own on the same buffer, and return the last."""
    flags = {} if writable else {"read_only": ir.UnitAttr.get()}
    with ir.InsertionPoint.after(op):
        memref = create(
            "bufferization.to_buffer", [tensor], ir.MemRefType.get(tensor.type.shape, tensor.type.element_type), **flags
        )
        for user, number in uses:
            own = user.operands[number] = _to_tensor(memref, tensor.type, writable)
    return own
