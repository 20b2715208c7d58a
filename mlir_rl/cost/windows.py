"""The loads that the steps of an unrolled window have in common."""

import math

from mlir_rl.cost.traffic import footprint
from mlir_rl.ir.expr import Access
from mlir_rl.schedule.tree import LoopTree


def unrolled_reads(tree: LoopTree, access: Access, lanes: int) -> tuple[float, int]:
    """How many elements one lane of a register tile loads, and how many it would if its steps shared none."""
    distinct, most = _distinct_reads(tree, access)
    shares = access not in tree.copies and not _feeds_several_vectors(tree, access, lanes)
    return min(distinct, most) if shares else most, most


def is_reloaded(tree: LoopTree, access: Access, lanes: int) -> bool:
    """Whether each step loads its scalars anew, since keeping them for later steps would push accumulators out.

    A load then feeds two vectors or more, and so costs no time. With narrower tiles, sharing is worth its spills.
    """
    distinct, most = _distinct_reads(tree, access)
    return distinct < most and access not in tree.copies and _feeds_several_vectors(tree, access, lanes)


def _feeds_several_vectors(tree: LoopTree, access: Access, lanes: int) -> bool:
    sizes, loop, _ = tree.kernel
    if loop is None or loop in access.loops or tree.compute.loops[loop].reduction:
        return False
    return sizes[loop] > lanes and sizes[loop] % lanes == 0


def _distinct_reads(tree: LoopTree, access: Access) -> tuple[float, int]:
    spelled = [1 if loop == tree.kernel.vector_loop else size for loop, size in enumerate(tree.kernel.sizes)]
    distinct = footprint(access, spelled, joins_within=0)
    return distinct.runs * distinct.run / access.element_bytes, math.prod([spelled[loop] for loop in access.loops])
