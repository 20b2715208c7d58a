"""The columns of the v1 observation, by name. `docs/observations.md` says what each means."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
LOG_RANGE = 16
"""Counts and sizes are on a log scale that reaches 1 at two to this power."""
_LARGEST = 1 << LOG_RANGE
DESCRIBED_ACCESSES = ("output", "input_0", "input_1", "input_2")
DESCRIBED_TILES = 3


def log_scale(count: float) -> float:
    return 0.0 if count <= 1 else 1.0 if count > _LARGEST else math.log2(count) / LOG_RANGE


def against(size: float, capacity: float) -> float:
    """A ratio on a log scale, squashed so that it is sharpest where `size` just fits."""
    return math.tanh(math.log2((size if size > 1e-3 else 1e-3) / capacity) / 3)


class LoopFacts(NamedTuple):
    present: float
    reduction: float
    extent: float
    lane_use: float
    sharing: float
    windowed: float


class Stride(NamedTuple):
    indexed: float
    contiguous: float
    stride: float
    set_conflict: float


class LoopSchedule(NamedTuple):
    span: float
    vector: float
    registers: float
    latest_tile: float
    trips: float
    moving: float
    remainder: float
    position: float
    innermost: float
    parallel: float
    step_in_l1: float
    step_in_l2: float


class LoopDecision(NamedTuple):
    """The policy finds `asked` by its distance from the end of the row, which is as in v0."""

    asked: float
    answered_size: float
    picked: float
    picked_last: float


class OperandFacts(NamedTuple):
    present: float
    input: float
    constant: float
    floating: float
    element_bytes: float
    size_in_l2: float
    size_in_l3: float
    row_length: float
    rows_are_reduced: float
    rows_match_output: float
    shares_output_rows: float
    producer: float
    producer_reduces: float
    producer_fills: float
    producer_in_tile: float
    producer_shared: float
    producer_work: float
    producer_transposes: float
    reshaped: float
    joined: float


class OperandSchedule(NamedTuple):
    tile_in_l1: float
    tile_in_l2: float
    tile_sets_in_l1: float
    tile_sets_in_l2: float
    reloads: float
    vector_loaded: float
    lane_stride: float
    step_stride: float
    step_set_conflict: float
    packed: float
    packed_once: float
    prefetched: float
    l1_misses: float
    l2_misses: float
    scatter: float
    refetch_share: float


class OpFacts(NamedTuple):
    helper: float
    reduces: float
    ordered: float
    has_epilogue: float
    reduction_tiles: float
    floating: float
    element_bytes: float
    body_ops: float
    iterations: float
    intensity: float
    size_in_l2: float
    size_in_l3: float
    confined: float
    fused: float
    ops_left: float
    consumer: float
    consumer_reduces: float
    consumer_work: float
    consumer_transposes: float


class OpSchedule(NamedTuple):
    stage: float
    vectorized: float
    register_use: float
    tile_levels: float
    reordered: float
    parallel: float
    tiles_per_thread: float
    thread_balance: float
    tile_in_l1: float
    tile_in_l2: float
    tile_in_l3: float
    cycles_per_vector: float
    refetch_share: float


class SizeRow(NamedTuple):
    option: Floats
    size: Floats
    trips: Floats
    whole: Floats
    divides: Floats
    balance: Floats
    lane_use: Floats
    register_use: Floats
    spills: Floats
    loads_per_op: Floats
    tile_in_l1: Floats
    tile_in_l2: Floats
    tile_in_l3: Floats
    input_in_l1: Floats
    input_in_l2: Floats
    input_sets_in_l1: Floats
    tiles_per_thread: Floats
    thread_balance: Floats


class MachineFacts(NamedTuple):
    vector_bytes: float
    vector_registers: float
    threads: float
    l1: float
    l2: float
    l3: float
