"""The scalar computation of an op, as a graph of expressions."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from mlir_rl.ir.index import Index, weighted_sum


@cache
def element_bytes(element: str) -> int:
    """The storage size of an MLIR scalar type such as `f32`, `i1` or `index`."""
    return 8 if element == "index" else max(1, int(element.lstrip("bfisu")) // 8)


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


class Tensor(NamedTuple):
    """A tensor, memref or scalar that ops read or write. The name is unique in its program."""

    name: str
    shape: tuple[int, ...]
    element: str

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * element_bytes(self.element)

    @property
    def type_text(self) -> str:
        return "x".join([*map(str, self.shape), self.element])


@dataclass(frozen=True)
class Access:
    """One element of a tensor for each iteration."""

    tensor: Tensor
    indices: tuple[Index, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """It is pickled with the access, so it cannot use the hash of a string, which differs between processes."""
        return hash((zlib.crc32(self.tensor.name.encode()), self.tensor.shape, self.indices))

    @property
    def type(self) -> str:
        return self.tensor.element

    @cached_property
    def element_bytes(self) -> int:
        return element_bytes(self.tensor.element)

    @cached_property
    def strides(self) -> dict[int, int]:
        """The elements that each loop steps over, in the linear part of `flat`."""
        return self.flat.strides

    @cached_property
    def byte_strides(self) -> list[tuple[int, int]]:
        """`(bytes, loop)`, shortest first. A loop that is read through digits counts as its shortest."""
        strides = {loop: abs(stride) for loop, stride in self.strides.items()}
        for term, coefficient in sorted(self.flat.digits, key=lambda pair: abs(pair[1])):
            strides = dict.fromkeys(term.inner.loops, abs(coefficient)) | strides
        return sorted((stride * self.element_bytes, loop) for loop, stride in strides.items())

    @cached_property
    def first_steps(self) -> dict[int, int]:
        """The bytes from each loop's first element to its second. Unlike `strides`, they count the lowest digits."""
        steps = self.strides.copy()
        for term, coefficient in (pair for pair in self.flat.digits if pair[0].divisor == 1):
            for loop, stride in term.inner.strides.items():
                steps[loop] = steps.get(loop, 0) + coefficient * stride
        return {loop: abs(step) * self.element_bytes for loop, step in steps.items()}

    @cached_property
    def digit_loops(self) -> frozenset[int]:
        return self.flat.digit_loops

    @cached_property
    def flat(self) -> Index:
        """The element's position in a dense row-major buffer."""
        return weighted_sum(zip(self.indices, row_major_strides(self.tensor.shape), strict=True))

    @cached_property
    def loops(self) -> frozenset[int]:
        return self.flat.loops

    @cached_property
    def unit_stride_loop(self) -> int | None:
        """The loop that walks through neighbouring elements. Of several, as in a window, the first."""
        return next((loop for loop, stride in self.flat.strides.items() if stride == 1), None)

    def matrix(self, loop_count: int) -> list[list[int]]:
        """A row for each tensor dimension: each loop's coefficient, then the constant. Digits are left out."""
        return [[*(index.strides.get(loop, 0) for loop in range(loop_count)), index.offset] for index in self.indices]

    def substitute(self, loops: Mapping[int, Index]) -> Access:
        return Access(self.tensor, tuple(index.substitute(loops) for index in self.indices))

    def simplified(self, extents: Sequence[int]) -> Access:
        return Access(self.tensor, tuple(index.simplified(extents) for index in self.indices))

    @cached_property
    def is_plain(self) -> bool:
        """Whether each dimension that has several elements is indexed by a loop alone."""
        return all(
            size == 1 or index.loop is not None for index, size in zip(self.indices, self.tensor.shape, strict=True)
        )

    def __str__(self) -> str:
        return f"{self.tensor.name}[{', '.join(map(str, self.indices))}]"


@dataclass(frozen=True)
class Constant:
    attribute: str
    """As MLIR writes it: `1.5 : f32`."""
    type: str


@dataclass(frozen=True)
class Position:
    """The value of an index expression (`linalg.index`)."""

    index: Index
    type: str = "index"


@dataclass(frozen=True)
class Carried:
    """The running value of one of a reduction's accumulators."""

    slot: int
    type: str


@dataclass(frozen=True, eq=False)
class Apply:
    """An `arith` or `math` op. Compared by identity: by value, shared operands would be visited exponentially."""

    name: str
    operands: tuple[Expr, ...]
    type: str
    attributes: tuple[tuple[str, str], ...] = ()


Expr = Access | Constant | Position | Carried | Apply


def postorder(roots: Iterable[Expr]) -> list[Expr]:
    """Every node once, operands first. Iterative, since bodies may be thousands of ops deep."""
    done: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if node in done:
            continue
        if expanded or not isinstance(node, Apply):
            done[node] = None
        else:
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
    return list(done)


def rewrite(roots: Sequence[Expr], change: Callable[[Expr], Expr]) -> tuple[Expr, ...]:
    """Rebuild the graph from its leaves, passing each node through `change`."""
    new: dict[Expr, Expr] = {}
    for node in postorder(roots):
        if isinstance(node, Apply):
            operands = tuple(new[operand] for operand in node.operands)
            new[node] = change(Apply(node.name, operands, node.type, node.attributes))
        else:
            new[node] = change(node)
    return tuple(new[root] for root in roots)


def substitute_loops(roots: Sequence[Expr], loops: Mapping[int, Index]) -> tuple[Expr, ...]:
    def change(node: Expr) -> Expr:
        if isinstance(node, Access):
            return node.substitute(loops)
        return Position(node.index.substitute(loops)) if isinstance(node, Position) else node

    return rewrite(roots, change)


def accesses_in(nodes: Iterable[Expr]) -> tuple[Access, ...]:
    return tuple(node for node in nodes if isinstance(node, Access))
