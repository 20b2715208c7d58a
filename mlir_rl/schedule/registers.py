"""Limits on a register tile. They keep compile times short, and are the same on every machine."""

from mlir_rl.schedule.nest import Nest

REFERENCE_VECTOR_BYTES = 64
MAX_VECTORS = 32
MAX_TILE_ELEMENTS = MAX_VECTORS * REFERENCE_VECTOR_BYTES
MAX_TILE_LOOPS = 3
MAX_BODY_OPS = 2048


def overflow(nest: Nest, registers: tuple[int, ...], vector_loop: int | None) -> str | None:
    """Why this register tile is too large, if it is."""
    compute = nest.compute
    lanes = REFERENCE_VECTOR_BYTES // compute.widest_bytes
    vectors = copies = 1
    loops = 0
    for loop, size in enumerate(registers):
        if size > 1:
            unit = lanes if loop == vector_loop else 1
            full, remainder = -(-size // unit), -(-(compute.extents[loop] % size) // unit)
            copies *= full + remainder
            if loop == vector_loop or not compute.loops[loop].reduction:
                vectors *= full
                loops += 1
    if loops > MAX_TILE_LOOPS:
        return f"a register tile spans at most {MAX_TILE_LOOPS} loops"
    if vectors > MAX_VECTORS:
        return (
            f"the register tile needs {vectors} vectors of {REFERENCE_VECTOR_BYTES} bytes; the limit is {MAX_VECTORS}"
        )
    if copies > 2 and copies * compute.hot_cost > MAX_BODY_OPS:
        return f"the body would be spelled out to more than {MAX_BODY_OPS} ops"
    return None
