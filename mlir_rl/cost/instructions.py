"""A rough count of the cycles that a tree's instructions take, on a core with two vector units and two load ports."""

import math
from functools import lru_cache

from mlir_rl.cost.traffic import CACHE_LINE, footprint
from mlir_rl.cost.windows import unrolled_reads
from mlir_rl.ir.compute import Compute
from mlir_rl.ir.expr import Access, Apply, Carried, Expr, Position, postorder
from mlir_rl.ir.index import is_aligned
from mlir_rl.machine import Machine
from mlir_rl.schedule.tree import Copy, LoopTree, Prefetch

_LATENCY = 4
_ISSUE_WIDTH = 4
_LOOP_ENTRY = 3
_DECODED_OPS = 2500
"""A long body outgrows the cache of decoded instructions, and is slow to compile."""
_TRANSPOSE = 3.0
"""Cycles for each vector."""
_DIVISION, _STRIDED_MISS = 1.5, 4.0
"""For a scalar that is read through a flattened loop's digits, whose jumps the count of traffic does not see."""
_SLOTS = {
    "arith.divf": 16,
    "arith.maximumf": 3,
    "arith.minimumf": 3,
    "arith.maxnumf": 3,
    "arith.minnumf": 3,
    "math.absf": 1,
    "math.exp": 18,
    "math.erf": 32,
}
_OTHER_MATH_SLOTS = 36
_LIBM_SLOTS = 50
_SCATTERING_BYTES, _GATHERING_SPEEDUP = 64, 0.4
_UNROLLED_TRIPS = range(9, 41)
"""With fewer, LLVM shuffles whole vectors, and with more it keeps the loop."""


def instruction_cycles(tree: LoopTree, machine: Machine) -> float:
    """Over all runs of the tree, on one thread."""
    tile = _Tile(tree, machine)
    compute, levels, kernel = tree.compute, tree.loops, tree.kernel
    reduced = [number for number, loop in enumerate(compute.loops) if loop.reduction]
    across_lanes = kernel.vector_loop in reduced
    cells = math.prod(tile.vectors)
    outputs = math.prod(size for loop, size in enumerate(tile.vectors) if loop not in reduced)
    accumulators = outputs * (tile.vectors[kernel.vector_loop or 0] if across_lanes else 1)

    slots = cells * _slots(compute.updates or compute.results, kernel.vector_loop)
    loads = [tile.load(access) for access in compute.inputs]
    loads += [tile.prefetch(node.access) for node in tree.nodes if isinstance(node, Prefetch)]
    load_cycles, load_count = sum(cycles for cycles, _ in loads), sum(count for _, count in loads)
    shuffles = sum(cycles for cycles, count in loads if cycles > count)
    stores = outputs * sum(1 if across_lanes else tile.move(output, 1.0) for output in compute.outputs)
    step = max(slots / 2 + shuffles / 2, load_cycles, (slots + load_count + 3) / _ISSUE_WIDTH) + 0.12 * load_cycles
    steps = math.prod(tile.counts)
    if compute.updates:
        operands = min([4, *(count for _, count in loads)]) + 1 + sum(map(tile.held, compute.inputs))
        spilled = max(0.0, tile.widest * len(compute.starts) + operands - machine.vector_registers)
        step = max(step, _LATENCY * cells / accumulators) + 1.5 * spilled * cells / accumulators
        visits = steps / math.prod(level.trips for level in levels if level.accumulating)
        results = steps / math.prod(tile.counts[loop] for loop in reduced)
        resumed = visits - results * all(not isinstance(start, Access) for start in compute.starts)
        folding = 8 * outputs + accumulators if across_lanes else 0
        epilogue = outputs * _slots(compute.results, None if across_lanes else kernel.vector_loop) / 2
        cycles = steps * step + visits * (stores + folding + 2) + resumed * stores + results * epilogue
    else:
        cycles = steps * (max(step, stores) + 0.2 * stores)

    copies = 2 ** sum(extent % size > 0 for extent, size in zip(compute.extents, kernel.sizes, strict=True))
    cycles *= 1 + (slots + stores) * (1 + copies) / 2 / _DECODED_OPS
    entries = float(steps)
    for level in reversed(levels):
        entries /= level.trips
        cycles += _LOOP_ENTRY * entries * (level.trips > 1)
    return cycles / _automatic_speedup(tree, tile.lanes, machine) + sum(map(tile.copy, tree.copies.values()))


class _Tile:
    """The average register tile, remainders included."""

    def __init__(self, tree: LoopTree, machine: Machine) -> None:
        self._tree, kernel = tree, tree.kernel
        self.lanes = lanes = machine.vector_bytes // tree.compute.widest_bytes
        self.counts = [-(-extent // size) for extent, size in zip(tree.compute.extents, kernel.sizes, strict=True)]
        self.vectors: list[float] = []
        self.widest = 1
        for loop, (extent, size) in enumerate(zip(tree.compute.extents, kernel.sizes, strict=True)):
            unit = lanes if loop == kernel.vector_loop else 1
            whole = -(-size // unit)
            self.vectors.append((extent // size * whole - -(extent % size) // unit) / self.counts[loop])
            self.widest *= whole if loop == kernel.vector_loop or not tree.compute.loops[loop].reduction else 1

    def load(self, access: Access) -> tuple[float, float]:
        """Cycles and instructions for one tile. Overlapping windows share their loads."""
        kernel = self._tree.kernel
        count = math.prod([self.vectors[loop] for loop in access.loops])
        packed = access in self._tree.copies
        if max(kernel.sizes, default=1) > 1 and not packed:
            distinct, most = unrolled_reads(self._tree, access, self.lanes)
            count *= distinct / most
        return count * (0.5 if packed else self.move(access, 0.5)), count

    def held(self, access: Access) -> float:
        """Registers for the loads that one step of an unrolled window leaves to the next."""
        distinct, most = unrolled_reads(self._tree, access, self.lanes)
        if distinct == most:
            return 0
        return math.prod([self.vectors[loop] for loop in access.loops if not self._tree.compute.loops[loop].reduction])

    def prefetch(self, access: Access) -> tuple[float, float]:
        """It takes a load's place, once for each cache line of the tile."""
        lines = footprint(access, self._tree.kernel.sizes).bytes / CACHE_LINE
        return 0.5 * lines, lines

    def move(self, access: Access, aligned: float) -> float:
        """Cycles to load or store one vector, given those for an aligned one."""
        kernel, loop = self._tree.kernel, self._tree.kernel.vector_loop
        if loop is None and (innermost := self._tree.loops[-1:]) and innermost[0].loop in access.digit_loops:
            return aligned + _DIVISION + _STRIDED_MISS * (access.first_steps.get(innermost[0].loop, 0) > CACHE_LINE)
        if loop is None or loop not in access.loops:
            return aligned
        strides, lanes = access.strides, min(self.lanes, kernel.sizes[loop])
        if loop in access.digit_loops and is_aligned(access.flat.block_along(loop), kernel.sizes[loop], self.lanes):
            return aligned
        stride = 0 if loop in access.digit_loops else strides[loop]
        if stride == 1:
            starts = [kernel.sizes[loop], *(each for other, each in strides.items() if other != loop)]
            return aligned * (2 if any(start % self.lanes for start in starts) else 1)
        if 1 < stride <= 4 and aligned < 1:
            return 1.0 * stride
        across = max((kernel.sizes[other] for other, each in strides.items() if each == 1), default=1)
        if across >= 3 and not access.digit_loops:
            return _TRANSPOSE + lanes / min(across, self.lanes)
        return 4 + 2.0 * lanes

    def copy(self, copy: Copy) -> float:
        access, tile, once = copy
        if once:
            return 0.0
        kernel, extents = self._tree.kernel, self._tree.compute.extents
        loop = kernel.vector_loop
        copied = math.prod(
            extent if other in access.loops else -(-extent // tile[other]) for other, extent in enumerate(extents)
        )
        if loop is None or loop not in access.loops:
            loop = access.unit_stride_loop
            spelled = [other for other in access.loops if kernel.sizes[other] > 1]
            if loop is None or (spelled and loop not in spelled):
                return copied * 0.4
        lanes = min(self.lanes, tile[loop] if kernel.sizes[loop] == 1 else kernel.sizes[loop])
        stride = 0 if loop in access.digit_loops else access.strides[loop]
        if 0 < stride <= 4:
            return copied / lanes * (1.0 + stride)
        across = access.unit_stride_loop
        if across is None or access.digit_loops or tile[across] < 3:
            return copied * 2.0
        return copied / lanes * (_TRANSPOSE + 1 + lanes / min(tile[across], self.lanes))


@lru_cache(maxsize=4096)
def _slots(roots: tuple[Expr, ...], vector_loop: int | None) -> float:
    """Vector instructions for one cell. What all lanes share is mostly computed once, outside the loop."""
    varies: dict[Expr, bool] = {}
    total = 0.0
    for node in postorder(roots):
        if isinstance(node, Apply):
            varies[node] = any(varies[operand] for operand in node.operands)
            is_math = node.name.startswith("math.")
            cost = _SLOTS.get(node.name, _OTHER_MATH_SLOTS if is_math else 1)
            is_fma = node.name in ("arith.addf", "arith.subf") and any(
                isinstance(operand, Apply) and operand.name == "arith.mulf" for operand in node.operands
            )
            total += 0 if is_fma else _LIBM_SLOTS if is_math and vector_loop is None else cost if varies[node] else 0.1
        elif isinstance(node, Access | Position):
            varies[node] = (
                vector_loop is None or vector_loop in (node if isinstance(node, Access) else node.index).loops
            )
        else:
            varies[node] = isinstance(node, Carried)
    return total


def gathers(tree: LoopTree, machine: Machine) -> bool:
    """LLVM unrolls a short innermost loop whole, and where the CPU can scatter, it vectorizes the next loop instead."""
    opened = [level for level in tree.loops if level.trips > 1]
    if tree.kernel.vector_loop is not None or machine.vector_bytes < _SCATTERING_BYTES or len(opened) < 2:
        return False
    return opened[-1].trips in _UNROLLED_TRIPS and _is_simple(tree.compute, opened[-1].loop)


def _automatic_speedup(tree: LoopTree, lanes: int, machine: Machine) -> float:
    """LLVM vectorizes a simple innermost loop by itself."""
    opened = [loop for loop in tree.kernel.order if tree.inner_tile[loop] > 1]
    if tree.kernel.vector_loop is not None or not opened or not _is_simple(tree.compute, opened[-1]):
        return 1.0
    if gathers(tree, machine):
        return _GATHERING_SPEEDUP
    return max(1.0, min(lanes / 4, tree.inner_tile[opened[-1]] / lanes))


@lru_cache(maxsize=4096)
def _is_simple(compute: Compute, loop: int) -> bool:
    calls = any(isinstance(node, Apply) and node.name.startswith("math.") for node in compute.nodes)
    accesses = (*compute.outputs, *compute.inputs)
    contiguous = all(loop not in access.loops or access.strides.get(loop) == 1 for access in accesses)
    return contiguous and not calls and not compute.updates
