"""Flattening a sharded module, and copying blocks out of it. This runs in the importer's process."""

from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir

from mlir_rl.importers.stablehlo.reading import (
    SHARDED_REGION,
    block_of,
    callee_of,
    is_collective,
    ops_of,
    value_names,
    walk,
)

_HINTS = ("sdy.sharding_constraint", "sdy.reshard")
_RESHARDING_CALLS = ("Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape")


def drop_hints(module: Any) -> None:
    """Where a tensor is placed changes no result."""
    for op in walk(module):
        if op.name in _HINTS or custom_call(op) == "Sharding":
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()


def flatten(functions: dict[str, Any], callees_first: Sequence[str]) -> dict[str, str]:
    """Bring each device's compute, and the collectives in calls, to the top of `@main`.

    A value that is cut into shards, or joined from them, leaves as a further result and comes back as a further
    argument. Gives the name of each such argument, and of the value behind it.
    """
    main = functions["main"]
    block = block_of(main)
    distributed: set[str | None] = set()
    for name in callees_first:
        if any(_is_distributed(op) or callee_of(op) in distributed for op in walk(functions[name])):
            distributed.add(name)
    sources = {}

    def resharded(value: Any, type_: Any) -> Any:
        if value.type == type_:
            return value
        argument = block.add_argument(type_, main.location)
        sources[argument] = value
        return argument

    pending = ops_of(block)[::-1]
    while pending:
        op = pending.pop()
        if op.name == SHARDED_REGION or (op.name == "func.call" and callee_of(op) in distributed):
            body = block_of(op if op.name == SHARDED_REGION else functions[callee_of(op) or ""])
            values = {new: resharded(old, new.type) for old, new in zip(op.operands, body.arguments, strict=True)}
            *inner, terminator = ops_of(body)
            pending += [copy_op(each, values, ir.InsertionPoint(op)) for each in inner][::-1]
            results = [values.get(value, value) for value in terminator.operands]
        elif custom_call(op) in _RESHARDING_CALLS:
            results = list(op.operands)
        else:
            continue
        for old, new in zip(op.results, results, strict=True):
            new = resharded(new, old.type)
            old.replace_all_uses_with(new)
            sources.update({argument: new for argument, source in sources.items() if source == old})
        op.erase()
    terminator = ops_of(block)[-1]
    returned = list(terminator.operands)
    terminator.erase()
    set_results(main, [*returned, *sources.values()])
    names = value_names(main)
    return {names[argument]: names[source] for argument, source in sources.items()}


def extract(
    ops: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any], functions: dict[str, Any]
) -> tuple[str, list[str], list[str]]:
    """A module whose `@main` runs `ops`, and the types that it takes and gives."""
    module: Any = ir.Module.create()
    attributes: dict[str, Any] = {"sym_name": ir.StringAttr.get("main")}
    main: Any = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))
    block = main.regions[0].blocks.append(*(value.type for value in inputs))
    values = dict(zip(inputs, block.arguments, strict=True))
    reached = [copy_op(op, values, ir.InsertionPoint(block)) for op in ops]
    set_results(main, [values[value] for value in outputs])
    copied: set[str | None] = {None}
    for op in reached:
        for name in dict.fromkeys(callee_of(each) for each in walk(op)):
            if name not in copied and name in functions:
                copied.add(name)
                reached.append(functions[name].clone(ir.InsertionPoint(module.body)))
    return str(module), [str(value.type) for value in inputs], [str(value.type) for value in outputs]


def custom_call(op: Any) -> str | None:
    return op.attributes["call_target_name"].value if "call_target_name" in op.attributes else None


def _is_distributed(op: Any) -> bool:
    return op.name == SHARDED_REGION or is_collective(op) or custom_call(op) in _RESHARDING_CALLS


def copy_op(op: Any, values: dict[Any, Any], where: Any) -> Any:
    """Clone `op` to read through `values`, and add its results to those."""
    copy = op.clone(where).operation
    if "sdy.sharding" in copy.attributes:  # it names a mesh that stays behind
        del copy.attributes["sdy.sharding"]
    for inner in walk(copy):
        for position, operand in enumerate(list(inner.operands)):
            inner.operands[position] = values.get(operand, operand)
    values.update(zip(op.results, copy.results, strict=True))
    return copy


def set_results(function: Any, results: Sequence[Any]) -> None:
    block = block_of(function)
    ir.Operation.create("func.return", operands=list(results), ip=ir.InsertionPoint(block))
    type_ = ir.FunctionType.get([each.type for each in block.arguments], [each.type for each in results])
    function.attributes["function_type"] = ir.TypeAttr.get(type_)
    for name in ("arg_attrs", "res_attrs"):
        if name in function.attributes:
            del function.attributes[name]
