"""How long a scheduled program might take. This only decides what is worth measuring, and is never reported."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from mlir_rl.cost.instructions import instruction_cycles
from mlir_rl.cost.traffic import Traffic, traffic
from mlir_rl.ir.expr import Access, Tensor
from mlir_rl.machine import Machine, Target
from mlir_rl.schedule.state import State
from mlir_rl.schedule.tree import Copy, For, LoopTree, Prefetch, loop_trees

_CYCLES_PER_BYTE = (0.0, 1 / 40, 1 / 16, 1 / 8)
"""From L1, L2, L3 and memory."""
_FORK_CYCLES = 3000
_COLD_CYCLES_PER_BYTE = (1 / 6, 1 / 12)
"""What arithmetic does not hide: without a prefetch of the next panel, and with one."""


class Flow(NamedTuple):
    """One access, over all runs of its tree."""

    access: Access
    moved: Traffic
    runs: float
    refetch_cycles: float


class TreeCost(NamedTuple):
    tree: LoopTree
    flows: tuple[Flow, ...]
    core: float
    memory: float
    share: float
    """Of those cycles, for the busiest thread."""
    fixed: float
    """For starting threads, and for weights that come from memory."""
    forks: bool


def estimated_cycles(state: State, target: Target) -> float:
    return 1 + sum(math.hypot(cost.core, cost.memory) * cost.share + cost.fixed for cost in tree_costs(state, target))


def tree_costs(state: State, target: Target) -> Iterator[TreeCost]:
    (machine, threads), trees = target, loop_trees(state)
    in_tiles = {output.tensor: tree for tree in trees.values() if tree.confined for output in tree.compute.outputs}
    costs = [(tree, *cycles_and_flows(tree, machine)) for tree in trees.values() if not tree.once]
    whole = {flow.access.tensor for _, _, flows in costs for flow in flows} - in_tiles.keys()
    far = _cycles_per_byte(sum(tensor.bytes for tensor in whole), machine)
    fetched: set[tuple[str, Tensor]] = set()
    for tree, core, flows in costs:
        outermost = tree
        while outermost.site and outermost.confined:
            outermost = trees[outermost.site.host]
        near = _cycles_per_byte(2 * sum(flow.moved.touched for flow in flows), machine) if tree.confined else far
        memory = 0.0
        for flow in flows:
            touched = flow.moved.touched * flow.runs
            if flow.access.tensor in in_tiles:
                memory += touched * _cycles_per_byte(3 * _tile_bytes(in_tiles, flow.access.tensor), machine)
            else:
                first = 0 if (outermost.tag, flow.access.tensor) in fetched else min(touched, flow.access.tensor.bytes)
                memory += (first * far + (touched - first) * min(near, far)) * flow.moved.scatter
                fetched.add((outermost.tag, flow.access.tensor))
            memory += flow.refetch_cycles
        share, fixed = 1.0, 0.0
        if shared := [level for level in outermost.loops if level.parallel]:
            tiles = math.prod(level.span / level.step for level in shared)
            share, fixed = -(-math.ceil(tiles) // threads) / tiles, _FORK_CYCLES * (tree is outermost)
            before = takewhile(lambda node: not isinstance(node, For), tree.nodes)
            if tree is outermost and any(isinstance(node, Copy) for node in before):
                share *= 1.05  # that copy runs on one thread
        cold = _cold_cycles(tree, state) * share**0.5 if state.program.cold_weights else 0
        yield TreeCost(tree, flows, core, memory, share, fixed + cold, fixed > 0)


def _cold_cycles(tree: LoopTree, state: State) -> float:
    streamed = {node.access for node in tree.nodes if isinstance(node, Prefetch) and node.reuses}
    packed = (access for access, copy in tree.copies.items() if copy.once)
    weights = {*packed, *(access for access in tree.compute.inputs if access.tensor in state.program.constants)}
    return sum(each.tensor.bytes * _COLD_CYCLES_PER_BYTE[each in streamed] for each in weights)


def _tile_bytes(producers: dict[Tensor, LoopTree], tensor: Tensor) -> float:
    return tensor.bytes * math.prod(producers[tensor].tile) / producers[tensor].compute.iterations


def _cycles_per_byte(size: float, machine: Machine) -> float:
    """For data that is used again after `size` bytes. A core has only a share of the last cache."""
    l1, l2, l3 = machine.caches
    return _CYCLES_PER_BYTE[(size > l1) + (size > l2) + (size > l3 / 2)]


@lru_cache(maxsize=1024)
def cycles_and_flows(tree: LoopTree, machine: Machine) -> tuple[float, tuple[Flow, ...]]:
    """The cycles of the instructions, and what each access moves."""
    compute = tree.compute
    accesses = list(dict.fromkeys((*compute.outputs, *compute.reads)))
    runs = compute.iterations / math.prod(tree.tile)
    moved = traffic(tree, accesses, machine.caches)
    beyond_l2 = max(_CYCLES_PER_BYTE[2], _cycles_per_byte(sum(each.touched for each in moved), machine))
    flows, written = [], {output.tensor for output in compute.outputs}
    for access, each in zip(accesses, moved, strict=True):
        # What only the start or the epilogue reads is read once, however the reduction is tiled.
        hot = access in compute.input_set or access.tensor in written
        from_l2, from_further = (max(0, past - each.touched) * hot for past in (each.past_l1, each.past_l2))
        refetch = from_l2 * _CYCLES_PER_BYTE[1] * each.scatter**0.5 + from_further * beyond_l2 * each.scatter
        flows.append(Flow(access, each, runs, refetch * runs))
    return instruction_cycles(tree, machine), tuple(flows)
