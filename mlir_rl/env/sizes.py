"""What a tile would be like with each size that an agent may pick."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlir_rl.cost.traffic import CACHE_LINE, PAGE, footprint
from mlir_rl.env.columns import LOG_RANGE, Floats, SizeRow
from mlir_rl.ir.compute import Compute
from mlir_rl.machine import Target
from mlir_rl.schedule.transformation import Choice

Tile = tuple[int, ...]
Column = NDArray[np.floating[Any]]


@lru_cache(maxsize=256)
def size_rows(
    choice: Choice,
    compute: Compute,
    spans: Tile,
    tile: Tile,
    registers: Tile | None,
    lane_loop: int | None,
    target: Target,
) -> Floats:
    """A row for each option. `tile` has the sizes so far, and is itself the register tile if `registers` is None."""
    assert choice.loop is not None
    loop, whole, (machine, threads) = choice.loop, spans[choice.loop], target
    lanes = machine.vector_bytes // compute.widest_bytes
    sizes, own = _own_columns(choice.options, choice.unit, whole, lanes)

    vectors: list[float | Floats] = [*(registers or tile)]
    if registers is None:
        vectors[loop] = sizes
    if lane_loop is not None:
        vectors[lane_loop] = np.ceil(vectors[lane_loop] / lanes)
    kept = [each for n, each in enumerate(vectors) if n == lane_loop or not compute.loops[n].reduction]
    loads = [math.prod([vectors[n] for n in access.loops]) for access in compute.inputs]
    used = math.prod(kept) / machine.vector_registers

    tiles = math.prod([spans[n] / size for n, size in enumerate(tile) if n != loop]) * whole / sizes
    (l1, l2, l3), footprints = machine.caches, _footprints(compute, tile, loop, sizes, whole)
    capacities = np.array([[l1], [l2], [l3], [l1], [l2], [l1]], np.float32)

    # In the order of `SizeRow`. NumPy takes longer to call than to compute here, so columns go together.
    rows = np.empty((len(SizeRow._fields), len(sizes)), np.float32)
    rows[:7] = own
    rows[7], rows[9] = used, sum(loads) / math.prod(vectors)
    rows[8] = rows[7] > 1 - 2.5 / machine.vector_registers
    rows[7:10:2] = np.minimum(rows[7:10:2], 2) - 1
    rows[10:13], rows[13:15], rows[15] = footprints
    rows[10:16] = np.tanh(np.log2(rows[10:16] / capacities) / 3)
    rows[16] = _log_scale(tiles * (2 / threads))
    rows[17] = tiles / (np.ceil(np.ceil(tiles) / threads) * threads)
    return rows.T


@lru_cache(maxsize=4096)
def _own_columns(options: tuple[int, ...], unit: int, whole: int, lanes: int) -> tuple[Floats, Floats]:
    """The sizes in iterations, and the first columns, which do not depend on the other loops."""
    multiples = np.array(options, np.float32)
    sizes = np.where(multiples > 0, multiples * unit, np.float32(whole))
    trips = np.ceil(whole / sizes)
    fits = [trips == 1, whole % sizes == 0, whole / (trips * sizes), sizes / (np.ceil(sizes / lanes) * lanes)]
    return sizes, np.array([*_log_scale(np.array([multiples + 1, sizes, trips])), *fits], np.float32)


def _log_scale(counts: Column) -> Column:
    return np.minimum(np.maximum(np.log2(counts), 0), LOG_RANGE) / LOG_RANGE


def _footprints(compute: Compute, tile: Tile, loop: int, sizes: Column, whole: int) -> tuple[Column | float, ...]:
    """The bytes of all operands; then the bytes and the cache sets of the largest input that grows with the loop."""
    fixed, lines, inputs = 0.0, [], 0
    samples = [(*tile[:loop], size, *tile[loop + 1 :]) for size in (1, 2, max(3, whole - 1))]
    for number, access in enumerate((*compute.inputs, *compute.outputs)):
        if loop not in access.loops:
            fixed += footprint(access, tile).bytes
            continue
        # A footprint's length and its number of rows are each linear in a size, until rows join up.
        least, (run, runs, _, _), last = [footprint(access, each) for each in samples]
        pitch = math.gcd(last.gap, PAGE) if last.gap else 0
        lines.append((run, runs, last.run - run, last.runs - runs, CACHE_LINE, min(least.runs, last.runs), pitch))
        inputs += number < len(compute.inputs)
    table = np.array(lines, np.float32).reshape(-1, 7).T[..., None]
    lengths, counts = np.maximum(table[:2] + table[2:4] * ((sizes - 2) / max(1, whole - 3)), table[4:6])
    own = lengths * counts
    if not inputs:
        return fixed + own.sum(0), 1.0, 1.0
    sets = np.maximum(own, counts * table[6])
    return fixed + own.sum(0), own[:inputs].max(0), sets[:inputs].max(0)
