"""How long a scheduled program might take. This only decides what is worth measuring, and is never reported."""

import math
from functools import lru_cache
from typing import NamedTuple

from mlir_rl.ir.expr import Tensor
from mlir_rl.machine import Machine
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.state import State
from mlir_rl.search.instructions import instruction_cycles
from mlir_rl.search.traffic import traffic

_CYCLES_PER_BYTE = (0.0, 1 / 40, 1 / 16, 1 / 8)
"""From L1, L2, L3 and memory."""
_FORK_CYCLES = 3000


class _Flow(NamedTuple):
    """One access, over all runs of its nest."""

    tensor: Tensor
    tile_bytes: float
    runs: float
    refetch_cycles: float
    scatter: float


def estimated_cycles(state: State, machine: Machine, threads: int) -> float:
    nests = state.nests.values()
    in_tiles = {output.tensor for nest in nests if nest.confined for output in nest.compute.outputs}
    costs = [(nest, *_nest_cost(_Same(nest), machine)) for nest in nests]
    whole = {flow.tensor for _, _, flows in costs for flow in flows} - in_tiles
    far = _cycles_per_byte(sum(tensor.bytes for tensor in whole), machine)
    fetched: set[tuple[str, Tensor]] = set()
    total = 0.0
    for nest, core, flows in costs:
        outermost = nest
        while outermost.site and outermost.confined:
            outermost = state.nests[outermost.site.host]
        near = _cycles_per_byte(2 * sum(flow.tile_bytes for flow in flows), machine) if nest.confined else far
        memory = 0.0
        for flow in flows:
            touched = flow.tile_bytes * flow.runs
            if flow.tensor in in_tiles:
                memory += touched * _cycles_per_byte(3 * _tile_bytes(state, flow.tensor), machine)
            else:
                first = 0 if (outermost.tag, flow.tensor) in fetched else min(touched, flow.tensor.bytes)
                memory += (first * far + (touched - first) * min(near, far)) * flow.scatter
                fetched.add((outermost.tag, flow.tensor))
            memory += flow.refetch_cycles
        cycles = math.hypot(core, memory)
        if outermost.bands and outermost.bands[0].parallel:
            tiles = math.prod(level.span / level.step for level in outermost.levels() if level.band == 0)
            cycles = cycles * -(-math.ceil(tiles) // threads) / tiles + _FORK_CYCLES * (nest is outermost)
            if any(packing.level == 0 for packing in nest.packings) and nest is outermost:
                cycles *= 1.05  # that copy runs on one thread
        total += cycles
    return total + 1


def _tile_bytes(state: State, tensor: Tensor) -> float:
    producer = state.nests[state.producers[tensor]]
    return tensor.bytes * math.prod(
        producer.outer_tile[loop] / producer.compute.extents[loop] for loop in producer.bound_loops
    )


def _cycles_per_byte(size: float, machine: Machine) -> float:
    """For data that is used again after `size` bytes. A core has only a share of the last cache."""
    l1, l2, l3 = machine.caches
    return _CYCLES_PER_BYTE[(size > l1) + (size > l2) + (size > l3 / 2)]


class _Same:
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
        return isinstance(other, _Same) and self._key == other._key


@lru_cache(maxsize=4096)
def _nest_cost(same: _Same, machine: Machine) -> tuple[float, list[_Flow]]:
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
        flows.append(_Flow(access.tensor, each.touched, runs, refetch * runs, each.scatter))
    return instruction_cycles(nest, machine), flows
