"""Small conveniences over the MLIR Python bindings."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mlir import ir
from mlir.dialects.transform import interpreter
from mlir.passmanager import PassManager

from mlir_rl.errors import ProgramError
from mlir_rl.ir.legacy import modernized, spelling_hint
from mlir_rl.ir.screening import Generated, place_in_text, screen
from mlir_rl.ir.size import check_text

TAG = "tag"
FUSED, COLD = "mlir_rl.fused", "mlir_rl.cold"
"""Attributes of an op and of a function, in blocks that are cut from a network."""
ANY_OP = "!transform.any_op"
_SIGN_ERROR = re.compile(r"must be .*signless.* '[^']*\b(\d+x)*[su]i\d")
_SIGNED_ARITHMETIC = re.compile(r"(linalg\.(?!broadcast|copy|fill|generic|map|transpose)\w+)[^(]*\([^)]*[x<][su]i\d")
_DIALECTS = ["arith", "bufferization", "func", "linalg", "llvm", "memref", "scf", "tensor"]
_USES_OF_A_CONTEXT = 256
_REUSED = threading.local()


def _new_context() -> ir.Context:
    context = ir.Context(load_on_create_dialects=_DIALECTS)
    context.enable_multithreading(False)  # its threads would not survive a vector environment's fork
    return context


@contextmanager
def fresh_context() -> Iterator[None]:
    """A context never frees its attributes and renames clashing resources, so none outlives its job."""
    with _new_context(), ir.Location.unknown():
        yield


@contextmanager
def reused_context() -> Iterator[None]:
    """For generated functions, which have no resources. A new context would take longer than a small one's passes."""
    if not getattr(_REUSED, "uses_left", 0):
        _REUSED.context, _REUSED.uses_left = _new_context(), _USES_OF_A_CONTEXT
    _REUSED.uses_left -= 1
    with _REUSED.context, ir.Location.unknown():
        yield


def parse(code: str, origin: str) -> ir.Module:
    """Parse and verify a user's text in the current context."""
    check_text(code, origin)
    if not isinstance(code, Generated):
        code = modernized(code.removeprefix("\ufeff"))
        screen(code, origin)
    try:
        return ir.Module.parse(code)
    except ir.MLIRError as error:
        raise ProgramError(_explained(error, code, origin)) from None


def _explained(error: ir.MLIRError, code: str, origin: str) -> str:
    """The parser's message, with the cure where a common cause shows."""
    for first in error.error_diagnostics[:1]:
        is_placed = first.location.is_a_file() and first.location.filename == "-"
        if _SIGN_ERROR.search(first.message):
            # The body of a named op has no place in the text.
            if not is_placed and (op := _SIGNED_ARITHMETIC.search(code)):
                origin = f"{place_in_text(code, op.start(), origin)}: {op[1]}"
            return f"{describe(error, origin)}; convert to signless integers with tensor.bitcast first"
        if is_placed:
            return describe(error, origin) + spelling_hint(code.split("\n")[first.location.start_line - 1])
    return describe(error, origin)


def describe(error: ir.MLIRError, origin: str) -> str:
    if not error.error_diagnostics:
        return f"{origin}: {error.message}"
    first = error.error_diagnostics[0]
    return f"{place(first.location, origin)}: {first.message.strip()}"


def place(location: ir.Location, origin: str) -> str:
    while location.is_a_callsite():
        location = location.callee
    if location.is_a_file():
        # An op may carry the place in the file that it was generated from.
        line = f"{location.start_line}:{location.start_col}"
        return f"{origin}:{line}" if location.filename == "-" else f"{origin} (from {location.filename}:{line})"
    return origin


def run_passes(root: ir.Module | ir.Operation, pipeline: str, verify: bool = True) -> None:
    manager = PassManager.parse(f"{root.operation.name}({pipeline})", root.context)
    manager.enable_verifier(verify)
    manager.run(root.operation)


def run_transform(payload: ir.Operation, body: str) -> None:
    """Run transform-dialect ops, in which `%root` is the payload."""
    script = ir.Module.parse(
        "module attributes {transform.with_named_sequence} {\n"
        "transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {\n"
        f"{body}\ntransform.yield\n}}\n}}",
        payload.context,
    )
    interpreter.apply_named_sequence(payload, script.body.operations[0], script)


def walk(root: Any) -> list[ir.Operation]:
    """`root` and all ops inside it, in program order."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op.operation)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def is_linalg(op: ir.Operation) -> bool:
    return op.name.startswith("linalg.") and op.name not in ("linalg.yield", "linalg.index")


def linalg_ops(root: Any) -> list[ir.Operation]:
    return [op for op in walk(root) if is_linalg(op)]


def tagged_ops(root: Any) -> dict[str, ir.Operation]:
    return {op.attributes[TAG].value: op for op in linalg_ops(root) if TAG in op.attributes}


def body_of(op: ir.Operation) -> ir.Block:
    return op.regions[0].blocks[0]


def defining_op(value: ir.Value) -> ir.Operation | None:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def defined_by(value: ir.Value, *names: str) -> bool:
    op = defining_op(value)
    return op is not None and op.name in names


def users(value: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for use in value.uses]


def create(name: str, operands: Sequence[ir.Value] = (), result: ir.Type | None = None, **attributes: Any) -> ir.Value:
    """Insert an op at the current insertion point, and give its result if it has one."""
    results = [] if result is None else [result]
    op = ir.Operation.create(name, results=results, operands=list(operands), attributes=attributes)
    return op.results[0] if results else None


def segments(*sizes: int) -> dict[str, ir.Attribute]:
    return {"operandSegmentSizes": ir.DenseI32ArrayAttr.get(list(sizes))}


def integer(value: int, type_: ir.Type) -> ir.Value:
    return create("arith.constant", result=type_, value=ir.IntegerAttr.get(type_, value))


def shape_and_element(type_: ir.Type) -> tuple[tuple[int, ...], ir.Type]:
    if isinstance(type_, ir.RankedTensorType | ir.MemRefType):
        return tuple(type_.shape), type_.element_type
    return (), type_


def has_static_strides(type_: ir.MemRefType) -> bool:
    strides, _ = type_.get_strides_and_offset()
    return ir.ShapedType.get_dynamic_stride_or_offset() not in strides
