"""Giving each tensor that a loop carries, or a branch yields, one buffer.

Upstream would allocate a new buffer in each iteration, and find out at run time which one to free.
"""

from mlir import ir

from mlir_rl.compiler.placeholders import create_copy
from mlir_rl.ir.aliasing import input_count
from mlir_rl.ir.bindings import body_of, create, defined_by, defining_op, users, walk

_BRANCHES = ("scf.if", "scf.index_switch")


def yield_into_fixed_buffers(kernel: ir.Operation) -> None:
    for op in reversed(walk(kernel)):  # inner ops first
        if op.name in _BRANCHES and len(op.results):
            _fix_branch(op)
        elif op.name == "scf.for":
            _copy_before(_terminator(op, 0), list(body_of(op).arguments)[1:])
        elif op.name == "scf.while" and _forwards_its_arguments(op):
            _copy_before(_terminator(op, 1), list(op.regions[1].blocks[0].arguments))


def _terminator(op: ir.Operation, region: int) -> ir.Operation:
    return op.regions[region].blocks[0].operations[-1].operation


def _forwards_its_arguments(loop: ir.Operation) -> bool:
    return list(_terminator(loop, 0).operands)[1:] == list(body_of(loop).arguments)


def _is_static_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType) and value.type.has_static_shape


def _fix_branch(op: ir.Operation) -> None:
    for number, result in enumerate(op.results):
        if _is_static_tensor(result) and _updated_by(result) is None:
            with ir.InsertionPoint(op):
                buffer = create("tensor.empty", result=result.type)
            for terminator in (_terminator(op, region) for region in range(len(op.regions))):
                with ir.InsertionPoint(terminator):
                    terminator.operands[number] = create_copy(terminator.operands[number], buffer).result


def _copy_before(terminator: ir.Operation, carried: list[ir.Value]) -> None:
    """A tensor that the loop updates in place needs no copy, which keeps a step of a scatter or a scan cheap."""
    pairs = enumerate(zip(terminator.operands, carried, strict=True))
    static = [(number, value, old) for number, (value, old) in pairs if _is_static_tensor(old)]
    copied = {number: value for number, value, old in static if _origin(value, terminator.block) != old}
    with ir.InsertionPoint(terminator):
        for number, value in copied.items():
            if not defined_by(value, "linalg.generic"):  # it may be another carried tensor, about to be overwritten
                copied[number] = create_copy(value, create("tensor.empty", result=value.type)).result
        for number, value in copied.items():
            terminator.operands[number] = create_copy(value, carried[number]).result


def _origin(tensor: ir.Value, block: ir.Block) -> ir.Value:
    """The tensor that ops of `block` have updated into this one."""
    while (op := defining_op(tensor)) is not None and op.block == block and (old := _updated_by(tensor)) is not None:
        tensor = old
    return tensor


def _updated_by(tensor: ir.Value) -> ir.Value | None:
    op = defining_op(tensor)
    if op is None:
        return None
    number = ir.OpResult(tensor).result_number
    if op.name in ("tensor.insert", "tensor.insert_slice"):
        return op.operands[1]
    if op.name == "linalg.generic":
        position = input_count(op) + number
        return op.operands[position] if users(body_of(op).arguments[position]) else None
    if op.name in ("scf.for", "scf.forall") or (op.name == "scf.while" and _forwards_its_arguments(op)):
        return op.operands[len(op.operands) - len(op.results) + number]
    if op.name in _BRANCHES:
        yields = [_terminator(op, region) for region in range(len(op.regions))]
        origins = {_origin(each.operands[number], each.block) for each in yields}
        return origins.pop() if len(origins) == 1 else None
    return None
