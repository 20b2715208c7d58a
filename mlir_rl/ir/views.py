"""The tensor ops that compute nothing: reshapes and slices, which are index maps, and pads and concatenations."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlir import ir

from mlir_rl.ir.bindings import body_of, defined_by
from mlir_rl.ir.expr import Access, Constant, Tensor, row_major_strides
from mlir_rl.ir.index import Index, loop_index, weighted_sum

_RESHAPES = ("tensor.collapse_shape", "tensor.expand_shape")
VIEWS = (*_RESHAPES, "tensor.extract_slice", "tensor.concat", "tensor.pad")


class Alias(NamedTuple):
    """A reshape or a slice."""

    element: Access
    """The source's element, with the result's dimensions as its loops."""

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return (self.element.tensor,)


class Join(NamedTuple):
    """A pad or a concatenation, whose result has each source in a box of its own."""

    sources: tuple[Tensor, ...]
    offsets: tuple[tuple[int, ...], ...]
    border: Constant | None
    """What a pad puts around its source."""


View = Alias | Join


def read_view(op: ir.Operation, tensor_of: Callable[[ir.Value], Tensor]) -> View | None:
    """None for any other op, and for one with dynamic or empty parts."""
    values = [*op.operands, *op.results]
    if op.name not in VIEWS or not all(map(_is_static, values)):
        return None
    if op.name in _RESHAPES:
        return Alias(_reshaped(tensor_of(op.operands[0]), op))
    if op.name == "tensor.extract_slice":
        return Alias(_sliced(tensor_of(op.operands[0]), op))
    if op.name == "tensor.concat":
        dim, sources = op.attributes["dim"].value, tuple(map(tensor_of, op.operands))
        starts = (sum(each.shape[dim] for each in sources[:number]) for number in range(len(sources)))
        rank = op.result.type.rank
        return Join(sources, tuple(tuple(start * (n == dim) for n in range(rank)) for start in starts), None)
    if op.name == "tensor.pad" and defined_by(value := body_of(op).operations[-1].operands[0], "arith.constant"):
        low, source = tuple(op.attributes["static_low"]), tensor_of(op.operands[0])
        if min((*low, *op.attributes["static_high"]), default=0) >= 0:
            return Join((source,), (low,), Constant(str(value.owner.attributes["value"]), source.element))
    return None


def _is_static(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType) and all(size > 0 for size in value.type.shape)


def _reshaped(source: Tensor, op: ir.Operation) -> Access:
    shape, groups = op.result.type.shape, [[dim.value for dim in group] for group in op.attributes["reassociation"]]
    if not groups:  # one side has no dimensions
        return Access(source, (Index(),) * len(source.shape))
    if op.name == "tensor.expand_shape":
        return Access(source, tuple(_position(group, shape) for group in groups))
    indices: list[Index] = []
    for dim, group in enumerate(groups):
        sizes = [source.shape[each] for each in group]
        indices += (loop_index(dim).digit(*pair, shape) for pair in zip(row_major_strides(sizes), sizes, strict=True))
    return Access(source, tuple(indices))


def _position(dims: Sequence[int], shape: Sequence[int]) -> Index:
    return weighted_sum(zip(map(loop_index, dims), row_major_strides([shape[dim] for dim in dims]), strict=True))


def _sliced(source: Tensor, op: ir.Operation) -> Access:
    """A slice may drop dimensions of size 1."""
    long_dims = (dim for dim, size in enumerate(op.result.type.shape) if size > 1)
    boxes = zip(*(op.attributes[f"static_{name}"] for name in ("offsets", "sizes", "strides")), strict=True)
    return Access(
        source, tuple(Index(((next(long_dims), step),) if size > 1 and step else (), at) for at, size, step in boxes)
    )
