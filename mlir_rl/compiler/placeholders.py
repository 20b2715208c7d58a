"""Standing in for scheduled ops while upstream bufferizes the program around them.

A placeholder is a `linalg.generic` that only declares what a group of nests reads and writes. Once its operands
are memrefs, a call to the generated function takes its place.
"""

from collections.abc import Callable, Mapping

from mlir import ir

from mlir_rl.compiler.groups import Group
from mlir_rl.ir.bindings import TAG, create, is_linalg, segments, shape_and_element, tagged_ops, users, walk
from mlir_rl.ir.expr import Tensor
from mlir_rl.ir.generic import outer_values
from mlir_rl.ir.program import Program
from mlir_rl.ir.views import VIEWS


def insert_placeholders(function: ir.Operation, program: Program, groups: Mapping[str, Group]) -> None:
    """Each takes its group's inputs and then its outputs."""
    ops, operations = tagged_ops(function), program.operations
    values: dict[Tensor, ir.Value] = {}
    for tag, op in ops.items() if groups else ():
        values.update(zip(operations[tag].operands, outer_values(op), strict=True))
    for result, view in program.views.items() if groups else ():
        values.update(zip(view.sources, values[result].owner.operands, strict=True))
    for tag, group in groups.items():
        op, operation, (inputs, outputs, in_place, _) = ops[tag], operations[tag], group.interface
        results = {store.tensor: result for store, result in zip(operation.stores, op.results, strict=False)}
        with ir.InsertionPoint(op):
            if results and op.parent.operation == function:
                destinations = [
                    values[read] if read else _empty(each) for each, read in zip(outputs, in_place, strict=True)
                ]
            else:
                destinations = [values[init] for init in operation.inits]
            is_read = [True] * len(inputs) + [read is not None for read in in_place]
            placeholder = _placeholder([values[tensor] for tensor in inputs], destinations, is_read)
        placeholder.attributes[TAG] = ir.StringAttr.get(tag)
        for tensor, new in zip(outputs, placeholder.results, strict=False):
            if tensor in results:
                results[tensor].replace_all_uses_with(new)
            values[tensor] = new
        del op.attributes[TAG]
        if not results:
            op.erase()
    # What gave a result in its old layout is unused only once all of its readers have gone.
    for op in reversed([op for op in walk(function) if is_linalg(op) or op.name in VIEWS]):
        if len(op.results) and not any(users(result) for result in op.results):
            op.erase()


def _empty(tensor: Tensor) -> ir.Value:
    return create("tensor.empty", result=ir.Type.parse(f"tensor<{tensor.type_text}>"))


def _placeholder(inputs: list[ir.Value], outputs: list[ir.Value], is_read: list[bool]) -> ir.Operation:
    # Each operand has loops of its own, so that bufferization assumes nothing about the order of accesses.
    ranks = [len(shape_and_element(value.type)[0]) for value in inputs + outputs]
    dims = iter(range(sum(ranks)))
    maps = [ir.AffineMap.get(sum(ranks), 0, [ir.AffineDimExpr.get(next(dims)) for _ in range(rank)]) for rank in ranks]

    def body(arguments: list[ir.Value]) -> list[ir.Value]:
        types = [argument.type for argument in arguments[len(inputs) :]]
        read = [argument for argument, used in zip(arguments, is_read, strict=True) if used]
        return list(ir.Operation.create("builtin.unrealized_conversion_cast", types, read).results)

    return create_generic(inputs, outputs, maps, body)


def create_copy(source: ir.Value, target: ir.Value) -> ir.Operation:
    maps = [ir.AffineMap.get_identity(source.type.rank)] * 2
    return create_generic([source], [target], maps, lambda arguments: arguments[:1])


def create_generic(
    inputs: list[ir.Value],
    outputs: list[ir.Value],
    maps: list[ir.AffineMap],
    body: Callable[[list[ir.Value]], list[ir.Value]],
) -> ir.Operation:
    """Insert a `linalg.generic` whose loops are all parallel."""
    attributes = {
        "indexing_maps": ir.ArrayAttr.get([ir.AffineMapAttr.get(map_) for map_ in maps]),
        "iterator_types": ir.ArrayAttr.get([ir.Attribute.parse("#linalg.iterator_type<parallel>")] * maps[0].n_dims),
        **segments(len(inputs), len(outputs)),
    }
    results = [value.type for value in outputs if isinstance(value.type, ir.RankedTensorType)]
    op = ir.Operation.create("linalg.generic", results, inputs + outputs, attributes, regions=1)
    block = op.regions[0].blocks.append(*(shape_and_element(value.type)[1] for value in inputs + outputs))
    with ir.InsertionPoint(block):
        create("linalg.yield", body(list(block.arguments)))
    return op.operation
