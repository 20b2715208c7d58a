"""Standing in for scheduled ops while upstream bufferizes the program around them.

A placeholder is a `linalg.generic` that only declares what a group of nests reads and writes. Once its operands
are memrefs, a call to the generated function takes its place.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir

from mlir_rl.ir.aliasing import input_count
from mlir_rl.ir.bindings import TAG, create, linalg_ops, segments, shape_and_element, tagged_ops, users
from mlir_rl.ir.expr import Tensor, accesses_in, postorder
from mlir_rl.ir.generic import outer_values
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.state import State
from mlir_rl.schedule.tree import LoopTree, loop_trees


@dataclass(frozen=True)
class Group:
    tree: LoopTree
    nests: list[Nest]
    """A scheduled nest, then those computed inside it, producers first."""
    operands: list[Tensor]
    """What each operand of the placeholder holds."""
    in_place: dict[Tensor, Tensor]
    """Inputs that are read from an output's buffer."""


def insert_placeholders(function: ir.Operation, state: State) -> dict[str, Group]:
    ops = tagged_ops(function)
    operations = state.program.operations
    values: dict[Tensor, ir.Value] = {}
    members, trees = _members(state), loop_trees(state)
    for tag, op in ops.items() if members else ():
        values.update(zip(operations[tag].operands, outer_values(op), strict=True))
    groups = {}
    for tag, nests in members.items():
        op = ops[tag]
        inits = operations[tag].operands[input_count(op) : len(op.operands)]
        outputs = [output.tensor for output in nests[0].compute.outputs]
        in_place = {init: outputs[n] for n, init in enumerate(inits) if _updates_in_place(nests, init, n)}
        made = {output.tensor for nest in nests for output in nest.compute.outputs}
        read = dict.fromkeys(tensor for nest in nests for tensor in nest.compute.read_tensors)
        inputs = [tensor for tensor in read if tensor not in made and tensor not in in_place]
        groups[tag] = Group(trees[tag], nests, inputs + outputs, {k: v for k, v in in_place.items() if k != v})

        top_level = op.parent.operation == function
        with ir.InsertionPoint(op):
            fresh = [len(op.results) and top_level and init not in in_place for init in inits]
            destinations = [
                create("tensor.empty", result=values[init].type) if is_fresh else values[init]
                for init, is_fresh in zip(inits, fresh, strict=True)
            ]
            is_read = [True] * len(inputs) + [init in in_place for init in inits]
            placeholder = _placeholder([values[tensor] for tensor in inputs], destinations, is_read)
        placeholder.attributes[TAG] = ir.StringAttr.get(tag)
        for tensor, old, new in zip(outputs, op.results, placeholder.results, strict=False):
            old.replace_all_uses_with(new)
            values[tensor] = new
        op.erase()
    for op in reversed(linalg_ops(function)):
        if len(op.results) and not any(users(result) for result in op.results):
            op.erase()
    return groups


def _members(state: State) -> dict[str, list[Nest]]:
    """The group of each scheduled op, in program order."""
    inside = defaultdict(list)
    for nest in state.producers_first([nest for nest in state.nests.values() if nest.site]):
        host = nest
        while host.site:
            host = state.nests[host.site.host]
        inside[host.tag].append(nest)
    groups = {}
    for tag, operation in state.program.operations.items():
        host_nest = state.nests.get(tag)
        if host_nest and not host_nest.site and not (host_nest.untouched and host_nest.compute is operation.compute):
            groups[tag] = [host_nest, *inside[tag]]
    return groups


def _updates_in_place(nests: Sequence[Nest], init: Tensor, number: int) -> bool:
    """Whether `init` is read, and only at an element of output `number` that has not been written yet."""
    compute, output = nests[0].compute, nests[0].compute.outputs[number]
    if init == output.tensor:
        return any(init in nest.compute.read_tensors for nest in nests)
    later = accesses_in(postorder((*compute.updates, *compute.results))) if compute.updates else ()
    elsewhere = [*later, *(access for nest in nests[1:] for access in nest.compute.reads)]
    reads = [access for access in compute.reads if access.tensor == init]
    return [access.indices for access in reads] == [output.indices] and all(a.tensor != init for a in elsewhere)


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
