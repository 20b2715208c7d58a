"""What a loop nest computes, apart from the order in which it does so."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from mlir_rl.ir.expr import (
    Access,
    Apply,
    Carried,
    Constant,
    Expr,
    Tensor,
    accesses_in,
    element_bytes,
    postorder,
    rewrite,
    substitute_loops,
)
from mlir_rl.ir.index import Index

MAX_LOOPS = 16

COMBINERS = {
    "arith.addf": "add",
    "arith.addi": "add",
    "arith.mulf": "mul",
    "arith.muli": "mul",
    "arith.maximumf": "maximumf",
    "arith.minimumf": "minimumf",
    "arith.maxnumf": "maxnumf",
    "arith.minnumf": "minnumf",
    "arith.maxsi": "maxsi",
    "arith.minsi": "minsi",
    "arith.maxui": "maxui",
    "arith.minui": "minui",
    "arith.andi": "and",
    "arith.ori": "or",
    "arith.xori": "xor",
}
"""Associative and commutative ops, with their names in the vector dialect."""

_MATH_COST = 24
_INFINITY_BITS = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0x7F800000, "f64": 0x7FF << 52}
# Lanes past the end of a vector hold zeros, and dividing an integer by zero traps.
_TRAPPING = frozenset(
    f"arith.{name}" for name in ("divsi", "divui", "remsi", "remui", "ceildivsi", "ceildivui", "floordivsi")
) | {"math.ipowi"}


class Loop(NamedTuple):
    extent: int
    reduction: bool

    @property
    def kind(self) -> str:
        return "reduction" if self.reduction else "parallel"


@dataclass(frozen=True, eq=False)
class Compute:
    """For each point of the parallel loops:

        carried = starts
        for each point of the reduction loops: carried = updates
        outputs = results

    An elementwise op has no `starts` or `updates`. A plain reduction's `results` are its `Carried` values.
    """

    loops: tuple[Loop, ...]
    outputs: tuple[Access, ...]
    results: tuple[Expr, ...]
    starts: tuple[Expr, ...] = ()
    updates: tuple[Expr, ...] = ()

    @cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(loop.extent for loop in self.loops)

    @cached_property
    def iterations(self) -> int:
        return math.prod(self.extents)

    @cached_property
    def carried(self) -> tuple[Carried, ...]:
        return tuple(Carried(slot, start.type) for slot, start in enumerate(self.starts))

    @cached_property
    def nodes(self) -> list[Expr]:
        return postorder((*self.updates, *self.starts, *self.results))

    @cached_property
    def hot_nodes(self) -> list[Expr]:
        """What runs in every iteration."""
        return postorder(self.updates or self.results)

    @cached_property
    def hot_cost(self) -> int:
        """Roughly how many instructions one iteration takes."""
        ops = [node.name for node in self.hot_nodes if isinstance(node, Apply)]
        return max(2, sum(_MATH_COST if name.startswith("math.") else 1 for name in ops))

    @cached_property
    def inputs(self) -> tuple[Access, ...]:
        """What is read in every iteration."""
        return accesses_in(self.hot_nodes)

    @cached_property
    def input_set(self) -> frozenset[Access]:
        return frozenset(self.inputs)

    @cached_property
    def reads(self) -> tuple[Access, ...]:
        """`inputs`, and what `starts` and `results` read besides."""
        return accesses_in(self.nodes)

    @cached_property
    def read_tensors(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(access.tensor for access in self.reads))

    @cached_property
    def widest_bytes(self) -> int:
        """The element size that decides how many lanes a vector has."""
        return max(element_bytes(access.type) for access in (*self.outputs, *self.inputs))

    @cached_property
    def combiners(self) -> tuple[Apply, ...] | None:
        """The op that folds into each accumulator, or None when the reduction must keep its order."""
        found = []
        for slot, update in enumerate(self.updates):
            if not isinstance(update, Apply) or update.name not in COMBINERS:
                return None
            others = [operand for operand in update.operands if operand != Carried(slot, update.type)]
            if len(others) != 1 or any(isinstance(node, Carried) for node in postorder(others)):
                return None
            found.append(update)
        return tuple(found)

    @cached_property
    def can_spill(self) -> bool:
        """Whether unfinished accumulators fit in the outputs, as splitting a reduction across tiles needs."""
        return [start.type for start in self.starts] == [output.type for output in self.outputs]

    @cached_property
    def can_trap(self) -> bool:
        return any(isinstance(node, Apply) and node.name in _TRAPPING for node in self.nodes)

    def rewritten(self, change: Callable[[Expr], Expr]) -> Compute:
        return self._with_roots(rewrite(self._roots, change))

    def substitute(self, indices: Mapping[int, Index], loops: tuple[Loop, ...]) -> Compute:
        """The same computation over other loops."""
        outputs = tuple(output.substitute(indices) for output in self.outputs)
        return replace(self._with_roots(substitute_loops(self._roots, indices)), loops=loops, outputs=outputs)

    def without_unit_loops(self) -> Compute:
        """With no index that follows a loop of one iteration."""
        units = {loop: Index() for loop, extent in enumerate(self.extents) if extent == 1}
        return self.substitute(units, self.loops) if units else self

    @property
    def _roots(self) -> tuple[Expr, ...]:
        return (*self.starts, *self.updates, *self.results)

    def _with_roots(self, roots: tuple[Expr, ...]) -> Compute:
        count = len(self.starts)
        return replace(self, starts=roots[:count], updates=roots[count : 2 * count], results=roots[2 * count :])


def neutral(combiner: Apply) -> Constant:
    """The value that `combiner` leaves its other operand unchanged with."""
    kind, element = COMBINERS[combiner.name], combiner.type
    bits = 1 if element == "i1" else 8 * element_bytes(element)
    sign = 1 << (bits - 1)
    if element in _INFINITY_BITS:
        infinity = _INFINITY_BITS[element]
        floats = {"add": "-0.0", "mul": "1.0", "maximumf": hex(infinity | sign), "minimumf": hex(infinity)}
        # maxnumf and minnumf ignore a NaN.
        return Constant(f"{floats.get(kind, hex(sign - 1))} : {element}", element)
    value = {"mul": 1, "and": -1, "minui": -1, "maxsi": -sign, "minsi": sign - 1}.get(kind, 0)
    return Constant(f"{value} : {element}", element)
