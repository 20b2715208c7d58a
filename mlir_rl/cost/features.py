"""What the learned cost model sees of a tree: the rough estimate's own terms, and what that estimate leaves out."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from mlir_rl.cost.estimate import Flow, TreeCost, tree_costs
from mlir_rl.cost.instructions import gathers
from mlir_rl.cost.traffic import CACHE_LINE, Footprint, footprint
from mlir_rl.cost.windows import unrolled_reads
from mlir_rl.ir.expr import Access
from mlir_rl.machine import Machine, Target
from mlir_rl.schedule.state import State
from mlir_rl.schedule.tree import For, LoopTree, Prefetch

TERMS = 4
"""A row starts with the tree's cycles of arithmetic and of memory, its share of them, and its fixed cycles."""
_ACCESSES = 3
_ACCESS_COLUMNS = 16
_STREAM_COLUMNS = 9
COLUMNS = 10 + 25 + _ACCESSES * _ACCESS_COLUMNS + 8 + _ACCESSES * _STREAM_COLUMNS + 6
"""New columns go last, since a model from an earlier release reads the first ones alone."""


def rows_of(state: State, target: Target) -> NDArray[np.float32]:
    """`TERMS` and then `COLUMNS`, for each op."""
    size = state.program.signature.bytes
    rows = [
        [cost.core + 1, cost.memory + 1, cost.share, cost.fixed, *_describe(cost, size, target.machine)]
        for cost in tree_costs(state, target)
    ]
    return np.array(rows, np.float32).reshape(-1, TERMS + COLUMNS)


def _describe(cost: TreeCost, program_bytes: int, machine: Machine) -> list[float]:
    tree, iterations = cost.tree, cost.tree.compute.iterations
    return [
        _log(cost.core / iterations),
        _log(cost.memory / iterations),
        _log(cost.core / (cost.memory + 1)),
        _log(cost.share),
        cost.forks,
        tree.confined,
        min(len(tree.fused), 3) / 3,
        machine.vector_bytes / 64,
        *(_fit(program_bytes, capacity) for capacity in machine.caches[1:]),
        *_of_tree(cost.tree, cost.flows, machine),
    ]


def _log(value: float) -> float:
    return math.log2(value if value > 1e-3 else 1e-3) / 6


def _fit(size: float, capacity: int) -> float:
    return math.tanh(math.log2(max(size, 1) / capacity) / 3)


@lru_cache(maxsize=4096)
def _of_tree(tree: LoopTree, flows: tuple[Flow, ...], machine: Machine) -> list[float]:
    compute, (sizes, lane_loop, _) = tree.compute, tree.kernel
    lanes = machine.vector_bytes // compute.widest_bytes
    width = 1 if lane_loop is None else sizes[lane_loop]
    spelled = [(loop, size) for loop, size in enumerate(sizes) if size > 1 and loop != lane_loop]
    rows = math.prod(size for loop, size in spelled if not compute.loops[loop].reduction)
    copies, vectors = math.prod(size for _, size in spelled), -(-width // lanes)
    levels = [level for level in tree.loops if level.trips > 1]
    inner, second = ([None, None, *levels][-back] for back in (1, 2))
    reduced = math.prod(level.trips for level in levels if level.band is None and level.reduction)
    remainders = [loop for loop, size in enumerate(sizes) if compute.extents[loop] % size]
    row = [
        _log(compute.iterations) / 4,
        _log(compute.iterations / math.prod(tree.tile)) / 2,
        _log(compute.hot_cost),
        bool(compute.updates),
        compute.results != compute.carried,
        compute.widest_bytes / 8,
        len(compute.inputs) / 4,
        lane_loop is None,
        lane_loop is not None and compute.loops[lane_loop].reduction,
        width / (vectors * lanes),
        _log(vectors),
        _log(rows),
        _log(copies / rows),
        min(2, rows * vectors / machine.vector_registers),
        _log(copies * vectors * compute.hot_cost),
        len(spelled) / 3,
        len(remainders) / 3,
        lane_loop in remainders,
        len({level.band for level in tree.loops} - {None}) / 3,
        len(levels) / 8,
        _log(reduced),
        _log(inner.trips if inner else 1),
        _log(second.trips if second else 1),
        inner is not None and inner.reduction,
        inner is not None and inner.loop == lane_loop,
    ]
    # The first output, then an input that is loaded as vectors, then one that is broadcast.
    inputs = [flow for flow in flows if flow.access in compute.input_set]
    inputs.sort(key=lambda flow: (lane_loop not in flow.access.loops, -flow.moved.touched))
    outer = next((level for level in reversed(levels) if not level.reduction), None)
    described = [flows[0], *inputs[:1], *inputs[1:][-1:]]
    for flow in described:
        row += _of_access(tree, flow, inner, outer, machine)
    row += [0.0] * _ACCESS_COLUMNS * (_ACCESSES - len(described))

    loaded = [vectors if lane_loop in flow.access.loops else 1 for flow in inputs]
    free = machine.vector_registers - rows * vectors - min(sum(loaded), 1 + rows)
    uses = [extent / (-(-extent // size) * size) for extent, size in zip(compute.extents, sizes, strict=True)]
    row += [
        math.tanh(free / 2),
        min(0, free) / machine.vector_registers,
        min(1, rows * vectors / 8),
        math.prod(uses),
        width % lanes > 0,
        _log(math.prod([level.trips for level in levels[-3:-2]])),
        _log(outer.trips if outer else 1),
        outer is not None and outer.loop == lane_loop,
    ]
    for flow in described:
        row += _of_stream(tree, flow, outer, machine)
    row += [0.0] * _STREAM_COLUMNS * (_ACCESSES - len(described))
    # Loads that unrolled windows share stay in registers between their uses, and push accumulators out.
    held = max((_shared_loads(tree, flow.access, lanes) for flow in inputs), default=0) if copies > rows else 0
    spills = free < 0 and reduced > 1  # a cliff, which the network would otherwise smooth over
    row += [3 * spills, held > 0, _log(1 + held), math.tanh((free - held) / 4) if held else 0]
    return [*row, _log(len(compute.outputs)), 3 * gathers(tree, machine)]


def _shared_loads(tree: LoopTree, access: Access, lanes: int) -> float:
    distinct, most = unrolled_reads(tree, access, lanes)
    return most - distinct


def _of_stream(tree: LoopTree, flow: Flow, outer: For | None, machine: Machine) -> list[float]:
    """What one register tile reads of an access over its whole reduction, and whether the next reads that again."""
    access, panel, (l1, l2, _) = flow.access, list(tree.kernel.sizes), machine.caches
    step = footprint(access, panel)
    for level in (each for each in tree.loops if each.accumulating):
        panel[level.loop] = level.span
    whole = footprint(access, panel)
    if copy := tree.copies.get(access):
        whole = Footprint(
            int(whole.bytes), 1, 0, math.prod([panel[loop] for loop in access.loops]) * access.element_bytes
        )
    reuses = math.prod(
        [size / panel[loop] for loop, size in enumerate(copy.tile if copy else ()) if loop not in access.loops]
    )
    distances = (node.distance for node in tree.nodes if isinstance(node, Prefetch) and node.access == access)
    return [
        _fit(whole.bytes, l1),
        _fit(whole.crowding, l1),
        _fit(whole.crowding, l2),
        _log(whole.runs) / 2,
        _log(step.runs),
        step.run % CACHE_LINE > 0,
        outer is not None and outer.loop not in access.loops,
        _log(reuses) / 2,
        next((0.5 + _log(distance) / 2 for distance in distances), 0),
    ]


def _of_access(tree: LoopTree, flow: Flow, inner: For | None, outer: For | None, machine: Machine) -> list[float]:
    access, moved, (sizes, lane_loop, _) = flow.access, flow.moved, tree.kernel
    size, strides = access.element_bytes, access.first_steps
    packing = tree.copies.get(access)
    tile = packing.tile if packing else tree.inner_tile
    steps = [strides.get(level.loop, 0) * level.step if level else 0 for level in (inner, outer)]
    spelled = [strides.get(loop, 0) for loop, count in enumerate(sizes) if count > 1 and loop != lane_loop]
    return [
        1,
        lane_loop in access.loops,
        _log(1 + strides.get(-1 if lane_loop is None else lane_loop, 0) / size),
        bool(access.digit_loops),
        any(stride % machine.vector_bytes for loop, stride in strides.items() if loop != lane_loop),
        packing is not None,
        packing is not None and packing.once,
        *(_log(1 + step) / 2 for step in steps),
        # Strides that are multiples of a page fall in the same cache sets.
        _log(math.gcd(steps[0] or 1, 4096)) / 2,
        _log(max((math.gcd(stride or 1, 4096) for stride in spelled), default=1)) / 2,
        _fit(size * math.prod([tile[loop] for loop in access.loops]), machine.caches[1] // 4),
        _fit(access.tensor.bytes, machine.caches[1]),
        _log(moved.past_l1 / moved.touched),
        _log(moved.past_l2 / moved.touched),
        _log(moved.scatter) * 3,
    ]
