"""Reading and writing at positions that tensors give. An index out of range stays so, and the kernel raises."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlir_rl.importers.pytorch.emit.code import GraphValue, Shape, UnsupportedError, aten, replaced, rule
from mlir_rl.importers.pytorch.emit.dtypes import Number, extreme, opmath
from mlir_rl.importers.pytorch.emit.loops import (
    broadcast_access,
    broadcast_shape,
    cast,
    dims,
    elementwise,
    extract,
    full,
    gather,
    generate,
    generic,
    repeat,
)
from mlir_rl.importers.pytorch.emit.pointwise import floor_divide
from mlir_rl.importers.pytorch.emit.reductions import Combiner
from mlir_rl.importers.pytorch.emit.scalars import Scalar
from mlir_rl.importers.pytorch.emit.shapes import expand, extract_slice, insert_slice, permute, reshape, wrapped

Indices = Sequence[GraphValue | None]
_COMBINERS: dict[str | None, Combiner] = {
    **dict.fromkeys(("add", "sum", "mean"), operator.add),
    **dict.fromkeys(("multiply", "prod"), operator.mul),
    "amax": Scalar.maximum,
    "amin": Scalar.minimum,
}


def _at_least_1d(x: GraphValue) -> GraphValue:
    return reshape(x, x.shape or [1])


def _is_mask(index: GraphValue | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@rule(aten.embedding.default)
def _embedding(out: Tensor, table: GraphValue, index: GraphValue, *_: Any) -> GraphValue:
    return gather(table, out.shape, lambda at, row: [row, at[-1]], [(index, dims(index.rank))])


@rule(aten.index_select.default)
def _index_select(out: Tensor, x: GraphValue, dim: int, index: GraphValue) -> GraphValue:
    x, index = _at_least_1d(x), _at_least_1d(index)
    shape = replaced(x.shape, dim, index.size)
    return reshape(gather(x, shape, lambda at, i: replaced(at, dim, i), [(index, [f"d{dim % x.rank}"])]), out.shape)


@rule(aten.gather.default)
def _gather(out: Tensor, x: GraphValue, dim: int, index: GraphValue, sparse_grad: bool = False) -> GraphValue:
    x, index = _at_least_1d(x), _at_least_1d(index)
    zeros = full(x.code, index.shape, 0, x.dtype)  # Stored schedules count this op among the tags.
    picked = generate(zeros, lambda at, i: extract(x, replaced(at, dim, i)), [(index, dims(index.rank))])
    return reshape(picked, out.shape)


def _layout(x: GraphValue, indices: Indices) -> tuple[dict[int, GraphValue], list[int], int]:
    """The index of each indexed axis, the other axes, and how many of those precede the indices' own in the result."""
    indexed = {axis: index for axis, index in enumerate(indices) if index is not None}
    are_adjacent = max(indexed) - min(indexed) < len(indexed)
    return indexed, [axis for axis in range(x.rank) if axis not in indexed], min(indexed) if are_adjacent else 0


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(out: Tensor, x: GraphValue, indices: Indices) -> GraphValue:
    indexed, others, before = _layout(x, indices)
    after = before + out.dim() - len(others)

    def source(at: list[Scalar], *picked: Scalar) -> list[Scalar]:
        position = dict(zip(others, at[:before] + at[after:], strict=True))
        position |= {axis: wrapped(i, x.shape[axis]) for axis, i in zip(indexed, picked, strict=True)}
        return [position[axis] for axis in range(x.rank)]

    return gather(x, out.shape, source, [broadcast_access(each, out.shape[:after]) for each in indexed.values()])


def _write_rows(
    x: GraphValue, rows: GraphValue, place: Callable[[Scalar], list[Scalar]], combine: Combiner | None
) -> GraphValue:
    """Write `rows[k]` at the leading indices `place(k)` of `x`, in order, so that the last write to a place holds."""
    row_shape = rows.shape[1:]

    def write_element(number: Scalar, target: GraphValue) -> list[GraphValue]:
        position, new = place(number), extract(rows, [number])
        if combine:
            new = combine(extract(target, position).to(opmath(x.dtype)), new.to(opmath(x.dtype))).to(x.dtype)
        indices = ", ".join(each.as_index() for each in position)
        return [x.code.tensor(f"tensor.insert {new.name} into {target.name}[{indices}] :", x.shape, x.dtype)]

    def write_row(number: Scalar, target: GraphValue) -> list[GraphValue]:
        zeros: list[int | str] = [0] * len(row_shape)
        offsets = [*(each.as_index() for each in place(number)), *zeros]
        sizes = [1] * (x.rank - len(row_shape)) + list(row_shape)
        new = reshape(extract_slice(rows, [number.as_index(), *zeros], [1, *row_shape]), sizes)
        if combine:
            old, wide = (extract_slice(target, offsets, sizes), dims(x.rank)), opmath(x.dtype)
            (new,) = generic(x.rank, [(new, dims(x.rank))], [old], lambda a, b: combine(b.to(wide), a.to(wide)))
        return [insert_slice(new, target, offsets)]

    return repeat(rows.shape[0], [x], write_row if row_shape else write_element)[0] if rows.size else x


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _put(x: GraphValue, indices: Indices, values: GraphValue, combine: Combiner | None, wraps: bool) -> GraphValue:
    indexed, others, before = _layout(x, indices)
    common, rest = broadcast_shape(list(indexed.values())), [x.shape[axis] for axis in others]
    count, after = math.prod(common), before + len(common)
    if not count:
        return x
    values = expand(cast(values, x.dtype), [*rest[:before], *common, *rest[before:]])
    rows = permute(values, [*range(before, after), *range(before), *range(after, values.rank)])
    flat = {axis: reshape(expand(index, common), [count]) for axis, index in indexed.items()}

    def place(number: Scalar) -> list[Scalar]:
        picked = {axis: extract(index, [number]) for axis, index in flat.items()}
        return [wrapped(i, x.shape[axis]) if wraps else i for axis, i in picked.items()]

    order = [*indexed, *others]
    return permute(_write_rows(permute(x, order), reshape(rows, [count, *rest]), place, combine), _inverse(order))


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(
    out: Tensor, x: GraphValue, indices: Indices, values: GraphValue, accumulate: bool = False
) -> GraphValue:
    if not any(map(_is_mask, indices)):
        return _put(x, indices, values, operator.add if accumulate else None, wraps=True)
    (axis, mask), *more = _layout(x, indices)[0].items()
    trailing = x.rank - axis - mask.rank
    leading_sizes: Shape = values.shape[: max(values.rank - trailing, 0)]
    if more or math.prod(leading_sizes) != 1:
        raise UnsupportedError("it needs the number of elements that a mask selects; use torch.where or masked_scatter")

    def element(old: Scalar, chosen: Scalar, new: Scalar) -> Scalar:
        return chosen.to(torch.bool).select(old + new if accumulate else new, old)

    values = reshape(cast(values, x.dtype), values.shape[len(leading_sizes) :])
    return elementwise(element, [x, reshape(mask, [*mask.shape, *[1] * trailing]), values])


def _along(x: GraphValue, dim: int, index: GraphValue, values: GraphValue, combine: Combiner | None) -> GraphValue:
    """Write whole slices, as `index_add` does."""
    target = _at_least_1d(x)
    indices = [*[None] * (dim % target.rank), _at_least_1d(index)]
    return reshape(_put(target, indices, values, combine, wraps=False), x.shape)


def _elements(x: GraphValue, dim: int, index: GraphValue, values: GraphValue, combine: Combiner | None) -> GraphValue:
    """Write single elements, as `scatter` does."""
    if not index.size:
        return x
    target, index, values = map(_at_least_1d, (x, index, values))
    rows = reshape(extract_slice(values, [0] * values.rank, index.shape), [index.size])

    def place(number: Scalar) -> list[Scalar]:
        at = [number / math.prod(index.shape[axis + 1 :]) % size for axis, size in enumerate(index.shape)]
        return replaced(at, dim, extract(index, at))

    return reshape(_write_rows(target, rows, place, combine), x.shape)


@rule(aten.index_copy.default)
def _index_copy(out: Tensor, x: GraphValue, dim: int, index: GraphValue, values: GraphValue) -> GraphValue:
    return _along(x, dim, index, values, None)


@rule(aten.index_add.default)
def _index_add(
    out: Tensor, x: GraphValue, dim: int, index: GraphValue, values: GraphValue, alpha: Number = 1
) -> GraphValue:
    return _along(x, dim, index, values, lambda old, new: old + (new if alpha == 1 else new * alpha))


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(
    out: Tensor, x: GraphValue, dim: int, index: GraphValue, values: GraphValue | Number, reduce: str | None = None
) -> GraphValue:
    values = values if isinstance(values, GraphValue) else full(x.code, index.shape, values, x.dtype)
    return _elements(x, dim, index, values, _COMBINERS.get(reduce))


@rule(aten.scatter_add.default)
def _scatter_add(out: Tensor, x: GraphValue, dim: int, index: GraphValue, values: GraphValue) -> GraphValue:
    return _elements(x, dim, index, values, operator.add)


def _reduce_into(
    write: Callable[..., GraphValue],
    out: Tensor,
    x: GraphValue,
    dim: int,
    index: GraphValue,
    values: GraphValue,
    reduce: str,
    **options: bool,
) -> GraphValue:
    include_self = options.get("include_self", True)
    if not include_self:
        neutral = {"prod": 1, "amax": extreme(x.dtype, False), "amin": extreme(x.dtype, True)}.get(reduce, 0)
        x = write(x, dim, index, full(x.code, values.shape, neutral, x.dtype), None)
    x = write(x, dim, index, values, _COMBINERS[reduce])
    if reduce != "mean":
        return x
    ones = full(x.code, values.shape, 1, torch.int64)
    counts = write(full(x.code, x.shape, include_self, torch.int64), dim, index, ones, operator.add)

    def mean(total: Scalar, count: Scalar) -> Scalar:
        total = total.to(opmath(x.dtype))
        divisor = count.maximum(1).to(total.dtype)
        return total / divisor if total.is_float else floor_divide(total, divisor)

    return elementwise(mean, [x, counts])


rule(aten.scatter_reduce.two)(partial(_reduce_into, _elements))
rule(aten.index_reduce.default)(partial(_reduce_into, _along))
