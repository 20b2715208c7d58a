"""The state of one run of the interpreter."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlir_rl.reference.interval import Array, Interval
from mlir_rl.reference.nodes import Block, Function, Node, NoRuleError

Rule = Callable[..., Any]
"""Takes the frame, the node and its operands. Gives an interval, a list of them, or None."""


class UndecidedError(Exception):
    """On these inputs, rounding decides what is written to memory."""


@dataclass
class Frame:
    function: Function
    rules: Mapping[str, Rule]
    weights: Sequence[Interval]
    values: dict[int, Interval] = field(default_factory=dict)
    globals: dict[str, Interval] = field(default_factory=dict)
    bounds_errors: bool = True
    """Whether sums get radii. Without them a run costs half as much."""
    positions: Sequence[Array] = ()
    """Those of the loops of the op whose body is running. It runs on many of their points at once."""
    active: Array | None = None
    """Among those points, the ones that have taken this branch."""
    overrun: int | None = None
    """The least size of a dimension that an index was out of the range of."""
    in_place: set[Node] = field(default_factory=set)
    """The nodes that read or update a tensor which a running loop has its own copy of."""
    steps_left: float = math.inf

    def run(self, block: Block, arguments: Sequence[Interval]) -> list[Interval]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        for node in block.nodes:
            self.step(node)
            self.forget(block.last_uses[node])
        return [self.values[value] for value in block.terminator.operands]

    def step(self, node: Node) -> None:
        self.spend(1)
        operands = [self.values[value] for value in node.operands]
        results = self.rules[node.name](self, node, *operands)
        for number, result in zip(
            node.results, [results] if isinstance(results, Interval) else results or (), strict=True
        ):
            if result.radius is not None and not result.sources:
                result = result._replace(sources=frozenset().union(*(each.sources for each in operands)))
            self.values[number] = result

    def spend(self, steps: int) -> None:
        self.steps_left -= steps
        self.foresee(0)

    def foresee(self, steps: int) -> None:
        if steps > self.steps_left:
            raise NoRuleError("so many sequential steps")

    def forget(self, values: Sequence[int]) -> None:
        for value in values:
            self.values.pop(value, None)

    def is_reached(self, where: Array) -> bool:
        return bool(np.any(where if self.active is None else where & self.active))

    def note_overrun(self, where: Array, size: int) -> None:
        if self.is_reached(where):
            self.overrun = size if self.overrun is None else min(size, self.overrun)

    @contextmanager
    def restricted(self, where: Array) -> Iterator[None]:
        before = self.active
        self.active = where if before is None else before & where
        yield
        self.active = before

    def store(self, memref: Interval, place: Any, source: Interval) -> None:
        if self.active is not None and not self.active.all():
            raise UndecidedError
        memref.write(place, source)
