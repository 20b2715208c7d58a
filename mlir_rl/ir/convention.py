"""Giving every program one calling convention: `@kernel`, which reads and fills buffers and returns nothing."""

from dataclasses import replace

from mlir import ir

from mlir_rl.errors import ProgramError
from mlir_rl.ir.aliasing import input_count, is_written
from mlir_rl.ir.bindings import (
    body_of,
    create,
    defined_by,
    defining_op,
    is_linalg,
    place,
    shape_and_element,
    users,
)
from mlir_rl.ir.harness import strip_harness
from mlir_rl.ir.signless import SIGN_CASTS
from mlir_rl.ir.support import check_types
from mlir_rl.runtime.dtypes import DTYPES
from mlir_rl.runtime.signature import Buffer, Signature

KERNEL = "kernel"
WEIGHT_NAME = "weight"
UNSET_TENSORS = ("tensor.empty", "bufferization.alloc_tensor")
_VIEWS = (
    *SIGN_CASTS,
    *(f"tensor.{name}" for name in ("expand_shape", "collapse_shape", "extract_slice", "cast", "reshape")),
)
_READERS = ("tensor.extract", "tensor.pad", "tensor.concat", "tensor.gather", "arith.", "math.")


def adopt_convention(function: ir.Operation, origin: str) -> Signature:
    """Rewrite `function`, whose linalg ops are all generic, to take the buffers of the signature returned."""
    sites = _unset_sites(function)
    returned = strip_harness(function, origin)
    block = body_of(function)
    terminator = block.operations[-1].operation
    arguments = list(block.arguments)
    _drop_unread_inits(block)
    weights = [op.result for op in block.operations if _is_weight(op.operation)]
    written = [value for value in arguments if isinstance(value.type, ir.MemRefType) and is_written(value)]
    seeds = [_seed_of(value, arguments, returned) for value in returned] + [arguments.index(v) for v in written]
    signature = Signature(
        tuple(_buffer(value, origin) for value in arguments),
        tuple(replace(_buffer(value, origin), name=_weight_name(value), site=sites[value]) for value in weights),
        tuple(_buffer(value, origin, seed) for value, seed in zip(returned + written, seeds, strict=True)),
    )
    if not signature.results:
        raise ProgramError(f"{origin}: the entry function returns nothing and writes no argument")

    memrefs = [
        block.add_argument(ir.MemRefType.get(buffer.shape, ir.Type.parse(buffer.element)), ir.Location.unknown())
        for buffer in signature.inputs + signature.results
    ]
    destinations = memrefs[len(signature.inputs) :]
    with ir.InsertionPoint(terminator):
        for value, destination, seed in zip(returned, destinations, seeds, strict=False):
            _store(value, destination, exclusive=seed is None)
        create("func.return")
    terminator.erase()
    in_place = {seed: destination for seed, destination in zip(seeds, destinations, strict=True) if seed is not None}
    with ir.InsertionPoint.at_block_begin(block):
        for position, value in enumerate(arguments + weights):
            source = in_place.get(position, memrefs[position])
            value.replace_all_uses_with(_load(source, value.type, writable=position in in_place))
    for value in weights:
        value.owner.erase()
    for position in reversed(range(len(arguments))):
        block.erase_argument(position)
    for name in ("arg_attrs", "res_attrs", "llvm.emit_c_interface"):
        if name in function.attributes:
            del function.attributes[name]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([m.type for m in memrefs], []))
    return signature


def _unset_sites(function: ir.Operation) -> dict[ir.Value, int]:
    """The position of each top-level op that makes a tensor without setting it."""
    return {op.result: site for site, op in enumerate(body_of(function).operations) if _is_unset(op.operation)}


def _weight_name(value: ir.Value) -> str | None:
    attributes = value.owner.attributes
    return attributes[WEIGHT_NAME].value if WEIGHT_NAME in attributes else None


def _buffer(value: ir.Value, origin: str, seed: int | None = None) -> Buffer:
    shape, element = shape_and_element(value.type)
    is_argument = defining_op(value) is None
    op = value.owner.owner.operation if is_argument else value.owner.operation
    check_types(op, [value.type], origin)
    origin = place(op.location, origin)
    if str(element) not in DTYPES:
        raise ProgramError(f"{origin}: {value.type} has no NumPy counterpart; use one of {', '.join(DTYPES)}")
    if is_argument and isinstance(value.type, ir.MemRefType) and value.type != ir.MemRefType.get(shape, element):
        raise ProgramError(f"{origin}: the argument {value.type} has a layout; pass a dense memref")
    return Buffer(shape, str(element), seed)


def reads_operand(generic: ir.Operation, position: int) -> bool:
    """Whether the operand's contents matter. Those of an output do when the op leaves some unwritten."""
    if users(body_of(generic).arguments[position]):
        return True
    if position < input_count(generic):
        return False
    shape, _ = shape_and_element(generic.operands[position].type)
    results = generic.attributes["indexing_maps"][position].value.results
    spanned = [result for result, size in zip(results, shape, strict=True) if size != 1]
    empty = any(0 in shape_and_element(operand.type)[0] for operand in generic.operands)
    distinct_loops = {result.position for result in spanned if isinstance(result, ir.AffineDimExpr)}
    return empty or len(distinct_loops) < len(spanned)


def _drop_unread_inits(block: ir.Block) -> None:
    """Give each op a fresh output where the old contents do not matter, so that it can write straight to a result."""
    for op in [op.operation for op in block.operations if is_linalg(op.operation)]:
        for position in range(input_count(op), len(op.operands)):
            type_ = op.operands[position].type
            if isinstance(type_, ir.RankedTensorType) and not reads_operand(op, position):
                with ir.InsertionPoint(op), op.location:
                    op.operands[position] = create("tensor.empty", result=type_)


def _is_unset(op: ir.Operation) -> bool:
    return op.name in UNSET_TENSORS and not len(op.operands)


def _is_weight(op: ir.Operation) -> bool:
    return _is_unset(op) and (_is_read(op.result) or (WEIGHT_NAME in op.attributes and bool(users(op.result))))


def _is_read(tensor: ir.Value) -> bool:
    for use in tensor.uses:
        op = use.owner.operation
        if is_linalg(op):
            read = reads_operand(op, use.operand_number)
        elif op.name in _VIEWS:
            read = _is_read(op.result)
        else:
            read = op.name.startswith(_READERS) or (op.name == "tensor.insert_slice" and use.operand_number == 0)
        if read:
            return True
    return False


def _seed_of(result: ir.Value, arguments: list[ir.Value], returned: list[ir.Value]) -> int | None:
    """The argument that `result` is accumulated into, when nothing else uses that argument."""
    if returned.count(result) > 1 or not defined_by(result, "linalg.generic"):
        return None
    op = result.owner.operation
    init = op.operands[input_count(op) + ir.OpResult(result).result_number]
    return arguments.index(init) if init in arguments and len(users(init)) == 1 else None


def _load(memref: ir.Value, type_: ir.Type, writable: bool) -> ir.Value:
    if isinstance(type_, ir.MemRefType):
        return memref
    if isinstance(type_, ir.RankedTensorType):
        return create("bufferization.to_tensor", [memref], type_, **_flags(restrict=True, writable=writable))
    return create("memref.load", [memref], type_)


def _flags(**flags: bool) -> dict[str, ir.Attribute]:
    return {name: ir.UnitAttr.get() for name, present in flags.items() if present}


def _store(value: ir.Value, destination: ir.Value, exclusive: bool) -> None:
    if isinstance(value.type, ir.RankedTensorType):
        flags = _flags(writable=True, restrict=exclusive)
        create("bufferization.materialize_in_destination", [value, destination], **flags)
    else:
        create("memref.copy" if isinstance(value.type, ir.MemRefType) else "memref.store", [value, destination])
