"""The text of a function, and the tensors in it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from mlir_rl.importers.pytorch.emit.dtypes import SIGNLESS

aten = torch.ops.aten
Shape = Sequence[int]
Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
"""How each primitive op is written. A rule takes the op's traced result, and then the op's own arguments."""


class UnsupportedError(Exception):
    """A rule cannot write this use of its op. The message gives the cause alone."""


def rule(*ops: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def name(self) -> str:
        return f"%v{next(self._numbers)}"

    def assign(self, text: str) -> str:
        name = self.name()
        self.lines.append(f"{name} = {text}")
        return name

    def argument(self, shape: Shape, dtype: torch.dtype) -> GraphValue:
        return GraphValue(self, self.name(), tuple(shape), dtype)

    def tensor(self, text: str, shape: Shape, dtype: torch.dtype) -> GraphValue:
        """The result of an op whose text ends in the result's type, which is added here."""
        return GraphValue(self, self.assign(f"{text} {tensor_type(shape, SIGNLESS[dtype])}"), tuple(shape), dtype)

    def empty(self, shape: Shape, dtype: torch.dtype) -> GraphValue:
        return self.tensor("tensor.empty() :", shape, dtype)

    @contextmanager
    def region(self, head: str, like: Sequence[GraphValue], tail: str = "") -> Iterator[list[GraphValue]]:
        """An op with a region, whose ops are written in the block. Yields results of the types of `like`."""
        results = [self.argument(each.shape, each.dtype) for each in like]
        self.lines.append(f"{names(results)} = {head} {{")
        yield results
        self.lines.append(f"}}{tail}")


@dataclass(frozen=True, eq=False)
class GraphValue:
    """A tensor. Its MLIR type is signless, and `dtype` says how to read it."""

    code: Code
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def type(self) -> str:
        return tensor_type(self.shape, SIGNLESS[self.dtype])

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def tensor_type(shape: Shape, element: str) -> str:
    return f"tensor<{'x'.join([*map(str, shape), element])}>"


def names(values: Iterable[Any]) -> str:
    return ", ".join(each.name for each in values)


def types(values: Iterable[Any]) -> str:
    return ", ".join(each.type for each in values)


def typed(values: Sequence[Any]) -> str:
    return f"{names(values)} : {types(values)}"


def replaced(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    changed = list(items)
    changed[position] = item
    return changed
