"""Evaluating the body of a linalg op on many points of its loops at once."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from mlir_rl.reference.attributes import IndexMap
from mlir_rl.reference.frame import Frame
from mlir_rl.reference.interval import Array, Interval
from mlir_rl.reference.nodes import Node
from mlir_rl.reference.tensors import window

Tile = Sequence[range]
"""A part of each loop. An array on a tile has an axis for each loop, of length 1 where it does not follow that loop."""


def cut(tile: Tile, sizes: dict[int, int]) -> Iterator[Tile]:
    """Smaller tiles, in the order of the loops. A loop that `sizes` lacks stays whole."""
    parts = (
        [whole[start : start + sizes[loop]] for start in range(0, len(whole), sizes[loop])]
        if loop in sizes
        else [whole]
        for loop, whole in enumerate(tile)
    )
    return product(*parts)


def fitting_sizes(tile: Tile, arrays: Sequence[frozenset[int]], order: Sequence[int], most: int) -> dict[int, int]:
    """Halve loops, in `order`, until no array on one of these sets of loops has over `most` elements."""
    sizes = {loop: len(each) for loop, each in enumerate(tile)}
    for loops in arrays:
        for loop in (loop for loop in order if loop in loops):
            while sizes[loop] > 1 and math.prod(sizes[each] for each in loops) > most:
                sizes[loop] = -(-sizes[loop] // 2)
    return sizes


def positions(tile: Tile) -> list[Array]:
    return [
        np.arange(each.start, each.stop).reshape(-1, *[1] * (len(tile) - 1 - loop))[(None,) * loop]
        for loop, each in enumerate(tile)
    ]


def _view(array: Array, index_map: IndexMap, tile: Tile) -> tuple[Array, Any]:
    """An array, and an index into it that gives the tile's elements."""
    if not index_map.is_linear:
        return array, index_map(positions(tile))
    shape = [len(each) if loop in index_map.loops else 1 for loop, each in enumerate(tile)]
    return window(array, index_map([each.start for each in tile]), shape, index_map.matrix), ...


def read(source: Interval, index_map: IndexMap, tile: Tile) -> Interval:
    def elements(array: Array) -> Array:
        view, index = _view(array, index_map, tile)
        return view[index]

    return source.moved(elements).tidied()


def write(target: Interval, index_map: IndexMap, tile: Tile, source: Interval, is_blank: bool) -> None:
    """The radii of a target that `is_blank` are all 0."""
    pairs = [(target.value, source.value), (target.radius, source.spread)]
    for array, values in pairs[: 1 if is_blank and source.radius is None else 2]:
        assert array is not None
        view, index = _view(array, index_map, tile)
        view[index] = values


class Formula:
    """The part of an op's body that some of its values depend on."""

    def __init__(self, op: Node, values: Sequence[int]) -> None:
        (block,) = op.blocks
        self._maps: list[IndexMap] = op.attributes["indexing_maps"]
        self._values, self._block, self._nodes = values, block, block.leading_to(set(values))
        used = set(values).union(*(node.reads for node in self._nodes))
        self.operands = [number for number, argument in enumerate(block.arguments) if argument in used]
        self._indexed = {
            each.attributes["dim"] for node in self._nodes for each in node.walk() if each.name == "linalg.index"
        }
        self.loops = frozenset(self._indexed).union(*(self._maps[number].loops for number in self.operands))

    def on(
        self, frame: Frame, operands: Sequence[Interval], tile: Tile, carried: dict[int, Interval]
    ) -> list[Interval]:
        """`carried` stands in for some of the operands, by their numbers."""
        for number in self.operands:
            value = carried[number] if number in carried else read(operands[number], self._maps[number], tile)
            frame.values[self._block.arguments[number]] = value
        frame.positions = positions(tile) if self._indexed else ()
        for node in self._nodes:
            frame.step(node)
        return [frame.values[value] for value in self._values]
