"""How long a scheduled program might take. This only decides what is worth measuring, and is never reported."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from mlir_rl.ir.expr import Access, Tensor
from mlir_rl.machine import Machine
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.state import State
from mlir_rl.search.instructions import instruction_cycles
from mlir_rl.search.traffic import Traffic, traffic

_CYCLES_PER_BYTE = (0.0, 1 / 40, 1 / 16, 1 / 8)
"""From L1, L2, L3 and memory."""
_FORK_CYCLES = 3000


class Flow(NamedTuple):
    """One access, over all runs of its nest."""

    access: Access
    moved: Traffic
    runs: float
    refetch_cycles: float


class NestCost(NamedTuple):
    same: "SameNest"
    flows: tuple[Flow, ...]
    core: float
    memory: float
    share: float
    """Of those cycles, for the busiest thread."""
    fixed: float


def estimated_cycles(state: State, machine: Machine, threads: int) -> float:
    costs = nest_costs(state, machine, threads)
    return 1 + sum(math.hypot(cost.core, cost.memory) * cost.share + cost.fixed for cost in costs)


def nest_costs(state: State, machine: Machine, threads: int) -> Iterator[NestCost]:
    nests = state.nests.values()
    in_tiles = {output.tensor for nest in nests if nest.confined for output in nest.compute.outputs}
    costs = [(same, *_nest_cost(same, machine)) for same in map(SameNest, nests)]
    whole = {flow.access.tensor for _, _, flows in costs for flow in flows} - in_tiles
    far = _cycles_per_byte(sum(tensor.bytes for tensor in whole), machine)
    fetched: set[tuple[str, Tensor]] = set()
    for same, core, flows in costs:
        outermost = nest = same.nest
        while outermost.site and outermost.confined:
            outermost = state.nests[outermost.site.host]
        near = _cycles_per_byte(2 * sum(flow.moved.touched for flow in flows), machine) if nest.confined else far
        memory = 0.0
        for flow in flows:
            touched = flow.moved.touched * flow.runs
            if flow.access.tensor in in_tiles:
                memory += touched * _cycles_per_byte(3 * _tile_bytes(state, flow.access.tensor), machine)
            else:
                first = 0 if (outermost.tag, flow.access.tensor) in fetched else min(touched, flow.access.tensor.bytes)
                memory += (first * far + (touched - first) * min(near, far)) * flow.moved.scatter
                fetched.add((outermost.tag, flow.access.tensor))
            memory += flow.refetch_cycles
        share, fixed = 1.0, 0
        if outermost.bands and outermost.bands[0].parallel:
            tiles = math.prod(level.span / level.step for level in outermost.levels() if level.band == 0)
            share, fixed = -(-math.ceil(tiles) // threads) / tiles, _FORK_CYCLES * (nest is outermost)
            if any(packing.level == 0 for packing in nest.packings) and nest is outermost:
                share *= 1.05  # that copy runs on one thread
        yield NestCost(same, flows, core, memory, share, fixed)


def _tile_bytes(state: State, tensor: Tensor) -> float:
    producer = state.nests[state.producers[tensor]]
    return tensor.bytes * math.prod(
        producer.outer_tile[loop] / producer.compute.extents[loop] for loop in producer.bound_loops
    )


def _cycles_per_byte(size: float, machine: Machine) -> float:
    """For data that is used again after `size` bytes. A core has only a share of the last cache."""
    l1, l2, l3 = machine.caches
    return _CYCLES_PER_BYTE[(size > l1) + (size > l2) + (size > l3 / 2)]


class SameNest:
    """Nests compare by identity, and a small change to a schedule rebuilds them all."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self._key = (
            nest.compute,
            nest.outer_tile,
            nest.bands,
            nest.order,
            nest.registers,
            nest.vector_loop,
            nest.packings,
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SameNest) and self._key == other._key


@lru_cache(maxsize=4096)
def _nest_cost(same: SameNest, machine: Machine) -> tuple[float, tuple[Flow, ...]]:
    nest = same.nest
    compute = nest.compute
    accesses = list(dict.fromkeys((*compute.outputs, *compute.reads)))
    runs = compute.iterations / math.prod(nest.outer_tile)
    moved = traffic(nest, accesses, machine.caches)
    beyond_l2 = max(_CYCLES_PER_BYTE[2], _cycles_per_byte(sum(each.touched for each in moved), machine))
    flows = []
    for access, each in zip(accesses, moved, strict=True):
        # What only the start or the epilogue reads is read once, however the reduction is tiled.
        hot = access in compute.inputs or access in compute.outputs
        from_l2, from_further = (max(0, past - each.touched) * hot for past in (each.past_l1, each.past_l2))
        refetch = from_l2 * _CYCLES_PER_BYTE[1] * each.scatter**0.5 + from_further * beyond_l2 * each.scatter
        flows.append(Flow(access, each, runs, refetch * runs))
    return instruction_cycles(nest, machine), tuple(flows)
