from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from mlir_rl.ir.compute import MAX_LOOPS, Compute, Loop, neutral
from mlir_rl.ir.expr import Access, Tensor
from mlir_rl.ir.index import loop_index, weighted_sum
from mlir_rl.schedule.actions.flatten import TOUCHED
from mlir_rl.schedule.nest import Nest, Site
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import (
    Choice,
    Decisions,
    Menu,
    Transformation,
    check_loops,
    format_sizes,
    parse_one_size,
    require,
)

MAX_PARTIAL_BYTES = 64 << 20


@dataclass(frozen=True)
class Split(Transformation):
    """Reduce each chunk of a loop apart, in a new op, `<tag>.partial`. The current op combines the chunks.

    The new op's d0 is a parallel loop over the chunks, and its other loops follow, each one number higher.
    """

    name = "split"
    loop: int
    size: int

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        return cls(*parse_one_size(arguments))

    def arguments(self) -> list[str]:
        return format_sizes(((self.loop, self.size),))

    @classmethod
    def refusal(cls, state: State) -> str | None:
        nest = state.nest
        if not nest.untouched:
            return TOUCHED
        if not nest.compute.updates:
            return "the op is no reduction"
        if nest.compute.combiners is None:
            return "the reduction is not associative, so it keeps its order"
        if nest.site or f"{nest.tag}.partial" in state.nests:
            return "the op is part of another, or has been split already"
        return f"the op has {MAX_LOOPS} loops already" if len(nest.tile) >= MAX_LOOPS else None

    @classmethod
    def offered(cls, state: State, menu: Menu) -> bool:
        return len(state.nest.tile) < menu.max_loops and next(_loops(state.nest.compute, menu), None) is not None

    @classmethod
    def decide(cls, state: State, menu: Menu) -> Decisions[Self]:
        compute = state.nest.compute
        loop = yield Choice("loop", tuple(_loops(compute, menu)))
        return cls(loop, (yield Choice("size", tuple(_sizes(compute, menu, loop)), loop)))

    def answer(self, choice: Choice, state: State) -> int:
        return self.loop if choice.kind == "loop" else self.size

    def canonical(self, state: State) -> Self | None:
        check_loops(state, [self.loop])
        return self if 1 < self.size < state.nest.compute.extents[self.loop] else None

    def apply(self, state: State) -> State:
        nest = state.nest
        require(None if nest.is_reduction(self.loop) else f"d{self.loop} is no reduction")
        require(_size_refusal(nest.compute, self.loop, self.size))
        total, partial = _rewritten(nest.tag, nest.compute, self.loop, self.size)
        helper = Nest.of(nest.source, partial, "partial").confined_to(Site(nest.tag, 0), nest)
        return state.with_helper(nest.computing(total), helper)


def _loops(compute: Compute, menu: Menu) -> Iterator[int]:
    loops = (number for number, loop in enumerate(compute.loops) if loop.reduction)
    return (loop for loop in loops if any(_sizes(compute, menu, loop)))


def _sizes(compute: Compute, menu: Menu, loop: int) -> Iterator[int]:
    extent = compute.extents[loop]
    divisors = (size for size in menu.sizes if 1 < size < extent and extent % size == 0)
    return (size for size in divisors if not _size_refusal(compute, loop, size))


def _size_refusal(compute: Compute, loop: int, size: int) -> str | None:
    chunks, rest = divmod(compute.extents[loop], size)
    if rest:
        return f"{size} does not divide d{loop}'s {compute.extents[loop]} iterations"
    if chunks * sum(output.tensor.bytes for output in compute.outputs) > MAX_PARTIAL_BYTES:
        return f"the partial results would take more than {MAX_PARTIAL_BYTES >> 20} MiB"
    return None


@lru_cache(maxsize=4096)
def _rewritten(tag: str, compute: Compute, loop: int, size: int) -> tuple[Compute, Compute]:
    """The op that combines the chunks, and the one that reduces each."""
    assert compute.combiners is not None
    chunks = compute.extents[loop] // size
    kept = [number for number, each in enumerate(compute.loops) if not each.reduction and each.extent > 1]
    shape = (chunks, *(compute.extents[number] for number in kept))
    tensors = [Tensor(f"{tag}.chunks{each.slot}", shape, each.type) for each in compute.carried]

    moved = {number: loop_index(number + 1) for number in range(len(compute.loops))}
    moved[loop] = weighted_sum([(loop_index(0), size), (moved[loop], 1)])
    inside = (Loop(size, True) if number == loop else each for number, each in enumerate(compute.loops))
    partial = replace(
        compute.substitute(moved, (Loop(chunks, False), *inside)),
        outputs=tuple(Access(tensor, (loop_index(0), *(moved[number] for number in kept))) for tensor in tensors),
        starts=tuple(map(neutral, compute.combiners)),
        results=compute.carried,
    )
    loops = tuple(
        Loop(chunks if number == loop else 1, True) if each.reduction else each
        for number, each in enumerate(compute.loops)
    )
    updates = tuple(
        replace(combiner, operands=(carried, Access(tensor, tuple(map(loop_index, (loop, *kept))))))
        for combiner, carried, tensor in zip(compute.combiners, compute.carried, tensors, strict=True)
    )
    return replace(compute, loops=loops, updates=updates), partial
