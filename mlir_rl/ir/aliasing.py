"""Which memrefs share memory, and which are written."""

from mlir import ir

from mlir_rl.ir.bindings import defining_op, is_linalg

_VIEWS = frozenset(
    f"memref.{name}"
    for name in ("subview", "collapse_shape", "expand_shape", "cast", "reinterpret_cast", "transpose", "view")
)
_READERS = frozenset(("memref.load", "memref.dim", "memref.dealloc", "affine.load", "func.return"))


def allocation_of(memref: ir.Value) -> ir.Value | str | None:
    """The function argument, allocation or global that `memref` is a view of; None if that is unknown."""
    while (op := defining_op(memref)) is not None and op.name in _VIEWS:
        memref = op.operands[0]
    if op is None:
        return memref if memref.owner.owner.operation.name == "func.func" else None
    if op.name == "memref.get_global":
        return op.attributes["name"].value
    return memref if op.name in ("memref.alloc", "memref.alloca") else None


def may_alias(first: ir.Value, second: ir.Value) -> bool:
    one, other = allocation_of(first), allocation_of(second)
    if one is None or other is None:
        return True
    return isinstance(one, str) == isinstance(other, str) and bool(one == other)


def input_count(generic: ir.Operation) -> int:
    return generic.attributes["operandSegmentSizes"][0]


def is_written(memref: ir.Value) -> bool:
    """Whether any op may write `memref`, directly or through a view."""
    for use in memref.uses:
        op = use.owner.operation
        if op.name in _VIEWS:
            written = is_written(op.result)
        elif is_linalg(op):
            written = use.operand_number >= input_count(op)
        elif op.name == "memref.copy":
            written = use.operand_number == 1
        elif op.name == "bufferization.to_tensor":
            written = "writable" in op.attributes
        else:
            written = op.name not in _READERS
        if written:
            return True
    return False
