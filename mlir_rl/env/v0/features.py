"""The parts of an observation that depend on the current op alone. Each value is within [-1, 1]."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlir_rl.ir.compute import Compute
from mlir_rl.ir.expr import element_bytes
from mlir_rl.ir.operation import ARITHMETIC, FAMILIES, Operation
from mlir_rl.machine import Machine
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.state import State

Floats = NDArray[np.float32]

_DESCRIBED_ACCESSES = 4
"""A loop's row tells its stride in the first output and the first three inputs."""
_FIXED_COLUMNS = 5 + 3 * _DESCRIBED_ACCESSES
_NEST_COLUMNS = 13
LOOP_COLUMNS = _FIXED_COLUMNS + _NEST_COLUMNS
OPERAND_COLUMNS = 13
OP_COLUMNS = len(FAMILIES) + len(ARITHMETIC) + 19


def scaled(count: float) -> float:
    """A count on a log scale: 0 for one, and 1 for 4096 or more."""
    return 1.0 if count >= 4096 else math.log2(count) / 12 if count > 1 else 0.0


def against(size: float, capacity: float) -> float:
    """A ratio on a log scale, squashed so that it is sharpest where `size` just fits."""
    return math.tanh(math.log2(max(size, 1) / capacity) / 4)


class Touch(NamedTuple):
    """How one access covers memory."""

    loops: frozenset[int]
    element_bytes: int
    most_bytes: int

    def footprint(self, tile: tuple[int, ...] | list[int]) -> int:
        return min(self.most_bytes, self.element_bytes * math.prod([tile[loop] for loop in self.loops]))


@lru_cache(maxsize=4096)
def touches(compute: Compute) -> list[Touch]:
    accesses = (*compute.outputs, *compute.inputs)
    return [Touch(access.loops, element_bytes(access.type), access.tensor.bytes) for access in accesses]


def loop_rows(nest: Nest, machine: Machine, height: int, width: int) -> Floats:
    """`LOOP_COLUMNS` for each loop, in an array that may be wider. A loop of one iteration has a row of zeros."""
    compute, tile = nest.compute, nest.tile
    rows = _fixed_rows(compute, height, width).copy()
    lanes = machine.vector_bytes // compute.widest_bytes
    opened = nest.open_loops
    first = dict(nest.bands[0].steps) if nest.bands else {}
    last = dict(nest.bands[-1].steps) if nest.bands else {}
    covered = [touch.element_bytes for touch in touches(compute)]
    l1, l2, l3 = machine.caches
    for loop in reversed(nest.order):
        if compute.extents[loop] == 1:
            continue
        size = tile[loop]
        touched = 0
        for number, touch in enumerate(touches(compute)):
            if loop in touch.loops:
                covered[number] = min(touch.most_bytes, covered[number] * size)
            touched += covered[number]
        rows[loop, _FIXED_COLUMNS:LOOP_COLUMNS] = (
            size > 1,
            scaled(size),
            size / (-(-size // lanes) * lanes),
            compute.extents[loop] % size > 0,
            (opened.index(loop) + 1) / len(opened) if size > 1 else 0,
            size > 1 and loop == opened[-1],
            scaled(2 * first.get(loop, 0)),
            loop in last,
            loop in first and nest.bands[0].parallel,
            scaled(nest.registers[loop]),
            against(touched, l1),
            against(touched, l2),
            against(touched, l3),
        )
    return rows


@lru_cache(maxsize=4096)
def _fixed_rows(compute: Compute, height: int, width: int) -> Floats:
    rows = np.zeros((height, width), np.float32)
    accesses = (compute.outputs[0], *compute.inputs)
    for loop, (extent, reduction) in enumerate(compute.loops):
        if extent > 1:
            sharing = sum(loop not in access.loops for access in accesses) / len(accesses)
            windowed = any(loop in index.loops and index.loop is None for a in accesses for index in a.indices)
            row = [1.0, reduction, scaled(extent), sharing, windowed]
            for access in accesses[:_DESCRIBED_ACCESSES]:
                stride = abs(access.flat.strides.get(loop, 0))
                row += [loop in access.loops, stride == 1, scaled(stride)]
            rows[loop, : len(row)] = row
    return rows


def operand_rows(state: State, machine: Machine, height: int) -> Floats:
    nest = state.nest
    compute = nest.compute
    rows = np.zeros((height, OPERAND_COLUMNS), np.float32)
    packed = [packing.access for packing in nest.packings]
    iterations = math.prod(nest.tile)
    for row, access in zip(rows, compute.reads, strict=False):
        elements = math.prod([nest.tile[loop] for loop in access.loops])
        size = min(access.tensor.bytes, elements * element_bytes(access.type))
        producer = state.producer_of(access.tensor)
        row[:] = (
            1,
            access in compute.inputs,
            against(access.tensor.bytes, machine.caches[1]),
            against(size, machine.caches[0]),
            against(size, machine.caches[1]),
            scaled(iterations // elements),
            access.unit_stride_loop is not None and nest.is_reduction(access.unit_stride_loop),
            access.unit_stride_loop == compute.outputs[0].unit_stride_loop,
            compute.outputs[0].unit_stride_loop in access.loops,
            access in packed,
            producer is not None,
            producer is not None and bool(producer.compute.updates),
            producer is not None and not producer.compute.reads,
        )
    return rows


def op_vector(state: State, machine: Machine) -> Floats:
    nest = state.nest
    compute = nest.compute
    operation = state.program.operations[nest.source]
    touched = sum(touch.footprint(nest.tile) for touch in touches(compute))
    values = (
        *_kind_of(operation),
        bool(nest.helper),
        bool(compute.updates),
        compute.combiners is None,
        compute.results != compute.carried,
        scaled(compute.hot_cost),
        compute.widest_bytes / 8,
        scaled(compute.iterations ** (1 / 3)),
        scaled(compute.iterations * compute.widest_bytes / sum(touch.most_bytes for touch in touches(compute))),
        len(nest.bands) / 4,
        bool(nest.bands) and nest.bands[0].parallel,
        nest.reordered_at == len(nest.bands),
        nest.confined,
        bool(nest.fused),
        bool(operation.consumers),
        scaled(len(state.pending)),
        min(1, len(nest.packings) / 2),
        *(against(touched, capacity) for capacity in machine.caches),
    )
    return np.array(values, np.float32)


@lru_cache(maxsize=4096)
def _kind_of(operation: Operation) -> list[float]:
    family = operation.family
    return [*(family == each for each in FAMILIES), *(min(1, operation.op_count[kind] / 4) for kind in ARITHMETIC)]
