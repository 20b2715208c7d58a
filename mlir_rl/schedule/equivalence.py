"""Whether two orders of the same transformations lead to the same loop nests."""

from mlir_rl.ir.compute import Compute
from mlir_rl.ir.expr import Apply
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.state import State


def equivalent(first: State, second: State) -> bool:
    if first.pending != second.pending or first.nests.keys() != second.nests.keys():
        return False
    pairs = ((nest, second.nests[tag]) for tag, nest in first.nests.items())
    return all(one is other or _structure(one) == _structure(other) for one, other in pairs)


def _structure(nest: Nest) -> tuple[object, ...]:
    loops = (nest.tile, nest.outer_tile, nest.order, nest.registers, nest.vector_loop, nest.bands, nest.site)
    return loops, set(nest.packings), set(nest.prefetches), set(nest.fused), _numbered(nest.compute)


def _numbered(compute: Compute) -> tuple[object, ...]:
    """The computation with each operand given by its number, since ops compare by identity."""
    numbers = {node: number for number, node in enumerate(compute.nodes)}
    nodes = [
        (node.name, node.type, node.attributes, [numbers[each] for each in node.operands])
        if isinstance(node, Apply)
        else node
        for node in compute.nodes
    ]
    roots = [[numbers[root] for root in group] for group in (compute.starts, compute.updates, compute.results)]
    return compute.loops, compute.outputs, nodes, roots
