"""From an importer's linalg to a program whose weights travel beside it."""

from dataclasses import replace
from typing import Any

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from mlir_rl.importers.lowered import Lowered
from mlir_rl.ir.aliasing import input_count
from mlir_rl.ir.bindings import body_of, create, fresh_context, parse, run_passes, segments, users, walk
from mlir_rl.ir.convention import WEIGHT_NAME
from mlir_rl.ir.entry import isolate_entry
from mlir_rl.ir.harness import strip_harness
from mlir_rl.ir.program import Program
from mlir_rl.ir.weights import Example, example_arrays
from mlir_rl.runtime.paging import snapshot

_MOST_ELEMENTS_IN_TEXT = 16
_NUMPY_FLOATS = ("f16", "f32", "f64")
"""The bindings cannot hand out bf16 constants as arrays."""


def tidied(lowered: Lowered, name: str, origin: str, passes: str = "") -> Program:
    """`passes` run before the ops get tags, which keep equal ones apart."""
    with fresh_context():
        module = parse(lowered.code, origin)
        run_passes(module, passes)
        function = isolate_entry(module, "main", origin)
        strip_harness(function, origin)
        weights = _bind_weights(function, lowered.weights) | _lift_constants(function)
        for op in [op for op in walk(function) if op.name == "linalg.generic" and len(op.results) > 1]:
            _drop_unused_results(op)
        run_passes(module, "canonicalize")
        code = str(module)
    own = {name: each for name, each in weights.items() if not (lowered.borrowed and each.flags.c_contiguous)}
    stored = {**weights, **snapshot(own), **example_arrays(lowered.example and Example(*lowered.example))}
    return replace(Program.from_text(code, "main", origin), name=name, weight_source=stored)


def _weight(name: str, type_: ir.Type) -> ir.Value:
    attributes = {WEIGHT_NAME: ir.StringAttr.get(name), **segments(0, 0, 0)}
    return create("bufferization.alloc_tensor", result=type_, **attributes)


def _bind_weights(function: ir.Operation, values: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Replace the last arguments. Checks run on seeded weights, so integers, which may be indices, go in the text."""
    block, weights = body_of(function), {}
    for name, value in reversed(values.items()):
        argument = block.arguments[len(block.arguments) - 1]
        with ir.InsertionPoint.at_block_begin(block):
            if value.dtype.kind in "iu" or (value.size == 1 and value.dtype.kind != "b"):
                literal = ir.DenseElementsAttr.get(value.copy().view(f"i{value.itemsize}"), type=argument.type)
                argument.replace_all_uses_with(create("arith.constant", result=argument.type, value=literal))
            else:
                weights[name] = value
                argument.replace_all_uses_with(_weight(name, argument.type))
        block.erase_argument(argument.arg_number)
    type_ = ir.FunctionType.get(
        [each.type for each in block.arguments], function.attributes["function_type"].value.results
    )
    function.attributes["function_type"] = ir.TypeAttr.get(type_)
    return weights


def _lift_constants(function: ir.Operation) -> dict[str, NDArray[Any]]:
    weights: dict[str, NDArray[Any]] = {}
    for op in [op.operation for op in body_of(function).operations if op.operation.name == "arith.constant"]:
        literal = op.attributes["value"]
        is_array = isinstance(literal, ir.DenseFPElementsAttr) and not literal.is_splat
        if is_array and len(literal) > _MOST_ELEMENTS_IN_TEXT and str(op.result.type.element_type) in _NUMPY_FLOATS:
            name = f"constant{len(weights)}"
            weights[name] = np.array(literal)
            with ir.InsertionPoint(op):
                op.result.replace_all_uses_with(_weight(name, op.result.type))
            op.erase()
    return weights


def _drop_unused_results(generic: ir.Operation) -> None:
    """A maximum comes with its index, which keeps the reduction in order even when nothing reads it."""
    block, inputs = body_of(generic), input_count(generic)
    *body, terminator = (op.operation for op in block.operations)
    kept = [number for number, result in enumerate(generic.results) if users(result)]
    needed, live = {terminator.operands[number] for number in kept}, []
    for op in reversed(body):
        if not needed.isdisjoint(op.results):
            needed.update(operand for inner in walk(op) for operand in inner.operands)
            live.append(op)
    positions = [*range(inputs), *(inputs + number for number in kept)]
    dropped = [argument for argument in block.arguments if argument.arg_number not in positions]
    if not kept or not dropped or not needed.isdisjoint(dropped):
        return
    attributes = {name: generic.attributes[name] for name in generic.attributes} | segments(inputs, len(kept))
    attributes["indexing_maps"] = ir.ArrayAttr.get([attributes["indexing_maps"][position] for position in positions])
    types, operands = [generic.results[n].type for n in kept], [generic.operands[n] for n in positions]
    smaller = ir.Operation.create(
        "linalg.generic", types, operands, attributes, regions=1, ip=ir.InsertionPoint(generic)
    )
    new_block = smaller.regions[0].blocks.append(*(block.arguments[position].type for position in positions))
    for op in reversed(live):
        new_block.append(op)
    with ir.InsertionPoint(new_block):
        create("linalg.yield", [terminator.operands[number] for number in kept])
    for position, argument in zip(positions, new_block.arguments, strict=True):
        block.arguments[position].replace_all_uses_with(argument)
    for number, result in zip(kept, smaller.results, strict=True):
        generic.results[number].replace_all_uses_with(result)
    generic.erase()
