"""Giving unscheduled code the same expansions of `arith` and `math` ops as generated code has."""

import math

from mlir import ir

from mlir_rl.compiler.arithmetic import expand
from mlir_rl.compiler.emitter import Emitter, Value
from mlir_rl.ir.bindings import body_of, create, walk


def expand_arithmetic(function: ir.Operation) -> None:
    for op in walk(function):
        if op.name == "math.sincos":
            with ir.InsertionPoint(op):
                for name, result in zip(("math.sin", "math.cos"), op.results, strict=True):
                    result.replace_all_uses_with(create(name, op.operands, result.type))
            op.erase()
    templates: dict[tuple[object, ...], ir.Module | None] = {}
    for op in walk(function):
        if op.name.startswith(("arith.", "math.")) and len(op.operands) and len(op.results) == 1:
            attributes = {name: str(op.attributes[name]) for name in op.attributes}
            key = (op.name, *(value.type for value in (*op.operands, op.result)), *attributes.items())
            if key not in templates:
                templates[key] = _template(op, attributes)
            if (template := templates[key]) is not None:
                _replace(op, body_of(template.body.operations[0]))


def _template(op: ir.Operation, attributes: dict[str, str]) -> ir.Module | None:
    """A function that does what `op` does, if that op needs expanding."""
    types = [value.type for value in (*op.operands, op.result)]
    emit = Emitter()
    *operands, like = (_value(emit.name(), type_) for type_ in types)
    shapes = list(map(str, types))
    arguments = ", ".join(f"{operand.name}: {shape}" for operand, shape in zip(operands, shapes, strict=False))
    flat = [each._replace(name=_reshaped(emit, each.name, shapes[n], each.type)) for n, each in enumerate(operands)]
    result = expand(emit, op.name, flat, like.element, attributes)
    if result is None:
        return None
    name = _reshaped(emit, result.name, result.type, shapes[-1])
    body = f"{emit.text()}\nreturn {name} : {shapes[-1]}"
    return ir.Module.parse(f"func.func @template({arguments}) -> {shapes[-1]} {{\n{body}\n}}")


def _reshaped(emit: Emitter, name: str, source: str, target: str) -> str:
    """Expansions work on vectors of one dimension."""
    return name if source == target else emit.op(f"vector.shape_cast {name} : {source} to {target}")


def _value(name: str, type_: ir.Type) -> Value:
    if isinstance(type_, ir.VectorType):
        return Value(name, str(type_.element_type), math.prod(type_.shape))
    return Value(name, str(type_))


def _replace(op: ir.Operation, template: ir.Block) -> None:
    values = dict(zip(template.arguments, op.operands, strict=True))
    *steps, terminator = template.operations
    point = ir.InsertionPoint(op)
    for step in steps:
        copy = step.operation.clone(point)
        for number, operand in enumerate(step.operands):
            copy.operands[number] = values[operand]
        values[step.result] = copy.result
    op.result.replace_all_uses_with(values[terminator.operands[0]])
    op.erase()
