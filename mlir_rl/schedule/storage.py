"""Which tensors have buffers of their own, and which are stored inside others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from mlir_rl.ir.expr import Constant, Tensor
from mlir_rl.ir.views import View

if TYPE_CHECKING:
    from mlir_rl.ir.program import Program

Shape = tuple[int, ...]


class Border(NamedTuple):
    """A box of a buffer that holds a constant."""

    offsets: Shape
    shape: Shape
    value: Constant


class Embedding(NamedTuple):
    """A tensor's place in the buffer of its pad or concatenation, which then copies nothing."""

    whole: Tensor
    offsets: Shape
    borders: tuple[Border, ...] = ()
    """What the tensor's producer writes besides."""


class Storage(NamedTuple):
    escaping: frozenset[Tensor]
    """The results that are needed even when no nest reads them."""
    views: Mapping[Tensor, View]
    """Those that still run, by their results."""
    embedded: Mapping[Tensor, Embedding]

    @classmethod
    def of(cls, program: Program) -> Storage:
        return cls(program.escaping, program.views, {})

    def views_of(self, tensor: Tensor, program: Program) -> list[Tensor]:
        return [each for each in program.viewed_as.get(tensor, ()) if each in self.views]

    def without_unread(self, tensor: Tensor, program: Program, readers: Mapping[Tensor, frozenset[str]]) -> Storage:
        """Drop the view that makes `tensor` if nothing uses it any more, and so on with its sources."""
        storage, pending = self, [tensor]
        while pending:
            tensor = pending.pop()
            if tensor in program.pinned or tensor in storage.embedded or storage.views_of(tensor, program):
                continue
            if tensor in storage.escaping:
                storage = storage._replace(escaping=storage.escaping - {tensor})
            if tensor in storage.views and not readers.get(tensor):
                views = dict(storage.views)
                pending += views.pop(tensor).sources
                storage = storage._replace(views=views)
        return storage


def borders_around(offsets: Shape, inner: Shape, whole: Shape, value: Constant) -> list[Border]:
    """Boxes that cover all of `whole` but `inner`. The outer dimensions go first, so that rows stay long."""
    borders = []
    for dim, (low, size) in enumerate(zip(offsets, inner, strict=True)):
        for start, length in ((0, low), (low + size, whole[dim] - low - size)):
            if length:
                corner = (*offsets[:dim], start, *(0 for _ in whole[dim + 1 :]))
                borders.append(Border(corner, (*inner[:dim], length, *whole[dim + 1 :]), value))
    return borders
