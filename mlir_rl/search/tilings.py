"""The usual register tiles for an op, and the usual loops around them. Some of these may be illegal."""

import math
from collections.abc import Iterator
from itertools import product

from mlir_rl.ir.expr import Access
from mlir_rl.machine import Target
from mlir_rl.schedule.actions.interchange import Interchange
from mlir_rl.schedule.actions.pack import Pack
from mlir_rl.schedule.actions.parallelize import Parallelize
from mlir_rl.schedule.actions.prefetch import Prefetch
from mlir_rl.schedule.actions.tile import Tile
from mlir_rl.schedule.actions.unroll import Unroll
from mlir_rl.schedule.actions.vectorize import Vectorize
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Sizes, Transformation

_SHORT_WINDOW = 7
_LONG_BODY = 24
_PREFETCH_STEPS = 16
_UNROLLED_STEPS = 4
_GOOD_BALANCE = 0.9
_FEW_USES = 16
_STREAMS = 8
"""A CPU's prefetcher follows about that many rows at once."""

Steps = tuple[Transformation, ...]


def register_tiles(state: State, target: Target, along_any_loop: bool = False) -> Iterator[Steps]:
    """Each ends in `vectorize`. Lanes run along the rows of the output, or of the largest input.

    A tile's rows run along the innermost loop that suits them, or with `along_any_loop` along each.
    """
    nest, compute = state.nest, state.nest.compute
    lanes = target.machine.vector_bytes // compute.widest_bytes
    variable = [each for each in compute.inputs if each.tensor not in state.program.constants]
    leading = [compute.outputs[0], *sorted(variable, key=lambda each: -each.tensor.bytes)[:1]]
    along = list(dict.fromkeys(each.byte_strides[0][1] for each in leading if each.byte_strides))
    for loop in along:
        if compute.updates:
            yield from _accumulating(nest, loop, lanes, target.machine.vector_registers, along_any_loop)
        elif len(along) > 1:  # a transpose
            yield (Vectorize(tuple((each, _size(nest, each, lanes)) for each in sorted(along, key=loop.__ne__))),)
        else:
            counts = (1,) if len(compute.outputs) > 1 else (2,) if compute.hot_cost > _LONG_BODY else (4,)
            yield from ((Vectorize(((loop, _size(nest, loop, count * lanes)),)),) for count in counts)


def _accumulating(nest: Nest, loop: int, lanes: int, registers: int, along_any_loop: bool) -> Iterator[Steps]:
    """As many accumulators as the registers hold, beside the operands of one step."""
    reduced = list(filter(nest.is_reduction, nest.open_loops))
    others = [each for each in nest.open_loops if each != loop and each not in reduced]
    loaded = [each for each in nest.compute.inputs if loop in each.loops]
    rows = [each for each in others if any(each not in access.loops for access in loaded)] or others
    rows = rows if along_any_loop else rows[-1:]
    # With broadcasts, LLVM keeps what unrolled windows share in registers, and spills accumulators.
    broadcasts = len(loaded) < len(nest.compute.inputs)
    is_window = not broadcasts and bool(reduced) and max(nest.tile[each] for each in reduced) <= _SHORT_WINDOW
    found: set[Sizes] = set()
    for count in (1, 2, 3, 4, 6, 8):
        width = _size(nest, loop, count * lanes)
        vectors = -(-width // lanes)
        most = max(n for n in range(1, registers) if n == 1 or n * vectors + min(n, vectors) + 1 <= registers)
        for row in rows:
            even = -(-nest.tile[row] // -(-nest.tile[row] // most))
            found |= {((loop, width), (row, _size(nest, row, size))) for size in (most, max(1, most - 1), even)}
        found |= set() if rows else {((loop, width),)}
    unrolls = [(), (Unroll(reduced[-1], nest.tile[reduced[-1]]),)] if is_window else [()]
    yield from ((*unroll, Vectorize(sizes)) for sizes, unroll in product(sorted(found), unrolls))


def loops_around(state: State, tile: Steps, target: Target) -> Iterator[Steps]:
    """Orders, cache tiles and copies. The first is the plainest."""
    nest, compute, vectorize = state.nest, state.nest.compute, tile[-1]
    assert isinstance(vectorize, Vectorize)
    sizes, lane_loop = dict(vectorize.sizes), vectorize.sizes[0][0]
    kept = _by_stride([each for each in nest.open_loops if not nest.is_reduction(each)], compute.outputs[0])
    reduced = list(filter(nest.is_reduction, nest.open_loops))
    packed = {each.access for each in nest.packings} | {each for each in compute.inputs if _is_free(state, each)}
    reduced = next((_by_stride(reduced, each) for each in compute.inputs if each not in packed), reduced)
    once: list[Transformation] = [Pack(n) for n, each in enumerate(compute.inputs) if _is_free(state, each)]
    if (number := _panel(nest, lane_loop)) is None:
        yield (*once, *_ordered(kept + reduced), *_shared(nest, kept, sizes, target.threads))
        return
    panel = compute.inputs[number]
    once += [Prefetch(number, _PREFETCH_STEPS)] * (panel in packed and state.program.cold_weights)
    batch = [each for each in kept if each in panel.loops and each != lane_loop]
    rows = [each for each in kept if each not in panel.loops]
    in_l1, in_l2 = (_depth_tile(nest, reduced, sizes[lane_loop], size) for size in _panel_bytes(target))
    for order in ([*batch, lane_loop, *rows], [*batch, *rows, lane_loop]):
        first = (*once, *_ordered(order + reduced), *_shared(nest, order, sizes, target.threads))
        by_panels = order[-1] != lane_loop
        for count in () if panel in packed else (1, 4):  # a panel is copied just before the rows pass over it
            copy = (Tile(tuple(sorted((dict.fromkeys(batch, 1) | {lane_loop: count * sizes[lane_loop]}).items()))),)
            yield from ((*first, *depth, *copy, Pack(number)) for depth in ((), in_l2 * (not by_panels)))
        yield first
        other = rows[0] if by_panels else lane_loop  # its tile stays in the cache for the outer loop
        yield from ((*first, Tile(((other, count * sizes.get(other, 1)),))) for count in (4, 16))
        if by_panels and in_l1 and panel not in packed:
            yield (*first, *in_l1, Prefetch(number, _PREFETCH_STEPS))


def streaming_loops(state: State, tile: Steps, target: Target) -> Iterator[Steps]:
    """Loops that read a streamed matrix a few whole rows at a time. Without such a matrix, the usual loops."""
    nest, vectorize = state.nest, tile[-1]
    assert isinstance(vectorize, Vectorize)
    if (matrix := streamed_matrix(state, nest, target)) is None:
        yield from loops_around(state, tile, target)
        return
    kept = _by_stride([each for each in nest.open_loops if not nest.is_reduction(each)], matrix)
    depth, batch = matrix.byte_strides[1][1], [each for each in kept if each in matrix.loops][:-1]
    rows = Tile(tuple(sorted((dict.fromkeys(batch, 1) | {depth: _STREAMS}).items())))
    yield (*_ordered([*kept, depth]), *_shared(nest, kept, dict(vectorize.sizes), target.threads), rows)


def streamed_matrix(state: State, nest: Nest, target: Target) -> Access | None:
    """An input that is too large for L2 and used too seldom to repay a copy. The op's one sum runs over its rows."""
    compute, reduced = nest.compute, list(filter(nest.is_reduction, nest.open_loops))
    for each in compute.inputs if len(reduced) == 1 else ():
        size, over_rows = each.tensor.bytes, [loop for _, loop in each.byte_strides[1:2]] == reduced
        is_streamed = size > target.machine.caches[1] and compute.iterations * each.element_bytes <= _FEW_USES * size
        if is_streamed and over_rows and each.tensor not in state.program.constants:
            return each
    return None


def finishing_touches(state: State, steps: Steps) -> Iterator[Transformation]:
    """What gains a few percent on some CPUs. Each goes just before the last of `steps`, which is `vectorize`."""
    nest, vectorize = state.nest, steps[-1]
    assert isinstance(vectorize, Vectorize)
    if (number := _panel(nest, vectorize.sizes[0][0])) is None:
        return
    if not any(isinstance(step, Prefetch) for step in steps):
        yield Prefetch(number, _PREFETCH_STEPS // 2)
    orders = (step.order for step in steps if isinstance(step, Interchange))
    reduced = list(filter(nest.is_reduction, next(orders, nest.order)))
    if reduced and not any(isinstance(step, Unroll) for step in steps):
        yield Unroll(reduced[-1], _UNROLLED_STEPS)


def _panel(nest: Nest, lane_loop: int) -> int | None:
    """The input that is loaded as vectors, if several rows of the output pass over it."""
    kept = [each for each in nest.open_loops if not nest.is_reduction(each)]
    inputs = enumerate(nest.compute.inputs if nest.compute.updates and lane_loop in kept else ())
    return next((n for n, each in inputs if lane_loop in each.loops and not each.loops.issuperset(kept)), None)


def _panel_bytes(target: Target) -> tuple[int, int]:
    """What a panel may take of L1, and what four of them may each take of L2."""
    l1, l2, _ = target.machine.caches
    return l1 // 2, l2 // 16


def _depth_tile(nest: Nest, reduced: list[int], width: int, size: int) -> Steps:
    """A tile of the outermost reduction that keeps a panel within `size` bytes, if the whole is much larger."""
    step = nest.compute.widest_bytes * width * math.prod(nest.tile[loop] for loop in reduced[1:])
    depth = 1 << max(1, size // step).bit_length() - 1
    return (Tile(((reduced[0], depth),)),) if reduced and 2 * depth <= nest.tile[reduced[0]] else ()


def _by_stride(loops: list[int], access: Access) -> list[int]:
    """The longest first."""
    strides = {loop: stride for stride, loop in access.byte_strides}
    return sorted(loops, key=lambda loop: -strides.get(loop, 0))


def _ordered(loops: list[int]) -> Steps:
    return (Interchange(tuple(loops)),) if loops else ()


def _shared(nest: Nest, order: list[int], sizes: dict[int, int], threads: int) -> Steps:
    """The outermost loop that keeps the threads about equally busy."""
    if threads == 1 or nest.bands or nest.confined or not order:
        return ()

    def share(loop: int) -> int:
        return sizes.get(loop, 1) * -(-nest.tile[loop] // (sizes.get(loop, 1) * threads))

    loop = max(order, key=lambda loop: min(_GOOD_BALANCE, nest.tile[loop] / (share(loop) * threads)))
    return (Parallelize(((loop, share(loop)),)),)


def _size(nest: Nest, loop: int, wanted: int) -> int:
    return next(size for size in range(min(wanted, nest.tile[loop]), 0, -1) if nest.fits(loop, size))


def _is_free(state: State, access: Access) -> bool:
    """Whether it is worth packing, and would be packed once."""
    nest = state.nest
    is_whole = bool(nest.compute.updates) and not nest.bands and not nest.confined
    return is_whole and access.tensor in state.program.constants and len(access.loops) > 1
