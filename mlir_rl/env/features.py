"""The parts of an observation that depend on the current op, and not on the pending decision."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

import numpy as np

from mlir_rl.cost.estimate import Flow, cycles_and_flows
from mlir_rl.cost.traffic import PAGE, footprint
from mlir_rl.env import columns
from mlir_rl.env.columns import Floats, against, log_scale
from mlir_rl.ir.compute import Compute
from mlir_rl.ir.expr import Access
from mlir_rl.ir.operation import ARITHMETIC, FAMILIES, Operation
from mlir_rl.ir.views import Alias, Join
from mlir_rl.machine import Machine, Target
from mlir_rl.schedule.actions.fuse_tile import FuseTile
from mlir_rl.schedule.inside_out import InsideOut
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.tree import LoopTree, Prefetch, loop_tree

_STRIDES = [f"{access}_{name}" for access in columns.DESCRIBED_ACCESSES for name in columns.Stride._fields]
_TILES = [f"tile_{level + 1}" for level in range(columns.DESCRIBED_TILES)]
LOOP_COLUMNS = (*columns.LoopFacts._fields, *_STRIDES, *columns.LoopSchedule._fields, *_TILES)
OPERAND_COLUMNS = (*columns.OperandFacts._fields, *columns.OperandSchedule._fields)
_KINDS = [*(f"is_{family}" for family in FAMILIES), "adds", "subtracts", "multiplies", "divides", "exps", "other_ops"]
OP_COLUMNS = (*_KINDS, *columns.OpFacts._fields, *columns.OpSchedule._fields)
_FACTS = len(columns.LoopFacts._fields) + len(_STRIDES)
_Facts = TypeVar("_Facts")


class OpFeatures:
    """Reads the op's loop tree, with the footprints and the traffic that the cost model works out for it."""

    def __init__(self, draft: InsideOut, target: Target) -> None:
        self._draft, self._state, self._nest, self._target = draft, draft.state, draft.state.nest, target
        self._tree = tree = loop_tree(self._nest)
        self._core, flows = cycles_and_flows(tree, target.machine)
        self._flows = {flow.access: flow for flow in flows}
        self._has_tile = draft.levels[-1].band is not None
        self._tile = draft.inner_tile if self._has_tile else tree.tile
        self._prints = {access: footprint(access, self._tile) for access in self._flows}

    def loops(self, height: int, width: int) -> Floats:
        """`LOOP_COLUMNS` for each loop, in an array that may be wider. A loop of one iteration has a row of zeros."""
        draft, nest, tree, (l1, l2, _) = self._draft, self._nest, self._tree, self._target.machine.caches
        rows = _loop_facts(nest.compute, self._target.machine.vector_bytes, height, width).copy()
        spans, inner = draft.base.state.nest.tile, draft.inner_tile
        band = len(draft.base.state.nest.bands) if self._has_tile else None
        outermost = [each for each in tree.loops if each.band == band and each.trips > 1]
        places, covered = {}, list(inner)
        touched = {access: footprint(access, inner).bytes for access in self._flows} if outermost else {}
        for position in range(len(outermost), 0, -1):
            each, step = outermost[position - 1], sum(touched.values())
            place = (position / len(outermost), position == len(outermost), each.parallel)
            places[each.loop], covered[each.loop] = (*place, against(step, l1), against(step, l2)), each.span
            if position > 1:
                touched |= {access: footprint(access, covered).bytes for access in touched if each.loop in access.loops}
        tiles = [nest.tile_at(level) for level in range(len(nest.bands), 0, -1)][: columns.DESCRIBED_TILES]
        for loop, extent in enumerate(nest.compute.extents):
            if extent > 1:
                row = columns.LoopSchedule(
                    log_scale(spans[loop]),
                    loop == tree.kernel.vector_loop,
                    log_scale(tree.kernel.sizes[loop] ** 2),
                    log_scale(inner[loop]),
                    log_scale(spans[loop] / inner[loop]),
                    loop in places,
                    extent % inner[loop] > 0,
                    *places.get(loop, (0, 0, 0, 0, 0)),
                )
                values = [*row, *[log_scale(2 * tile[loop]) for tile in tiles]]
                rows[loop, _FACTS : _FACTS + len(values)] = values
        return rows

    def operands(self, height: int, width: int) -> Floats:
        rows = np.zeros((height, width), np.float32)
        reads = self._nest.compute.reads[:height]
        facts = self._kept(f"{height} operands", lambda: list(map(self._operand_facts, reads)))
        for number, access in enumerate(reads):
            row = facts[number] + self._operand_schedule(self._flows[access])
            rows[number, : len(row)] = row
        return rows

    def op(self) -> Floats:
        operations, nest = self._state.program.operations, self._nest
        members = (operations[tag] for tag in (nest.source, *nest.fused) if tag in operations)
        heaviest = max(members, key=lambda operation: operation.flops)
        return np.array((*_kind_of(heaviest), *self._kept("op", self._op_facts), *self._op_schedule()), np.float32)

    def _kept(self, name: str, compute: Callable[[], _Facts]) -> _Facts:
        """Facts follow from the op's structure, and from which producers are in its tiles."""
        draft = self._draft
        in_tiles = [step for level in draft.levels for step in level.steps if isinstance(step, FuseTile)]
        return (draft.origin or draft).kept(name, (in_tiles, self._target), compute)

    def _operand_facts(self, access: Access) -> columns.OperandFacts:
        state, nest, (_, l2, l3) = self._state, self._nest, self._target.machine.caches
        compute, producer, along = nest.compute, state.producer_of(access.tensor), access.unit_stride_loop
        output_rows = compute.outputs[0].unit_stride_loop
        return columns.OperandFacts(
            present=1,
            input=access in compute.inputs,
            constant=access.tensor in state.program.constants,
            floating=_is_float(access),
            element_bytes=access.element_bytes / 8,
            size_in_l2=against(access.tensor.bytes, l2),
            size_in_l3=against(access.tensor.bytes, l3),
            row_length=log_scale(access.tensor.shape[-1]) if access.tensor.shape else 0,
            rows_are_reduced=along is not None and nest.is_reduction(along),
            rows_match_output=along == output_rows,
            shares_output_rows=output_rows in access.loops,
            producer=producer is not None,
            producer_reduces=producer is not None and bool(producer.compute.updates),
            producer_fills=producer is not None and not producer.compute.reads,
            producer_in_tile=producer is not None and producer.confined,
            producer_shared=producer is not None and state.readers_of(producer) != frozenset([nest.tag]),
            producer_work=_relative_work(producer, nest),
            producer_transposes=producer is not None and _transposes(producer.compute),
            reshaped=isinstance(view := state.storage.views.get(access.tensor), Alias),
            joined=isinstance(view, Join),
        )

    def _operand_schedule(self, flow: Flow) -> columns.OperandSchedule:
        tree, access, moved, (l1, l2, _) = self._tree, flow.access, flow.moved, self._target.machine.caches
        (sizes, lanes, _), strides, covered = tree.kernel, access.strides, self._prints[access]
        innermost = next((each for each in reversed(tree.loops) if each.trips > 1), None)
        step = abs(strides.get(innermost.loop, 0)) * innermost.step * access.element_bytes if innermost else 0
        reloads = math.prod([size / sizes[loop] for loop, size in enumerate(self._tile) if loop not in access.loops])
        copy = tree.copies.get(access)
        return columns.OperandSchedule(
            tile_in_l1=against(covered.bytes, l1),
            tile_in_l2=against(covered.bytes, l2),
            tile_sets_in_l1=against(covered.crowding, l1),
            tile_sets_in_l2=against(covered.crowding, l2),
            reloads=log_scale(reloads),
            vector_loaded=lanes in access.loops,
            lane_stride=0 if lanes is None else log_scale(strides.get(lanes, 0) ** 2),
            step_stride=_stride_scale(step),
            step_set_conflict=_set_conflict(step),
            packed=copy is not None,
            packed_once=copy is not None and copy.once,
            prefetched=any(isinstance(node, Prefetch) and node.access == access for node in tree.nodes),
            l1_misses=log_scale(moved.past_l1 / moved.touched),
            l2_misses=log_scale(moved.past_l2 / moved.touched),
            scatter=min(1, (moved.scatter - 1) / 3),
            refetch_share=flow.refetch_cycles / (flow.refetch_cycles + self._core),
        )

    def _op_facts(self) -> columns.OpFacts:
        state, nest, (_, l2, l3) = self._state, self._nest, self._target.machine.caches
        compute, output = nest.compute, nest.compute.outputs[0]
        size = sum([access.tensor.bytes for access in self._flows])
        readers = state.readers.get(output.tensor)
        consumer = state.nests[max(readers)] if readers else None
        return columns.OpFacts(
            helper=bool(nest.helper),
            reduces=bool(compute.updates),
            ordered=compute.combiners is None,
            has_epilogue=bool(compute.updates) and compute.results != compute.carried,
            reduction_tiles=bool(compute.updates) and compute.can_spill,
            floating=any(map(_is_float, compute.inputs or compute.outputs)),
            element_bytes=compute.widest_bytes / 8,
            body_ops=log_scale(compute.hot_cost**2),
            iterations=log_scale(compute.iterations**0.4),
            intensity=log_scale(compute.iterations * compute.widest_bytes / size),
            size_in_l2=against(size, l2),
            size_in_l3=against(size, l3),
            confined=nest.confined,
            fused=min(1, len(nest.fused) / 3),
            ops_left=log_scale(len(state.pending)),
            consumer=consumer is not None,
            consumer_reduces=consumer is not None and bool(consumer.compute.updates),
            consumer_work=_relative_work(consumer, nest),
            consumer_transposes=consumer is not None and _transposes(consumer.compute),
        )

    def _op_schedule(self) -> columns.OpSchedule:
        tree, (machine, threads) = self._tree, self._target
        lanes = machine.vector_bytes // tree.compute.widest_bytes
        shared = [each.span / each.step for each in tree.loops if each.parallel]
        tiles, size = math.prod(shared), sum([each.bytes for each in self._prints.values()])
        refetch = sum([flow.refetch_cycles for flow in self._flows.values()])
        return columns.OpSchedule(
            self._draft.stage / 2,
            tree.kernel.vector_loop is not None,
            min(2, _accumulators(tree, lanes) / machine.vector_registers) - 1,
            len(self._nest.bands) / 4,
            self._draft.levels[-1].reordered,
            bool(shared),
            log_scale(2 * tiles / threads) if shared else 0,
            tiles / (-(-math.ceil(tiles) // threads) * threads),
            against(size, machine.caches[0]),
            against(size, machine.caches[1]),
            against(size, machine.caches[2]),
            against(self._core * lanes / tree.compute.iterations, 1),
            refetch / (refetch + self._core),
        )


def machine_vector(machine: Machine, threads: int) -> Floats:
    widths = (machine.vector_bytes / 64, machine.vector_registers / 32, log_scale(threads**2))
    return np.array(columns.MachineFacts(*widths, *(log_scale(size >> 14) for size in machine.caches)), np.float32)


@lru_cache(maxsize=4096)
def _loop_facts(compute: Compute, vector_bytes: int, height: int, width: int) -> Floats:
    rows, lanes = np.zeros((height, width), np.float32), vector_bytes // compute.widest_bytes
    accesses = (compute.outputs[0], *compute.inputs)
    for loop, (extent, reduction) in enumerate(compute.loops):
        if extent > 1:
            facts = columns.LoopFacts(
                present=1,
                reduction=reduction,
                extent=log_scale(extent),
                lane_use=extent / (-(-extent // lanes) * lanes),
                sharing=sum(loop not in access.loops for access in accesses) / len(accesses),
                windowed=any(loop in index.loops and index.loop is None for a in accesses for index in a.indices),
            )
            row = list(facts)
            for access in accesses[: len(columns.DESCRIBED_ACCESSES)]:
                stride = abs(access.strides.get(loop, 0))
                size = stride * access.element_bytes
                row += columns.Stride(loop in access.loops, stride == 1, _stride_scale(size), _set_conflict(size))
            rows[loop, : len(row)] = row
    return rows


@lru_cache(maxsize=4096)
def _kind_of(operation: Operation) -> list[float]:
    family = operation.family
    return [*(family == each for each in FAMILIES), *(min(1, operation.op_count[kind] / 4) for kind in ARITHMETIC)]


def _accumulators(tree: LoopTree, lanes: int) -> int:
    sizes, vector_loop, _ = tree.kernel
    kept = (size for loop, size in enumerate(sizes) if loop != vector_loop and not tree.compute.loops[loop].reduction)
    return math.prod(kept) * (1 if vector_loop is None else -(-sizes[vector_loop] // lanes))


def _stride_scale(size: int) -> float:
    """It reaches 1 at 16 MiB."""
    return log_scale(size ** (2 / 3))


def _set_conflict(size: int) -> float:
    """1 for a multiple of a page, whose rows all fall in the same cache sets."""
    return math.log2(math.gcd(size, PAGE)) / math.log2(PAGE) if size else 0


def _is_float(access: Access) -> bool:
    return "f" in access.type


def _relative_work(neighbour: Nest | None, nest: Nest) -> float:
    return against(neighbour.compute.iterations**0.5, nest.compute.iterations**0.5) if neighbour else 0


def _transposes(compute: Compute) -> bool:
    """Whether the loop that walks the rows of its output jumps through one of its inputs."""
    loop = compute.outputs[0].unit_stride_loop
    return any(loop in access.loops and access.unit_stride_loop != loop for access in compute.inputs)
