"""The ops and types that the compiler can lower. A program with any other is refused where it uses it."""

import math

from mlir import ir

from mlir_rl.errors import ProgramError
from mlir_rl.ir.bindings import ANY_OP, TAG, body_of, linalg_ops, place, run_transform, users, walk
from mlir_rl.ir.expr import element_bytes
from mlir_rl.ir.signless import signless
from mlir_rl.limits import Limits, how_to_raise
from mlir_rl.runtime.dtypes import DTYPES

_WHOLE_DIALECTS = ("arith.", "index.", "math.", "scf.")
_EXCEPTIONS = ("arith.scaling_extf", "arith.scaling_truncf")
_LISTED = {
    "affine": "apply delinearize_index for if linearize_index load max min parallel prefetch store vector_load "
    "vector_store yield",
    "bufferization": "alloc_tensor clone dealloc_tensor materialize_in_destination to_buffer to_tensor",
    "builtin": "unrealized_conversion_cast",
    "func": "func return",
    "linalg": "generic index yield",
    "llvm": "add and ashr fadd fcmp fdiv fmul fneg fpext fptosi fptoui fptrunc frem fsub icmp lshr mlir.constant "
    "mlir.undef mlir.zero mul or select sext shl sitofp sub trunc uitofp xor zext",
    "llvm.intr": "abs ceil copysign cos ctpop exp exp2 fabs floor fma fmuladd log log10 log2 maximum maxnum minimum "
    "minnum pow round sin smax smin sqrt trunc umax umin",
    "memref": "alloc alloca alloca_scope alloca_scope.return assume_alignment atomic_rmw atomic_yield cast "
    "collapse_shape copy dealloc dim distinct_objects expand_shape extract_strided_metadata generic_atomic_rmw "
    "get_global load prefetch rank reinterpret_cast reshape store subview transpose view",
    "tensor": "bitcast cast collapse_shape concat dim empty expand_shape extract extract_slice from_elements generate "
    "insert insert_slice pad parallel_insert_slice rank reshape splat yield",
    "ub": "poison",
    "vector": "bitcast broadcast compressstore constant_mask contract create_mask deinterleave expandload extract "
    "extract_strided_slice fma from_elements gather insert insert_strided_slice interleave load mask maskedload "
    "maskedstore outerproduct reduction scatter shape_cast shuffle step store to_elements transfer_read "
    "transfer_write transpose type_cast yield",
}
_OPS = frozenset(f"{dialect}.{name}" for dialect, names in _LISTED.items() for name in names.split())
_ON_UNRANKED = frozenset(f"{kind}.{name}" for kind in ("tensor", "memref") for name in ("cast", "dim", "rank"))
_ON_FLAT_VECTORS = frozenset(
    [
        *(f"vector.{name}" for name in ("load", "store", "maskedload", "maskedstore", "scatter")),
        *(f"math.{name}" for name in ("clampf", "isinf", "isnormal")),
        *("affine.vector_load", "affine.vector_store"),
    ]
)
_MASKABLE = ("vector.reduction", "vector.contract", "vector.outerproduct", "vector.yield")
_WIDEST_INTEGER = 128
_MOST_ELEMENTS = 1 << 56
_ELEMENT_NAMES = "bf16, f16, f32, f64, i1, index, or integers of 8, 16, 32 or 64 bits"


def check_types(op: ir.Operation, types: list[ir.Type], origin: str) -> None:
    for type_ in types:
        if cause := _type_refusal(type_):
            raise ProgramError(f"{place(op.location, origin)}: {op.name}: {type_} is not supported: {cause}")


def check_supported(function: ir.Operation, names: dict[str, str], origin: str) -> None:
    """An unsupported op that nothing depends on is erased. `names` are those of the linalg ops as written, by tag."""
    ops, types = walk(function), dict[ir.Type, str | None]()
    refusals = {number: cause for number, op in enumerate(ops) if (cause := _refusal(op, types))}
    if not refusals:
        return
    live = _live_ops(function)
    messages = {}
    for number, cause in refusals.items():
        op = ops[number]
        name = names.get(op.attributes[TAG].value, op.name) if op.name == "linalg.generic" else op.name
        messages[number] = f"{place(op.location, origin)}: {name}{cause}"
        if number in live:
            raise ProgramError(messages[number])
    doomed = {ops[number] for number in refusals}
    for op in ops:
        if op in doomed:
            doomed.update(user for result in op.results for user in users(result))
    for op in [op for op in reversed(ops) if op in doomed]:
        op.erase()
    if not linalg_ops(function):
        raise ProgramError(next(iter(messages.values())))


def keep_needed_globals(module: ir.Module, function: ir.Operation, origin: str) -> None:
    """Erase whatever else stands beside the function, such as a transform script or the strings that it printed."""
    needed = {op.attributes["name"].value for op in walk(function) if op.name == "memref.get_global"}
    for op in [each.operation for each in module.body.operations if each.operation != function]:
        if op.name != "memref.global" or op.attributes["sym_name"].value not in needed:
            op.erase()
        elif "initial_value" not in op.attributes:
            raise ProgramError(f"{place(op.location, origin)}: memref.global is external, and has no value")


def _live_ops(function: ir.Operation) -> set[int]:
    """The positions of the ops that survive upstream's removal of dead code."""
    scratch = ir.Module.create()
    copy = function.clone(ir.InsertionPoint(scratch.body)).operation
    for number, op in enumerate(walk(copy)):
        op.attributes["position"] = ir.StringAttr.get(str(number))
    run_transform(copy, f"transform.apply_dce to %root : {ANY_OP}")
    return {int(op.attributes["position"].value) for op in walk(copy)}


def _refusal(op: ir.Operation, known: dict[ir.Type, str | None]) -> str | None:
    """What follows the op's name in a message."""
    name = op.name
    types = [value.type for value in (*op.operands, *op.results)]
    for type_ in types:
        if type_ not in known:
            known[type_] = _type_refusal(type_)
        if known[type_] and not (name in _ON_UNRANKED and _is_unranked(type_)):
            return f": {type_} is not supported: {known[type_]}"
    if name not in _OPS and (name in _EXCEPTIONS or not name.startswith(_WHOLE_DIALECTS)):
        return " is not supported"
    if name == "builtin.unrealized_conversion_cast" and (len(types) != 2 or len(set(map(_signless, types))) > 1):
        return " may only add or remove the sign of an integer type"
    if (form := _unsupported_form(op, types)) is not None:
        return f" is not supported {form}"
    if name == "arith.constant" and isinstance(types[0], ir.RankedTensorType):
        size = math.prod(types[0].shape) * element_bytes(str(types[0].element_type))
        if size > 1 << 20 and size > (most := Limits.in_force().memory_gib) * 2**30:
            return f" is larger than the limit of {most:g} GiB; {how_to_raise('memory_gib')}"
    return None


def _unsupported_form(op: ir.Operation, types: list[ir.Type]) -> str | None:
    """The uses of a listed op that upstream does not lower."""
    name = op.name
    if name.startswith(("vector.", "affine.vector")) and any(map(_holds_booleans, types)):
        return "on arrays of i1"
    if name in _ON_FLAT_VECTORS and any(isinstance(each, ir.VectorType) and each.rank > 1 for each in types):
        return "on vectors of several dimensions"
    if name in ("vector.extract", "vector.insert"):
        rank = types[name == "vector.insert"].rank
        leading = list(op.attributes["static_position"])[: rank - 1]
        return "with a variable row" if ir.ShapedType.get_dynamic_size() in leading else None
    if name == "vector.mask" and body_of(op).operations[0].operation.name not in _MASKABLE:
        return "around this op; give the op its own mask"
    if name in ("memref.alloc", "memref.alloca") and not _is_row_major(types[-1]):
        return f"with a layout, as in {types[-1]}"
    if name == "ub.poison" and isinstance(types[0], ir.RankedTensorType | ir.MemRefType):
        return "for arrays; use tensor.empty"
    return "with branches between blocks" if any(len(region.blocks) > 1 for region in op.regions) else None


def _is_row_major(type_: ir.MemRefType) -> bool:
    return type_ == ir.MemRefType.get(type_.shape, type_.element_type)


def _type_refusal(type_: ir.Type) -> str | None:
    if isinstance(type_, ir.IntegerType):
        return None if 0 < type_.width <= _WIDEST_INTEGER else f"an integer has 1 to {_WIDEST_INTEGER} bits"
    if _is_unranked(type_):
        return "it has no rank; give every size"
    if not isinstance(type_, ir.ShapedType):
        return None if str(type_) in DTYPES else f"use {_ELEMENT_NAMES}"
    if isinstance(type_, ir.MemRefType) and isinstance(type_.element_type, ir.VectorType):
        return _type_refusal(type_.element_type)
    if str(type_.element_type) not in DTYPES:
        return f"its elements must be {_ELEMENT_NAMES}"
    if math.prod(max(size, 1) for size in type_.shape) > _MOST_ELEMENTS:
        return "it is too large to address"
    if isinstance(type_, ir.VectorType):
        return "it is scalable" if type_.scalable else None
    if isinstance(type_, ir.RankedTensorType):
        return None if type_.encoding is None else "it has an encoding, and only dense tensors are read"
    return "it has a memory space" if type_.memory_space is not None else _layout_refusal(type_)


def _layout_refusal(type_: ir.MemRefType) -> str | None:
    try:
        type_.get_strides_and_offset()
    except RuntimeError:
        return "its layout is not strided"
    return None


def _is_unranked(type_: ir.Type) -> bool:
    return isinstance(type_, ir.UnrankedTensorType | ir.UnrankedMemRefType)


def _holds_booleans(type_: ir.Type) -> bool:
    return isinstance(type_, ir.RankedTensorType | ir.MemRefType) and str(type_.element_type) == "i1"


def _signless(type_: ir.Type) -> str:
    return signless(f" {type_}")
