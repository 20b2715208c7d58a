"""Taking out what only gives a module its structure: tuples, barriers, assertions, dead code, and some calls."""

from collections.abc import Iterator
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo as hlo

from mlir_rl.importers.stablehlo.lowering.building import Values, inline, is_used, producer
from mlir_rl.importers.stablehlo.reading import block_of, callee_of, ops_of, walk
from mlir_rl.importers.stablehlo.rewriting import custom_call, set_results

_SCALAR_BODIES = tuple(
    f"stablehlo.{name}" for name in ("reduce", "reduce_window", "scatter", "select_and_scatter", "sort", "map")
)
_RESHAPES = ("stablehlo.broadcast_in_dim", "stablehlo.reshape", "stablehlo.transpose")
_EFFECTS = ("custom_call", "call", "composite", "infeed", "outfeed", "send", "recv")


def in_scalar_body(op: Any) -> bool:
    return op.parent is not None and op.parent.name in _SCALAR_BODIES


def drop_dead_code(module: Any) -> None:
    """Also drop the `check.` calls of StableHLO's own tests, as a program's assertions are dropped."""
    for op in reversed(walk(module)):
        is_pure = not len(op.regions) and op.name.partition(".")[2] not in _EFFECTS
        is_check = (custom_call(op) or "").startswith("check.")
        if (is_check or (is_pure and len(op.results))) and not any(map(is_used, op.results)):
            op.erase()


def inline_call(op: Any, functions: dict[str, Any]) -> Values | None:
    """Upstream makes scalar ops of a reduction's body, but not of what it calls. And no call may pass a tuple."""
    has_tuple = any(isinstance(value.type, ir.TupleType) for value in (*op.operands, *op.results))
    if (has_tuple or in_scalar_body(op)) and (callee := functions.get(callee_of(op) or "")) is not None:
        return inline(block_of(callee), list(op.operands))
    return None


def pass_through(op: Any) -> Values | None:
    """What an op gives that computes nothing."""
    if op.name == "stablehlo.optimization_barrier":
        return list(op.operands)
    if op.name in _RESHAPES and in_scalar_body(op) and op.result.type == op.operands[0].type:
        return list(op.operands)
    if op.name == "stablehlo.get_tuple_element":
        source = producer(op.operands[0])
        if source is not None and source.name == "stablehlo.tuple":
            return [source.operands[op.attributes["index"].value]]
    return None


def flatten_signature(function: Any) -> None:
    """Make the function take and give the leaves of its tuples, in order."""
    block = block_of(function)
    terminator, arguments = ops_of(block)[-1], list(block.arguments)
    if not any(isinstance(value.type, ir.TupleType) for value in (*arguments, *terminator.operands)):
        return

    def assembled(type_: Any) -> Any:
        if not isinstance(type_, ir.TupleType):
            return block.add_argument(type_, function.location)
        return hlo.tuple([assembled(type_.get_type(number)) for number in range(type_.num_types)])

    with ir.InsertionPoint.at_block_begin(block):
        for argument in arguments:
            argument.replace_all_uses_with(assembled(argument.type))
    for _ in arguments:
        block.erase_argument(0)
    with ir.InsertionPoint(terminator):
        results = [leaf for value in terminator.operands for leaf in _leaves(value)]
    terminator.erase()
    set_results(function, results)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value.type, ir.TupleType):
        for number in range(value.type.num_types):
            yield from _leaves(hlo.get_tuple_element(value, number))
    else:
        yield value
