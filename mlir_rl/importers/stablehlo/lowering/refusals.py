"""Refusing what stays out, in terms of the user's own ops and their places."""

from collections.abc import Iterator
from typing import Any

from jaxlib.mlir import ir

from mlir_rl.errors import ProgramError
from mlir_rl.importers.lowered import is_lowered
from mlir_rl.importers.stablehlo.lowering.sorting import TOP_K_CALLS
from mlir_rl.importers.stablehlo.lowering.structure import in_scalar_body
from mlir_rl.importers.stablehlo.reading import SHARDED_REGION, is_collective, place, walk
from mlir_rl.importers.stablehlo.rewriting import custom_call

_ELEMENTS = {"i1", "bf16", "f16", "f32", "f64", "index", *(f"{u}i{n}" for u in ("", "u") for n in (8, 16, 32, 64))}
_UNSUPPORTED = ("fft", "cholesky", "triangular_solve", "infeed", "outfeed", "send", "recv")
_MARK = "written as "


def mark_sources(module: Any) -> None:
    """Put each op's name in its location, which whatever is made from that op inherits."""
    for op in walk(module):
        name = f"@{op.attributes['sym_name'].value}" if op.name == "func.func" else op.name
        op.location = ir.Location.name(_MARK + name, op.location)


def refused(location: Any, origin: str, cause: str) -> ProgramError:
    return ProgramError(f"{place(location, origin)}: {_written_as(location)} {cause}")


def _written_as(location: Any) -> str:
    pending = [location]
    for each in pending:
        each = ir.Location.from_attr(each.attr)
        if isinstance(each, ir.NameLoc) and each.name_str.startswith(_MARK):
            return each.name_str.removeprefix(_MARK)
        if isinstance(each, ir.FusedLoc):
            pending += each.locations
        elif isinstance(each, ir.CallSiteLoc):
            pending.append(each.callee)
    return "an op"


def check_one_device(module: Any, origin: str) -> None:
    for op in sorted(walk(module), key=lambda op: not is_collective(op)):
        if is_collective(op) or op.name == SHARDED_REGION:
            raise refused(op.location, origin, "needs several devices; mlir-rl split keeps the compute of each")


def types_of(op: Any) -> Iterator[Any]:
    """Of the values that the op defines."""
    yield from (value.type for value in op.results)
    yield from (value.type for region in op.regions for block in region.blocks for value in block.arguments)


def is_dynamic(type_: Any) -> bool:
    return isinstance(type_, ir.ShapedType) and not type_.has_static_shape


def check_static(ops: list[Any], origin: str) -> None:
    for op in ops:
        for type_ in filter(is_dynamic, types_of(op)):
            raise refused(op.location, origin, f"has the dynamic shape {type_}; every size must follow from constants")


def check_supported(module: Any, origin: str) -> None:
    ops = walk(module)
    for op in ops:
        if op.name.removeprefix("stablehlo.") in _UNSUPPORTED or custom_call(op) not in (None, *TOP_K_CALLS):
            raise _not_lowered(op, origin)
    for op in ops:
        for type_ in types_of(op):
            element = type_.element_type if isinstance(type_, ir.ShapedType) else type_
            if str(element) not in _ELEMENTS:
                raise refused(op.location, origin, f"works on {element}, and that type is not supported")
        if in_scalar_body(op) and (len(op.regions) or any(result.type.rank for result in op.results)):
            raise refused(op.location, origin, f"is not supported inside {op.parent.name}, which takes scalar ops")
    check_static(ops, origin)


def check_lowered(module: Any, origin: str) -> None:
    for op in sorted(walk(module), key=lambda op: op.name.startswith("builtin.")):
        if not is_lowered(op.name):
            raise _not_lowered(op, origin)


def _not_lowered(op: Any, origin: str) -> ProgramError:
    target = custom_call(op)
    detail = f": @{target} is a routine outside the program" if target else ""
    return refused(op.location, origin, f"cannot be lowered to linalg{detail}")
