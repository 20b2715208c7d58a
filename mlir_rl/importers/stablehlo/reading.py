"""Reading StableHLO through jaxlib's bindings. This runs in the importer's process."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from mlir_rl.errors import ProgramError
from mlir_rl.importers.stablehlo.outline import COLLECTIVES, Collective, Function, Operation

SHARDED_REGION = "sdy.manual_computation"
_CONTROL_FLOW = ("while", "case", "if", "manual_computation", "named_computation")
_CALLEE_KEYS = ("callee", "decomposition")


def walk(root: Any) -> list[Any]:
    found = []

    def visit(op: Any) -> Any:
        found.append(op.operation)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def block_of(op: Any) -> Any:
    return op.regions[0].blocks[0]


def ops_of(block: Any) -> list[Any]:
    return [op.operation for op in block.operations]


def place(location: Any, origin: str) -> str:
    """The line in the text, or else the source line that the text gives for the op."""
    location = ir.Location.from_attr(location.attr)  # that of a diagnostic comes without its subclass
    while isinstance(location, ir.CallSiteLoc | ir.NameLoc):
        location = location.callee if isinstance(location, ir.CallSiteLoc) else location.child_loc
    if not isinstance(location, ir.FileLineColLoc):
        return origin
    file = origin if location.filename == "-" else f"{origin}: {location.filename}"
    return f"{file}:{location.start_line}:{location.start_col}"


def refusal(error: Any, origin: str) -> ProgramError:
    for diagnostic in error.error_diagnostics:
        return ProgramError(f"{place(diagnostic.location, origin)}: {diagnostic.message.strip()[:400]}")
    return ProgramError(f"{origin}: {error.message}")


def parse(text: str, origin: str) -> tuple[Any, dict[str, Any]]:
    """The module and its functions. A sole public function is renamed `main`."""
    try:
        module: Any = ir.Module.parse(text)
    except ir.MLIRError as error:
        raise refusal(error, origin) from None
    defined = [op for op in ops_of(module.body) if op.name == "func.func" and len(op.regions[0].blocks)]
    public = [op for op in defined if _is_public(op)] if len(defined) > 1 else defined
    if all(op.attributes["sym_name"].value != "main" for op in defined):
        if len(public) != 1:
            raise ProgramError(f"{origin}: it has no function @main")
        ir.SymbolTable.set_symbol_name(public[0], "main")
    return module, {op.attributes["sym_name"].value: op for op in defined}


def _is_public(function: Any) -> bool:
    return "sym_visibility" not in function.attributes or function.attributes["sym_visibility"].value == "public"


def value_names(function: Any) -> dict[Any, str]:
    names = {value: f"arg{number}" for number, value in enumerate(block_of(function).arguments)}
    for number, value in enumerate(value for op in walk(function) for value in op.results):
        names[value] = f"v{number}"
    return names


def outline_of(function: Any) -> Function:
    names, type_ = value_names(function), function.attributes["function_type"].value
    *ops, terminator = ops_of(block_of(function))
    return Function(
        function.attributes["sym_name"].value,
        tuple(map(str, type_.inputs)),
        tuple(map(str, type_.results)),
        tuple(_operation(op, names) for op in ops),
        tuple(names[value] for value in terminator.operands),
    )


def callee_of(op: Any) -> str | None:
    return next((op.attributes[key].value for key in _CALLEE_KEYS if key in op.attributes), None)


def is_collective(op: Any) -> bool:
    return op.name.partition(".")[2] in COLLECTIVES


def _operation(op: Any, names: dict[Any, str]) -> Operation:
    inner = walk(op)
    own = {value for each in inner for value in each.results}
    captured = (value for each in inner[1:] for value in each.operands if value not in own)
    read = [*op.operands, *dict.fromkeys(value for value in captured if value in names)]
    blocks = _blocks(op) if op.name.partition(".")[2] in _CONTROL_FLOW else ()
    return Operation(
        op.name,
        tuple(str(value.type) for value in op.operands),
        tuple(str(value.type) for value in op.results),
        tuple(names.get(value, "") for value in read),
        tuple(names[value] for value in op.results),
        callee_of(op),
        _collective(op) if is_collective(op) else None,
        tuple(_operation(each, names) for block in blocks for each in ops_of(block)[:-1]),
    )


def _blocks(op: Any) -> Iterator[Any]:
    return (block for region in op.regions for block in region.blocks)


def _collective(op: Any) -> Collective:
    groups = op.attributes["replica_groups" if "replica_groups" in op.attributes else "source_target_pairs"]
    listed = np.array(groups).tolist() if isinstance(groups, ir.DenseElementsAttr) and len(groups) else []
    size = sum(math.prod(result.type.shape) * _element_bytes(result.type.element_type) for result in op.results)
    # Groups of unequal sizes are padded with -1.
    return Collective(op.name.partition(".")[2], [[id_ for id_ in group if id_ >= 0] for group in listed], size)


def _element_bytes(element: Any) -> int:
    return 2 * _element_bytes(element.element_type) if isinstance(element, ir.ComplexType) else -(-element.width // 8)
