"""Taking MLIR RL's self-timing harness, and other side effects, out of an entry function."""

from mlir import ir

from mlir_rl.errors import ProgramError
from mlir_rl.ir.bindings import body_of, defining_op, integer, place, walk

_TIMERS = ("nanoTime", "rtclock")
_PRINTERS = ("printI64", "printU64", "printF32", "printF64", "printFlops", "printNewline", "printString")


def strip_harness(function: ir.Operation, origin: str) -> list[ir.Value]:
    """Remove timer calls, prints and assertions. Give what the function returns, less its timer."""
    returned = [value for value in body_of(function).operations[-1].operands if not _is_elapsed_time(value)]
    for op in walk(function):
        if op.name in ("cf.assert", "vector.print"):
            op.erase()
        elif op.name in ("func.call", "func.call_indirect", "llvm.call", "llvm.invoke"):
            _remove_call(op, origin)
    return returned


def _callee(op: ir.Operation) -> str:
    return op.attributes["callee"].value if "callee" in op.attributes else "<indirect>"


def _remove_call(op: ir.Operation, origin: str) -> None:
    name = _callee(op)
    if name in _TIMERS:
        with ir.InsertionPoint(op):
            for result in op.results:
                result.replace_all_uses_with(_zero(result.type))
    elif len(op.results) or not (name in _PRINTERS or name.startswith("printMemref")):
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
