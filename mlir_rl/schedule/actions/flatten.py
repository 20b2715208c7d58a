from dataclasses import dataclass
from functools import lru_cache

from mlir_rl.ir.compute import Compute, Loop
from mlir_rl.ir.expr import Position
from mlir_rl.ir.index import digit, loop_index
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Transformation

TOUCHED = "it must come before the op's loops are tiled, reordered, packed or unrolled"


@dataclass(frozen=True)
class Flatten(Transformation):
    """Merge neighbouring loops that walk every operand as one. The inner loop keeps its name; the outer becomes 1."""

    name = "flatten"

    @classmethod
    def refusal(cls, state: State) -> str | None:
        if not state.nest.untouched:
            return TOUCHED
        return (
            None
            if _runs(state.nest.compute, state.nest.bound_loops)
            else "no two loops are contiguous in every operand"
        )

    def apply(self, state: State) -> State:
        return state.with_nest(state.nest.computing(flattened(state.nest.compute, state.nest.bound_loops)))


@lru_cache(maxsize=4096)
def flattened(compute: Compute, fixed: frozenset[int] = frozenset()) -> Compute:
    loops, indices = list(compute.loops), {}
    for run in _runs(compute, fixed):
        merged, inside = run[-1], 1
        for loop in reversed(run):
            extent = compute.extents[loop]
            indices[loop] = digit(loop_index(merged), inside, 0 if loop == run[0] else extent)
            loops[loop] = Loop(1, loops[loop].reduction)
            inside *= extent
        loops[merged] = Loop(inside, loops[merged].reduction)
    return compute.substitute(indices, tuple(loops))


@lru_cache(maxsize=4096)
def _runs(compute: Compute, fixed: frozenset[int]) -> list[list[int]]:
    """The runs of two or more loops that can become one."""
    positions = [access.flat for access in (*compute.outputs, *compute.reads)]
    positions += [node.index for node in compute.nodes if isinstance(node, Position)]
    fixed = fixed.union(*(position.digit_loops for position in positions))
    strides = [position.strides for position in positions]

    def continues(outer: int, inner: int) -> bool:
        alike = compute.loops[outer].reduction == compute.loops[inner].reduction and fixed.isdisjoint((outer, inner))
        return alike and all(each.get(outer, 0) == each.get(inner, 0) * compute.extents[inner] for each in strides)

    runs: list[list[int]] = []
    for loop in (loop for loop, extent in enumerate(compute.extents) if extent > 1):
        if runs and continues(runs[-1][-1], loop):
            runs[-1].append(loop)
        else:
            runs.append([loop])
    return [run for run in runs if len(run) > 1]
