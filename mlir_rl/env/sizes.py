"""What a tile would be like with each size that an agent may pick."""

import math
from functools import lru_cache

import numpy as np

from mlir_rl.cost.traffic import CACHE_LINE, PAGE, footprint
from mlir_rl.env.columns import LOG_RANGE, Floats, SizeRow
from mlir_rl.ir.compute import Compute
from mlir_rl.machine import Target
from mlir_rl.schedule.transformation import Choice

Tile = tuple[int, ...]


@lru_cache(maxsize=4096)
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
    options = np.array(choice.options, np.float32)
    sizes = np.where(options > 0, options * choice.unit, np.float32(whole))
    trips, lanes = np.ceil(whole / sizes), machine.vector_bytes // compute.widest_bytes

    vectors: list[float | Floats] = [*(registers or tile)]
    if registers is None:
        vectors[loop] = sizes
    if lane_loop is not None:
        vectors[lane_loop] = np.ceil(vectors[lane_loop] / lanes)
    kept = [each for n, each in enumerate(vectors) if n == lane_loop or not compute.loops[n].reduction]
    loads = [math.prod([vectors[n] for n in access.loops]) for access in compute.inputs]
    used = math.prod(kept) / machine.vector_registers

    total, largest, crowding = _footprints(compute, tile, loop, sizes, whole)
    tiles = math.prod([spans[n] / size for n, size in enumerate(tile) if n != loop]) * whole / sizes
    l1, l2, l3 = machine.caches
    counts = [options + 1, sizes, trips, 2 * tiles / threads]
    option, size, log_trips, per_thread = np.clip(np.log2(counts) / LOG_RANGE, 0, 1)
    ratios = [total / l1, total / l2, total / l3, largest / l1, largest / l2, crowding / l1]
    tile_in_l1, tile_in_l2, tile_in_l3, input_in_l1, input_in_l2, input_sets_in_l1 = np.tanh(np.log2(ratios) / 3)
    row = SizeRow(
        option,
        size,
        log_trips,
        trips == 1,
        whole % sizes == 0,
        whole / (trips * sizes),
        sizes / (np.ceil(sizes / lanes) * lanes),
        np.minimum(used, 2) - 1,
        np.greater(used, 1 - 2.5 / machine.vector_registers),
        np.minimum(sum(loads) / math.prod(vectors), 2) - 1,
        tile_in_l1,
        tile_in_l2,
        tile_in_l3,
        input_in_l1,
        input_in_l2,
        input_sets_in_l1,
        per_thread,
        tiles / (np.ceil(np.ceil(tiles) / threads) * threads),
    )
    rows = np.empty((len(row), len(sizes)), np.float32)
    for number, column in enumerate(row):
        rows[number] = column
    return rows.T


def _footprints(compute: Compute, tile: Tile, loop: int, sizes: Floats, whole: int) -> tuple[Floats, Floats, Floats]:
    """The bytes of all operands; then the bytes and the cache sets of the largest input that grows with the loop."""
    total = np.zeros_like(sizes)
    largest = crowding = total + 1
    for access in (*compute.outputs, *compute.inputs):
        least = footprint(access, (*tile[:loop], 1, *tile[loop + 1 :]))
        if loop not in access.loops:
            total += least.bytes
            continue
        # A footprint's length and its number of rows are each linear in a size, until rows join up.
        first, second = (footprint(access, (*tile[:loop], size, *tile[loop + 1 :])) for size in (2, max(3, whole - 1)))
        along = (sizes - 2) / max(1, whole - 3)
        run = np.maximum(first.run + along * (second.run - first.run), CACHE_LINE)
        runs = np.maximum(first.runs + along * (second.runs - first.runs), min(least.runs, second.runs))
        own = run * runs
        total += own
        if access in compute.inputs:
            sets = runs * np.maximum(run, math.gcd(second.gap, PAGE) if second.gap else 0)
            largest, crowding = np.maximum(largest, own), np.maximum(crowding, sets)
    return total, largest, crowding
