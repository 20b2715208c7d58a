"""What the learned cost model sees of a nest: the rough estimate's own terms, and what that estimate leaves out."""

import math
from functools import lru_cache

from mlir_rl.ir.expr import element_bytes
from mlir_rl.machine import Machine
from mlir_rl.schedule.nest import Level, Nest
from mlir_rl.search.estimate import Flow, NestCost, SameNest

_ACCESSES = 3
_ACCESS_COLUMNS = 16
COLUMNS = 10 + 25 + _ACCESSES * _ACCESS_COLUMNS


def describe(cost: NestCost, program_bytes: int, machine: Machine) -> list[float]:
    nest, iterations = cost.same.nest, cost.same.nest.compute.iterations
    return [
        _log(cost.core / iterations),
        _log(cost.memory / iterations),
        _log(cost.core / (cost.memory + 1)),
        _log(cost.share),
        cost.fixed > 0,
        nest.confined,
        min(len(nest.fused), 3) / 3,
        machine.vector_bytes / 64,
        *(_fit(program_bytes, capacity) for capacity in machine.caches[1:]),
        *_of_nest(cost.same, cost.flows, machine),
    ]


def _log(value: float) -> float:
    return math.log2(max(value, 1e-3)) / 6


def _fit(size: float, capacity: int) -> float:
    return math.tanh(math.log2(max(size, 1) / capacity) / 3)


@lru_cache(maxsize=4096)
def _of_nest(same: SameNest, flows: tuple[Flow, ...], machine: Machine) -> list[float]:
    nest = same.nest
    compute, lane_loop = nest.compute, nest.vector_loop
    lanes = machine.vector_bytes // compute.widest_bytes
    width = 1 if lane_loop is None else nest.registers[lane_loop]
    spelled = [(loop, size) for loop, size in enumerate(nest.registers) if size > 1 and loop != lane_loop]
    rows = math.prod(size for loop, size in spelled if not nest.is_reduction(loop))
    copies, vectors = math.prod(size for _, size in spelled), -(-width // lanes)
    levels = [level for level in nest.levels() if level.trips > 1]
    inner, second = ([None, None, *levels][-back] for back in (1, 2))
    reduced = math.prod(level.trips for level in levels if level.band is None and nest.is_reduction(level.loop))
    remainders = [loop for loop, size in enumerate(nest.registers) if compute.extents[loop] % size]
    row = [
        _log(compute.iterations) / 4,
        _log(compute.iterations / math.prod(nest.outer_tile)) / 2,
        _log(compute.hot_cost),
        bool(compute.updates),
        compute.results != compute.carried,
        compute.widest_bytes / 8,
        len(compute.inputs) / 4,
        lane_loop is None,
        lane_loop is not None and nest.is_reduction(lane_loop),
        width / (vectors * lanes),
        _log(vectors),
        _log(rows),
        _log(copies / rows),
        min(2, rows * vectors / machine.vector_registers),
        _log(copies * vectors * compute.hot_cost),
        len(spelled) / 3,
        len(remainders) / 3,
        lane_loop in remainders,
        len(nest.bands) / 3,
        len(levels) / 8,
        _log(reduced),
        _log(inner.trips if inner else 1),
        _log(second.trips if second else 1),
        inner is not None and nest.is_reduction(inner.loop),
        inner is not None and inner.loop == lane_loop,
    ]
    # The first output, then an input that is loaded as vectors, then one that is broadcast.
    inputs = [flow for flow in flows if flow.access in compute.inputs]
    inputs.sort(key=lambda flow: (lane_loop not in flow.access.loops, -flow.moved.touched))
    outer = next((level for level in reversed(levels) if not nest.is_reduction(level.loop)), None)
    for flow in [flows[0], *inputs[:1], *inputs[1:][-1:]]:
        row += _of_access(nest, flow, inner, outer, machine)
    return row + [0.0] * _ACCESS_COLUMNS * (_ACCESSES - 1 - len(inputs))


def _of_access(nest: Nest, flow: Flow, inner: Level | None, outer: Level | None, machine: Machine) -> list[float]:
    access, moved, lane_loop = flow.access, flow.moved, nest.vector_loop
    size = element_bytes(access.type)
    strides = {loop: abs(stride) * size for loop, stride in access.flat.strides.items()}
    packing = next((packing for packing in nest.packings if packing.access == access), None)
    tile = nest.tile_at(packing.level) if packing else nest.tile
    steps = [strides.get(level.loop, 0) * level.step if level else 0 for level in (inner, outer)]
    spelled = [strides.get(loop, 0) for loop, count in enumerate(nest.registers) if count > 1 and loop != lane_loop]
    return [
        1,
        lane_loop in access.loops,
        _log(1 + strides.get(-1 if lane_loop is None else lane_loop, 0) / size),
        bool(access.flat.digits),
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
