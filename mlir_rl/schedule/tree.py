"""The loop tree: what a scheduled op runs, in order.

The emitter, the cost model, the observation and the renderer all read this, so that they agree on what a schedule does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from mlir_rl.ir.compute import Compute, Loop
from mlir_rl.ir.expr import Access, Tensor
from mlir_rl.ir.index import loop_index
from mlir_rl.schedule.actions.flatten import flattened
from mlir_rl.schedule.nest import Nest, Site
from mlir_rl.schedule.state import State
from mlir_rl.schedule.storage import Border


class For(NamedTuple):
    """It covers `span` iterations of `loop`, `step` at a time, and encloses every node that follows it."""

    loop: int
    span: int
    step: int
    band: int | None
    """None for the inner loops, which step from one register tile to the next."""
    reduction: bool
    parallel: bool = False
    accumulating: bool = False
    """Whether accumulators stay in registers while it runs, as they do in the innermost reduction loops."""

    @property
    def trips(self) -> int:
        return -(-self.span // self.step)


class Copy(NamedTuple):
    """Packs a tile of an input into the order in which the loops after it read it."""

    access: Access
    tile: tuple[int, ...]
    once: bool
    """Whether the copy is of a whole constant, and so is made on the first call alone."""


class Producer(NamedTuple):
    """Computes what the nodes after it read of another op's results."""

    tree: LoopTree


class Prefetch(NamedTuple):
    """Asks the cache for what the microkernel will read of an input, `distance` steps of `along` later."""

    access: Access
    along: For
    distance: int
    reuses: tuple[For, ...] = ()
    """The loops that pass over one panel of packed weights. With any, each pass fetches its share of the next panel."""


class Microkernel(NamedTuple):
    """Computes one register tile."""

    sizes: tuple[int, ...]
    vector_loop: int | None
    order: tuple[int, ...]
    """Of the loops, as the tile is unrolled."""


Node = For | Copy | Producer | Prefetch | Microkernel


@dataclass(frozen=True)
class LoopTree:
    """Trees compare by value, so that a schedule which changes one op reuses what is known about the others."""

    tag: str
    compute: Compute
    tile: tuple[int, ...]
    """What one run of the tree covers of each loop. It is less than the whole only inside another op's tile."""
    nodes: tuple[Node, ...]
    """Outermost first. The last is the microkernel."""
    site: Site | None
    fused: tuple[str, ...]
    once: bool = False
    """Whether it only feeds a copy that is made once."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.compute, self.tile, self.nodes))

    @cached_property
    def loops(self) -> list[For]:
        return [node for node in self.nodes if isinstance(node, For)]

    @cached_property
    def copies(self) -> dict[Access, Copy]:
        return {node.access: node for node in self.nodes if isinstance(node, Copy)}

    @cached_property
    def kernel(self) -> Microkernel:
        assert isinstance(self.nodes[-1], Microkernel)
        return self.nodes[-1]

    @cached_property
    def inner_tile(self) -> tuple[int, ...]:
        """What the inner loops cover."""
        spans = {each.loop: each.span for each in self.loops if each.band is None}
        return tuple(spans.get(loop, 1) for loop in range(len(self.tile)))

    @property
    def confined(self) -> bool:
        return self.site is not None and self.site.level > 0

    def loops_after(self, node: Node) -> list[For]:
        return [each for each in self.nodes[self.nodes.index(node) :] if isinstance(each, For)]


def loop_trees(state: State) -> dict[str, LoopTree]:
    """A tree for each op. One with a `site` is also a node of its host's."""
    members: dict[tuple[str, int], list[Nest]] = defaultdict(list)
    for nest in state.producers_first([nest for nest in state.nests.values() if nest.site]):
        assert nest.site is not None
        members[nest.site[:2]].append(nest)
    trees: dict[str, LoopTree] = {}
    return {tag: _lowered(nest, members, trees) for tag, nest in state.nests.items()}


def _lowered(nest: Nest, members: Mapping[tuple[str, int], list[Nest]], trees: dict[str, LoopTree]) -> LoopTree:
    if nest.tag not in trees:
        producers = {
            level: [_lowered(each, members, trees) for each in members.get((nest.tag, level), ())]
            for level in (range(len(nest.bands) + 1) if members else ())
        }
        trees[nest.tag] = loop_tree(nest, producers)
    return trees[nest.tag]


def loop_tree(nest: Nest, producers: Mapping[int, Sequence[LoopTree]] | None = None) -> LoopTree:
    """`producers` are the trees to run inside each number of bands."""
    nodes: list[Node] = []
    spans = list(nest.outer_tile)
    for level, band in enumerate((*nest.bands, None)):
        if producers:
            nodes += map(Producer, producers.get(level, ()))
        if nest.packings:
            nodes += [Copy(each.access, tuple(spans), each.once) for each in nest.packings if each.level == level]
        for loop, step in band.steps if band else ():
            nodes.append(For(loop, spans[loop], step, level, nest.is_reduction(loop), bool(band and band.parallel)))
            spans[loop] = step
    nodes += _inner_loops(nest)
    for access, distance in nest.prefetches:
        moving = [node for node in nodes if isinstance(node, For) and node.loop in access.loops and node.trips > 1]
        is_kept = any(each.access == access and each.once for each in nest.packings)
        nodes += [Prefetch(access, along, distance, _reuses(nodes, access) * is_kept) for along in moving[-1:]]
    nodes.append(Microkernel(nest.registers, nest.vector_loop, nest.order))
    return LoopTree(nest.tag, nest.compute, nest.outer_tile, tuple(nodes), nest.site, nest.fused, nest.once)


def _reuses(nodes: Sequence[Node], access: Access) -> tuple[For, ...]:
    """The loops right around the accumulating ones that do not move through `access`."""
    outer = (node for node in nodes[::-1] if isinstance(node, For) and not node.accumulating and node.trips > 1)
    return tuple(takewhile(lambda level: level.loop not in access.loops and not level.parallel, outer))[::-1]


def border_tree(whole: Tensor, border: Border, lanes: int) -> LoopTree:
    """Fills one box of a pad."""
    indices = tuple(loop_index(dim)._replace(offset=offset) for dim, offset in enumerate(border.offsets))
    loops = tuple(Loop(size, False) for size in border.shape)
    nest = Nest.of("border", flattened(Compute(loops, (Access(whole, indices),), (border.value,)).without_unit_loops()))
    if (loop := nest.compute.outputs[0].unit_stride_loop) is not None:
        sizes = tuple(min(2 * lanes, size) if each == loop else 1 for each, size in enumerate(nest.tile))
        nest = nest._replace(registers=sizes, vector_loop=loop)
    return loop_tree(nest)


def _inner_loops(nest: Nest) -> list[For]:
    """Reductions go innermost where accumulators have to stay in registers."""
    sink = nest.vector_loop is not None or nest.unrolled or not nest.compute.can_spill
    loops, accumulating = [], True
    for loop in reversed(sorted(nest.open_loops, key=nest.is_reduction) if sink else nest.open_loops):
        reduction = nest.is_reduction(loop)
        accumulating &= reduction
        loops.append(For(loop, nest.tile[loop], nest.registers[loop], None, reduction, False, accumulating))
    return loops[::-1]
