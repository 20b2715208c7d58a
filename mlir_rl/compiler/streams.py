"""Helping the CPU's prefetcher along in nests that pass once over operands larger than L2."""

import math
from typing import NamedTuple

from mlir_rl.compiler.memory import CACHE_LINE, StridedPointer, Strides, View, advance, prefetch
from mlir_rl.ir.expr import Access, element_bytes
from mlir_rl.machine import Machine
from mlir_rl.schedule.tree import LoopTree, Prefetch

_BYTES_AHEAD = {1: 2048, 2: 16384}
"""For each level of cache."""
_FEWEST_BYTES = 2048
"""Rows that are shorter than this together look like one stream to the CPU."""
_STREAMING_VECTOR_BYTES = 32
_MOST_STREAMING_COST = 2
"""With more instructions for each element, narrow vectors could make arithmetic the bottleneck."""


def streaming_hints(tree: LoopTree, machine: Machine) -> str:
    """For a flat loop of cheap arithmetic that LLVM vectorizes. Other nests get none.

    LLVM would take four of the widest vectors a step. Out of main memory, a cache line a step is much faster.
    """
    compute, flat = tree.compute, len(tree.nodes) == 2 and [each.step for each in tree.loops] == [1]
    if not flat or tree.site or tree.loops[0].reduction or compute.hot_cost > _MOST_STREAMING_COST:
        return ""
    if compute.iterations * compute.widest_bytes <= machine.caches[1]:
        return ""
    vector_bytes = min(_STREAMING_VECTOR_BYTES, machine.vector_bytes)
    width, count = vector_bytes // compute.widest_bytes, CACHE_LINE // vector_bytes
    return f"vectorize = <width = {width} : i32>, interleave = <count = {count} : i32>, unroll = <disable = true>"


class Stream(NamedTuple):
    """An operand that a register tile reads or writes a few whole rows at a time.

    The rows lie end to end, but their loads alternate, and the CPU's prefetcher loses track of them. Out of main
    memory, the nest then runs at less than half its speed, unless the lines are asked for in order.
    """

    access: Access
    row_loop: int
    level: int
    """Of the cache that it is fetched into."""

    def prefetch(self, view: View) -> None:
        """As many lines as the tile covers. An address outside the buffer does no harm."""
        emit, tile, size = view.emit, view.tile, element_bytes(view.element)
        assert tile.vector_loop is not None
        rows = tile.sizes[self.row_loop]
        # The view moves along the first row alone, so the share of the others is added.
        moved = emit.scale(tile.origin[tile.vector_loop], rows - 1)
        first = emit.add(moved, (rows - 1) * view.strides[self.row_loop] + _BYTES_AHEAD[self.level] // size)
        for line in range(0, rows * tile.sizes[tile.vector_loop], CACHE_LINE // size):
            prefetch(emit, advance(emit, view.pointer, emit.add(first, line), view.element), self.level)


def streams(tree: LoopTree, operands: Strides, machine: Machine) -> list[Stream]:
    """Those of the function's operands that outgrow L2, and that the schedule neither packs nor prefetches."""
    l1, l2 = machine.caches[:2]
    large = {tensor: strides for tensor, strides in operands.items() if strides and tensor.bytes > l2}
    scheduled = {*tree.copies, *(node.access for node in tree.nodes if isinstance(node, Prefetch))}
    # L1 waits for few lines at a time, which is enough for one stream alone.
    level = 1 if len(large) == 1 else 2
    found = []
    for access in dict.fromkeys((*tree.compute.inputs, *tree.compute.outputs)):
        if access.tensor not in large or access in scheduled:
            continue
        if (row := _row_loop(tree, access, large[access.tensor], most_bytes=l1 // 2)) is not None:
            found.append(Stream(access, row, level))
    return found


def _row_loop(tree: LoopTree, access: Access, layout: tuple[int, ...], most_bytes: int) -> int | None:
    """The loop of the register tile's rows, if the nest passes over whole rows once and in the order of memory."""
    sizes, lane, _ = tree.kernel
    position = StridedPointer("", layout).position(access)
    strides, extents = position.strides, tree.compute.extents
    if lane is None or lane != access.unit_stride_loop or strides.get(lane) != 1 or position.digits:
        return None
    if tree.compute.iterations > math.prod(access.tensor.shape) or tree.inner_tile[lane] != extents[lane]:
        return None
    rows = [loop for loop in strides if loop != lane and sizes[loop] > 1]
    steps = [each.step * strides.get(each.loop, 0) for each in tree.loops if each.trips > 1]
    in_order = sizes[lane] < extents[lane] and steps == sorted(steps, reverse=True)
    if not in_order or [strides[row] for row in rows] != [extents[lane]]:
        return None
    covered = sizes[rows[0]] * tree.tile[lane] * element_bytes(access.type)
    return rows[0] if _FEWEST_BYTES <= covered <= most_bytes else None
