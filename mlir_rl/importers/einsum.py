"""Contractions, written as in `numpy.einsum` or as mini_jit's trees."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlir_rl.errors import ProgramError
from mlir_rl.ir.builder import Builder, TensorValue
from mlir_rl.ir.program import Program
from mlir_rl.runtime.dtypes import DTYPES

MAX_LENGTH, MAX_DEPTH, MAX_OPERANDS = 10_000, 100, 64
_ELEMENTS = ("bf16", "f16", "f32", "f64", "i8", "i16", "i32", "i64", "ui8", "ui16", "ui32", "ui64")
_MAX_ELEMENTS = 1 << 56

Dim = int | str


class Tree(NamedTuple):
    """A leaf, with its place among the arguments; or the product of `children`, summed over the dims not in `dims`."""

    dims: tuple[Dim, ...]
    children: tuple[Tree, ...] = ()
    argument: int = 0

    @property
    def leaves(self) -> list[Tree]:
        return [leaf for child in self.children for leaf in child.leaves] or [self]


def from_einsum(expression: str, sizes: Sequence[int] | Mapping[Any, int], dtype: Any = "f32") -> Program:
    """`ij,jk->ik` with a size for each letter, or a tree such as `[2,0],[1,2]->[1,0]` with a size for each id."""
    tree = parse_einsum(expression)
    extents = _extents(tree.leaves, sizes, _title(expression))
    build = Builder(_element(dtype))
    arguments = [build.argument(*_shape(leaf, extents)) for leaf in tree.leaves]

    def value(node: Tree) -> TensorValue:
        if not node.children:
            return arguments[node.argument]
        inputs, shape = [value(child) for child in node.children], _shape(node, extents)
        subscripts = f"{','.join(spelled(child) for child in node.children)}->{spelled(node)}"
        if {dim for child in node.children for dim in child.dims} - set(node.dims):
            return build.product(subscripts, inputs, build.filled(shape))
        product = [f"arith.mul{build.suffix} %a, %b"] * (len(inputs) - 1)
        return build.generic(subscripts, inputs, build.empty(shape), product)

    def spelled(node: Tree) -> str:
        return "".join(chr(0x100 + list(extents).index(dim)) for dim in node.dims)

    result = value(_in_pairs(tree, extents) if len(tree.children) > 2 else tree)
    return Program.from_text(build.text(result), name="einsum")


def parse_einsum(expression: str) -> Tree:
    reader = _Reader(expression)
    tree = reader.tree(0) if reader.peek() == "[" else reader.subscripts()
    reader.expect("")
    return tree


def _title(expression: str) -> str:
    return f"einsum {expression[:60]!r}"


class _Reader:
    """Spaces do not matter. Positions in messages count from 1."""

    def __init__(self, expression: str) -> None:
        if not isinstance(expression, str) or len(expression) > MAX_LENGTH:
            raise ProgramError(f"einsum: the expression must be text of at most {MAX_LENGTH} characters")
        self._text, self._position, self._operands = expression, 0, 0

    def peek(self) -> str:
        while (character := self._text[self._position : self._position + 1]).isspace() or character == "\ufeff":
            self._position += 1
        return character

    def take(self, token: str) -> bool:
        found = self.peek() == token[:1] and self._text.startswith(token, self._position)
        self._position += len(token) * found
        return found

    def expect(self, token: str) -> None:
        if not self.take(token):
            raise self._unexpected(repr(token) if token else "the end")

    def subscripts(self) -> Tree:
        children = [self._leaf(self._letters())]
        while self.take(","):
            children.append(self._leaf(self._letters()))
        if not any(child.dims for child in children) and not self.peek():
            raise self._unexpected("subscripts such as ij,jk->ik")
        if self.take("->"):
            return self._node(self._letters(), children)
        dims = [str(dim) for child in children for dim in child.dims]
        return Tree(tuple(sorted(dim for dim in dims if dims.count(dim) == 1)), tuple(children))

    def tree(self, depth: int) -> Tree:
        if depth > MAX_DEPTH:
            raise self._error(f"it nests deeper than the limit of {MAX_DEPTH}", self._position)
        children = [self._child(depth)]
        if self.take(","):
            children.append(self._child(depth))
        self.expect("->")
        self.expect("[")
        return self._node(self._ids(), children)

    def _child(self, depth: int) -> Tree:
        self.expect("[")
        if self.peek() != "[":
            return self._leaf(self._ids())
        child = self.tree(depth + 1)
        self.expect("]")
        return child

    def _ids(self) -> dict[int, Dim]:
        """By position, up to and with the closing bracket."""
        ids: dict[int, Dim] = {}
        while not self.take("]"):
            if ids and not self.take(","):
                raise self._unexpected("',' or ']'")
            self.peek()
            rest = self._text[self._position : self._position + 6]
            if not (length := len(rest) - len(rest.lstrip("0123456789"))):
                raise self._unexpected("a dimension's id")
            ids[self._position] = int(rest[:length])
            self._position += length
        return ids

    def _letters(self) -> dict[int, Dim]:
        letters: dict[int, Dim] = {}
        while (letter := self.peek()).isascii() and letter.isalpha():
            letters[self._position] = letter
            self._position += 1
        if letter == ".":
            raise self._error("an ellipsis has no size; give each of its dimensions a letter", self._position)
        return letters

    def _leaf(self, dims: dict[int, Dim]) -> Tree:
        if self._operands == MAX_OPERANDS:
            raise self._error(f"it has more operands than the limit of {MAX_OPERANDS}", self._position)
        self._operands += 1
        return Tree(tuple(dims.values()), argument=self._operands - 1)

    def _node(self, dims: dict[int, Dim], children: list[Tree]) -> Tree:
        unused = {dim for child in children for dim in child.dims}
        for position, dim in dims.items():
            if dim not in unused:
                cause = "twice" if any(dim in child.dims for child in children) else "but in none of its inputs"
                raise self._error(f"dimension {dim} is in the output {cause}", position)
            unused.remove(dim)
        return Tree(tuple(dims.values()), tuple(children))

    def _unexpected(self, wanted: str) -> ProgramError:
        found = self.peek()
        return self._error(f"expected {wanted}, and found {repr(found) if found else 'the end'}", self._position)

    def _error(self, cause: str, position: int) -> ProgramError:
        return ProgramError(f"{_title(self._text)}, position {position + 1}: {cause}")


def _extents(leaves: list[Tree], sizes: Sequence[int] | Mapping[Any, int], title: str) -> dict[Dim, int]:
    if not isinstance(sizes, Mapping | list | tuple | np.ndarray):
        raise ProgramError(f"{title}: sizes must be a list by id or a dict by letter, not a {type(sizes).__name__}")
    given: Mapping[Any, Any] = sizes if isinstance(sizes, Mapping) else dict(enumerate(sizes))
    extents = {}
    for dim in dict.fromkeys(dim for leaf in leaves for dim in leaf.dims):
        if dim not in given:
            wanted = "a dict by letter" if isinstance(dim, str) else "a list by id"
            raise ProgramError(f"{title}: sizes has {len(given)} entries, and none for dimension {dim}; it is {wanted}")
        size = given[dim]
        if isinstance(size, bool) or not isinstance(size, numbers.Real) or size % 1 or float(size) < 1:
            raise ProgramError(f"{title}: the size of dimension {dim} must be a whole number above 0, not {size!r}")
        extents[dim] = int(float(size))
    return extents


def _shape(node: Tree, extents: Mapping[Dim, int]) -> tuple[int, ...]:
    shape = tuple(extents[dim] for dim in node.dims)
    if math.prod(shape) > _MAX_ELEMENTS:
        raise ProgramError(f"einsum: a tensor of shape {shape} is too large to address")
    return shape


def _element(dtype: Any) -> str:
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    for element in _ELEMENTS:
        if name in (element, DTYPES[element]):
            return element
    raise ProgramError(f"einsum: dtype must be one of {', '.join(_ELEMENTS)}, not {dtype!r}")


def _in_pairs(tree: Tree, extents: Mapping[Dim, int]) -> Tree:
    """Contract two operands at a time, in the order that NumPy finds cheapest."""
    subscripts = (
        ",".join("".join(map(str, child.dims)) for child in tree.children) + f"->{''.join(map(str, tree.dims))}"
    )
    arrays = (np.broadcast_to(np.int8(0), _shape(child, extents)) for child in tree.children)
    (_, *path), _ = np.einsum_path(subscripts, *arrays, optimize=("greedy", _MAX_ELEMENTS))
    pending = list(tree.children)
    for step in path:
        chosen = [pending.pop(number) for number in sorted(step, reverse=True)][::-1]
        while len(chosen) > 1:
            pair, chosen = chosen[:2], chosen[2:]
            wanted = {dim for other in (tree, *pending, *chosen) for dim in other.dims}
            dims = dict.fromkeys(dim for child in pair for dim in child.dims if dim in wanted)
            chosen.insert(0, Tree(tuple(dims), tuple(pair)))
        pending += chosen
    return pending[0]._replace(dims=tree.dims)
