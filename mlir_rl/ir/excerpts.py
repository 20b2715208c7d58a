"""Copying some of a program's ops out into programs of their own."""

from collections.abc import Sequence

from mlir import ir

from mlir_rl.ir.aliasing import input_count
from mlir_rl.ir.bindings import (
    TAG,
    create,
    defined_by,
    fresh_context,
    segments,
    shape_and_element,
    tagged_ops,
    users,
    walk,
)
from mlir_rl.ir.convention import reads_operand
from mlir_rl.ir.generic import outer_values
from mlir_rl.ir.program import Program
from mlir_rl.ir.screening import Generated


def excerpts(program: Program, groups: Sequence[Sequence[str]]) -> list[str]:
    """The text of each group of tags. Groups that compute the same have the same text."""
    with fresh_context():
        module = ir.Module.parse(program.kernel_code)
        ops = tagged_ops(module)
        constants = {
            value
            for tag, op in ops.items()
            for tensor, value in zip(program.operations[tag].operands, outer_values(op), strict=True)
            if tensor in program.constants
        }
        return [_excerpt([ops[tag] for tag in tags], constants) for tags in groups]


def _excerpt(ops: list[ir.Operation], constants: set[ir.Value]) -> str:
    module = ir.Module.create()
    name = {"sym_name": ir.StringAttr.get("main")}
    function = ir.Operation.create("func.func", attributes=name, regions=1, ip=ir.InsertionPoint(module.body))
    block = function.regions[0].blocks.append()
    copies: dict[ir.Value, ir.Value] = {}

    def stand_in(value: ir.Value) -> ir.Value:
        if defined_by(value, "arith.constant") and _is_uniform(value):
            return value.owner.operation.clone().result
        if value in constants and isinstance(value.type, ir.RankedTensorType):
            return create("bufferization.alloc_tensor", result=value.type, **segments(0, 0, 0))
        dense = ir.MemRefType.get(*shape_and_element(value.type)) if isinstance(value.type, ir.MemRefType) else None
        return block.add_argument(dense or value.type, function.location)

    with ir.InsertionPoint(block):
        for op in ops:
            for position, value in enumerate(outer_values(op)):
                is_output = input_count(op) <= position < len(op.operands)
                if is_output and len(op.results) and not reads_operand(op, position):
                    copies.setdefault(value, create("tensor.empty", result=value.type))
                elif value not in copies:
                    copies[value] = stand_in(value)
            copy = op.clone().operation
            del copy.attributes[TAG]
            for inner in walk(copy):
                for position, operand in enumerate(list(inner.operands)):
                    inner.operands[position] = copies.get(operand, operand)
            copies.update(zip(op.results, copy.results, strict=True))
        results = [copies[result] for op in ops for result in op.results if not users(copies[result])]
        create("func.return", results)
    type_ = ir.FunctionType.get([each.type for each in block.arguments], [each.type for each in results])
    function.attributes["function_type"] = ir.TypeAttr.get(type_)
    return Generated(module)


def _is_uniform(constant: ir.Value) -> bool:
    literal = constant.owner.attributes["value"]
    return not isinstance(constant.type, ir.ShapedType) or (
        isinstance(literal, ir.DenseElementsAttr) and literal.is_splat
    )
