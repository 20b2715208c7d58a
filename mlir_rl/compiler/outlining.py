"""Cutting a long kernel into functions of a few loop nests each, since LLVM's time grows faster than a function."""

from collections.abc import Sequence

from mlir import ir

from mlir_rl.ir.bindings import body_of, create, defining_op, walk

_NESTS_IN_A_PART = 16
_NEST_OPS = ("memref.copy", "func.call")
# Each part repeats these for itself, so that it takes whole buffers, which are known not to overlap.
_REPEATED = frozenset(
    ["arith.constant"]
    + [f"memref.{name}" for name in ("view", "reinterpret_cast", "cast", "get_global", "extract_strided_metadata")]
)


def outline(module: ir.Module, kernel: ir.Operation) -> None:
    block = body_of(kernel)
    *ops, terminator = (op.operation for op in block.operations)
    if sum(map(_is_nest, ops)) <= 2 * _NESTS_IN_A_PART:
        return
    repeated = [op for op in ops if op.name in _REPEATED]
    ops = [op for op in ops if op.name not in _REPEATED]
    needs = [_needed_by(op, block) for op in ops]
    last_use = {value: number for number, (_, values) in enumerate(needs) for value in values}
    current: dict[ir.Value, ir.Value] = {}
    names: dict[str, str] = {}
    duplicates = []
    start = nests = busy_until = 0
    for number, op in enumerate(ops):
        nests += _is_nest(op)
        for result in op.results:
            if isinstance(result.type, ir.MemRefType):  # it may overlap any buffer, so it stays in its part
                busy_until = max(busy_until, last_use.get(result, 0))
        if number == len(ops) - 1 or (nests >= _NESTS_IN_A_PART and busy_until <= number):
            part = slice(start, number + 1)
            results = [value for each in ops[part] for value in each.results if last_use.get(value, 0) > number]
            function, arguments = _write_part(module, ops[part], needs[part], results)
            # The layers of a network often repeat, and equal parts are compiled once.
            name = names.setdefault(function.get_asm(use_local_scope=True, print_generic_op_form=True), f"part.{start}")
            if name == f"part.{start}":
                function.attributes["sym_name"] = ir.StringAttr.get(name)
            else:
                duplicates.append(function)  # later ops still use its values
            callee, operands = ir.FlatSymbolRefAttr.get(name), [current.get(value, value) for value in arguments]
            with ir.InsertionPoint(terminator):
                call = ir.Operation.create("func.call", [each.type for each in results], operands, {"callee": callee})
            current.update(zip(results, call.results, strict=True))
            start, nests = number + 1, 0
    for op in (*duplicates, *reversed(repeated)):
        op.erase()


def _is_nest(op: ir.Operation) -> bool:
    return len(op.regions) > 0 or op.name in _NEST_OPS


_Needs = tuple[list[ir.Value], list[ir.Value]]


def _needed_by(op: ir.Operation, block: ir.Block) -> _Needs:
    """The values of `block` that `op` needs: results of repeated ops, each after its own operands, and the others."""
    repeated: dict[ir.Value, None] = {}
    others: dict[ir.Value, None] = {}

    def visit(value: ir.Value) -> None:
        source = defining_op(value)
        if value in repeated or (value.owner if source is None else source.block) != block:
            return
        if source is None or source.name not in _REPEATED:
            others[value] = None
            return
        for operand in source.operands:
            visit(operand)
        repeated[value] = None

    for inner in walk(op):
        for operand in inner.operands:
            visit(operand)
    return list(repeated), list(others)


def _write_part(
    module: ir.Module, ops: Sequence[ir.Operation], needs: Sequence[_Needs], results: Sequence[ir.Value]
) -> tuple[ir.Operation, list[ir.Value]]:
    """Move `ops` into a new function, and give it with the values to call it with."""
    own = {value for op in ops for value in op.results}
    arguments = list(dict.fromkeys(value for _, others in needs for value in others if value not in own))
    types = [value.type for value in arguments]
    no_alias = [ir.Attribute.parse("{llvm.noalias}" if isinstance(each, ir.MemRefType) else "{}") for each in types]
    attributes = {
        "sym_name": ir.StringAttr.get("part"),
        "sym_visibility": ir.StringAttr.get("private"),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, [value.type for value in results])),
        "arg_attrs": ir.ArrayAttr.get(no_alias),
        "no_inline": ir.UnitAttr.get(),
    }
    function = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))
    body = function.regions[0].blocks.append(*types)
    inside = dict(zip(arguments, body.arguments, strict=True))
    for op, (repeated, _) in zip(ops, needs, strict=True):
        for value in repeated:
            if value not in inside:
                copy = value.owner.operation.clone(ir.InsertionPoint(body))
                _substitute(copy, inside)
                inside.update(zip(value.owner.operation.results, copy.results, strict=True))
        body.append(op)
        _substitute(op, inside)
    with ir.InsertionPoint(body):
        create("func.return", results)
    return function, arguments


def _substitute(op: ir.Operation, values: dict[ir.Value, ir.Value]) -> None:
    for inner in walk(op):
        for number, operand in enumerate(inner.operands):
            if operand in values:
                inner.operands[number] = values[operand]
