"""Limits on a register tile. They keep compile times short, and are the same on every machine."""

from collections.abc import Callable

from mlir_rl.schedule.nest import Nest

REFERENCE_VECTOR_BYTES = 64
MAX_VECTORS = 32
MAX_TILE_LOOPS = 3
MAX_BODY_OPS = 2048

_Usage = tuple[int, int, int]
"""The loops that the accumulators span, the vectors that they fill, and the copies of the body."""


def overflow(nest: Nest, registers: tuple[int, ...], vector_loop: int | None) -> str | None:
    """Why this register tile is too large, if it is."""
    return _excess(nest, _usage(nest, registers, vector_loop))


def room_for(nest: Nest, registers: tuple[int, ...], vector_loop: int | None, loop: int) -> Callable[[int], bool]:
    """Whether the tile can take a size in `loop`, which it does not span yet."""
    usage = _usage(nest, registers, vector_loop)
    return lambda size: not _excess(nest, _grown(nest, usage, loop, size, vector_loop))


def _usage(nest: Nest, registers: tuple[int, ...], vector_loop: int | None) -> _Usage:
    usage = (0, 1, 1)
    for loop, size in enumerate(registers):
        if size > 1:
            usage = _grown(nest, usage, loop, size, vector_loop)
    return usage


def _grown(nest: Nest, usage: _Usage, loop: int, size: int, vector_loop: int | None) -> _Usage:
    (loops, vectors, copies), (extent, reduction) = usage, nest.compute.loops[loop]
    unit = REFERENCE_VECTOR_BYTES // nest.compute.widest_bytes if loop == vector_loop else 1
    full, remainder = -(-size // unit), -(-(extent % size) // unit)
    if reduction and loop != vector_loop:
        return loops, vectors, copies * (full + remainder)
    return loops + 1, vectors * full, copies * (full + remainder)


def _excess(nest: Nest, usage: _Usage) -> str | None:
    loops, vectors, copies = usage
    if loops > MAX_TILE_LOOPS:
        return f"a register tile spans at most {MAX_TILE_LOOPS} loops"
    if vectors > MAX_VECTORS:
        return f"the register tile needs {vectors} vectors of 64 bytes; the limit is {MAX_VECTORS}"
    if copies > 2 and copies * nest.compute.hot_cost > MAX_BODY_OPS:
        return f"the body would be unrolled to more than {MAX_BODY_OPS} ops"
    return None
