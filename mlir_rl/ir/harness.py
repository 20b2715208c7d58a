"""Taking MLIR RL's self-timing harness, and other side effects, out of an entry function."""

from mlir import ir

from mlir_rl.errors import ProgramError
from mlir_rl.ir.bindings import body_of, create, defined_by, defining_op, integer, place, segments, walk
from mlir_rl.ir.shapes import update_function_type

_TIMERS = ("nanoTime", "rtclock")
_PRINTED = ("I64", "U64", "F16", "BF16", "F32", "F64", "Flops", "Newline", "String", "Open", "Close", "Comma")
_PRINTERS = tuple(f"print{kind}" for kind in _PRINTED)


def strip_harness(function: ir.Operation, origin: str) -> list[ir.Value]:
    """Remove timer calls, prints and assertions. Give what the function returns, less its timer."""
    returned = [value for value in body_of(function).operations[-1].operands if not _is_elapsed_time(value)]
    for op in walk(function):
        if op.name in ("cf.assert", "vector.print"):
            op.erase()
        elif op.name in ("func.call", "func.call_indirect", "llvm.call", "llvm.invoke"):
            _remove_call(op, origin)
    return returned


def return_printed(function: ir.Operation) -> None:
    """A driver, which takes and returns nothing, has the arrays and elements that it prints as its results."""
    block = body_of(function)
    terminator = block.operations[-1].operation
    if len(block.arguments) or len(terminator.operands):
        return
    results = []
    for op in [each.operation for each in block.operations]:
        if (value := _printed(op)) is not None:
            with ir.InsertionPoint(op), op.location:
                results.append(_snapshot(value) if isinstance(value.type, ir.MemRefType) else value)
    with ir.InsertionPoint(terminator), terminator.location:
        create("func.return", results)
    terminator.erase()
    update_function_type(function)


def _printed(op: ir.Operation) -> ir.Value | None:
    if not len(op.operands) or not (op.name == "vector.print" or (op.name == "func.call" and _is_printer(_callee(op)))):
        return None
    value = op.operands[0]
    while defined_by(value, "tensor.cast", "memref.cast", "vector.transfer_read"):
        value = value.owner.operands[0]
    is_array = isinstance(value.type, ir.RankedTensorType | ir.MemRefType)
    return value if is_array or defined_by(value, "tensor.extract", "memref.load") else None


def _snapshot(memref: ir.Value) -> ir.Value:
    """A copy, since the program may go on to change or free the original."""
    index, shape = ir.IndexType.get(), memref.type.shape
    sizes = [create("memref.dim", [memref, integer(dim, index)], index) for dim, size in enumerate(shape) if size < 0]
    copy = create("memref.alloc", sizes, ir.MemRefType.get(shape, memref.type.element_type), **segments(len(sizes), 0))
    create("memref.copy", [memref, copy])
    return copy


def _is_printer(name: str) -> bool:
    return name in _PRINTERS or name.startswith("printMemref")


def _callee(op: ir.Operation) -> str:
    return op.attributes["callee"].value if "callee" in op.attributes else "<indirect>"


def _remove_call(op: ir.Operation, origin: str) -> None:
    name = _callee(op)
    if name in _TIMERS:
        with ir.InsertionPoint(op):
            for result in op.results:
                result.replace_all_uses_with(_zero(result.type))
    elif len(op.results) or not _is_printer(name):
        cause = "that function is external, and has no body to inline"
        raise ProgramError(f"{place(op.location, origin)}: the call to @{name} is refused: {cause}")
    op.erase()


def _zero(type_: ir.Type) -> ir.Value:
    if isinstance(type_, ir.FloatType):
        return ir.Operation.create("arith.constant", [type_], attributes={"value": ir.FloatAttr.get(type_, 0)}).result
    return integer(0, type_)


def _is_elapsed_time(value: ir.Value) -> bool:
    op = defining_op(value)
    if op is None or op.name not in ("arith.subi", "arith.subf"):
        return False
    calls = [defining_op(operand) for operand in op.operands]
    return all(call is not None and call.name == "func.call" and _callee(call) in _TIMERS for call in calls)
