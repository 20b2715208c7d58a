"""Ops that only move elements."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor

from mlir_rl.importers.pytorch.emit.code import GraphValue, Shape, UnsupportedError, aten, replaced, rule, typed, types
from mlir_rl.importers.pytorch.emit.dtypes import Number
from mlir_rl.importers.pytorch.emit.loops import cast, dims, elementwise, extract, full, gather, generate, generic
from mlir_rl.importers.pytorch.emit.scalars import Scalar, constant

prims = torch.ops.prims


def reshape(x: GraphValue, shape: Shape) -> GraphValue:
    """Merge only the axes that must be, since merging those of a slice takes a copy."""
    if tuple(shape) == x.shape:
        return x
    if not x.size:
        return x.code.empty(shape, x.dtype)
    cuts = sorted((set(accumulate(x.shape, mul)) & set(accumulate(shape, mul))) - {1})
    common = tuple(cut // before for cut, before in zip(cuts, [1, *cuts], strict=False))

    def groups(sizes: Shape) -> list[list[int]]:
        ends = list(accumulate(sizes, mul))
        return [
            [axis for axis, end in enumerate(ends) if low < end <= cut]
            for cut, low in zip(cuts, [0, *cuts], strict=False)
        ]

    if common != x.shape:
        x = x.code.tensor(f"tensor.collapse_shape {x.name} {groups(x.shape)} : {x.type} into", common, x.dtype)
    if common != tuple(shape):
        text = f"tensor.expand_shape {x.name} {groups(shape)} output_shape {list(shape)} : {x.type} into"
        x = x.code.tensor(text, shape, x.dtype)
    return x


def permute(x: GraphValue, order: Sequence[int]) -> GraphValue:
    if list(order) == list(range(x.rank)):
        return x
    output = x.code.empty([x.shape[axis] for axis in order], x.dtype)
    text = f"linalg.transpose ins({typed([x])}) outs({typed([output])}) permutation = {list(order)}"
    return replace(output, name=x.code.assign(text))


def expand(x: GraphValue, shape: Shape) -> GraphValue:
    if x.size == math.prod(shape):
        return reshape(x, shape)
    kept = [axis for axis, size in enumerate(x.shape, len(shape) - x.rank) if size == shape[axis]]
    source = (reshape(x, [shape[axis] for axis in kept]), [f"d{axis}" for axis in kept])
    return generic(len(shape), [source], [(x.code.empty(shape, x.dtype), dims(len(shape)))], lambda each, _: each)[0]


def _box(offsets: Sequence[int | str], sizes: Shape, steps: Shape | None) -> str:
    return f"[{', '.join(map(str, offsets))}] {list(sizes)} {list(steps or [1] * len(sizes))}"


def extract_slice(x: GraphValue, offsets: Sequence[int | str], sizes: Shape, steps: Shape | None = None) -> GraphValue:
    return x.code.tensor(f"tensor.extract_slice {x.name}{_box(offsets, sizes, steps)} : {x.type} to", sizes, x.dtype)


def insert_slice(
    part: GraphValue, x: GraphValue, offsets: Sequence[int | str], steps: Shape | None = None
) -> GraphValue:
    text = f"tensor.insert_slice {part.name} into {x.name}{_box(offsets, part.shape, steps)} : {part.type} into"
    return x.code.tensor(text, x.shape, x.dtype) if part.size else x


def narrow(x: GraphValue, axis: int, start: int, size: int, step: int = 1) -> GraphValue:
    offsets, steps = replaced([0] * x.rank, axis, start), replaced([1] * x.rank, axis, step if size > 1 else 1)
    return extract_slice(x, offsets, replaced(x.shape, axis, size), steps)


def concatenate(parts: Sequence[GraphValue], axis: int) -> GraphValue:
    shape = replaced(parts[0].shape, axis, sum(each.shape[axis] for each in parts))
    text = f"tensor.concat dim({axis}) {', '.join(each.name for each in parts)} : ({types(parts)}) ->"
    return parts[0].code.tensor(text, shape, parts[0].dtype)


def pad(x: GraphValue, low: Shape, high: Shape, number: Number) -> GraphValue:
    """Pad the last axes. A negative width crops."""
    low, high = ([0] * (x.rank - len(widths)) + list(widths) for widths in (low, high))
    shape = [sum(sizes) for sizes in zip(x.shape, low, high, strict=True)]
    kept = [size + min(before, 0) + min(after, 0) for size, before, after in zip(x.shape, low, high, strict=True)]
    if any(size <= 0 for size in kept):
        return full(x.code, shape, number, x.dtype)
    if tuple(kept) != x.shape:
        x = extract_slice(x, [max(-before, 0) for before in low], kept)
    if kept == shape:
        return x
    filler, output = constant(x.code, number, x.dtype), x.code.argument(shape, x.dtype)
    head = f"tensor.pad {x.name} low{[max(each, 0) for each in low]} high{[max(each, 0) for each in high]}"
    with x.code.region(head, [output], f" : {x.type} to {output.type}") as results:
        indices = ", ".join(f"{x.code.name()}: index" for _ in shape)
        x.code.lines += [f"^bb0({indices}):", f"tensor.yield {typed([filler])}"]
    return results[0]


@rule(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.clone.default, aten.alias.default)
@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.detach.default, aten.lift_fresh_copy.default)
@rule(prims.view_of.default, prims.collapse_view.default, prims.split_dim.default, prims.squeeze.default)
def _reshape(out: Tensor, x: GraphValue, *_: Any, **__: Any) -> GraphValue:
    return reshape(x, out.shape)


@rule(aten._to_copy.default, prims.convert_element_type.default)
def _convert(out: Tensor, x: GraphValue, *_: Any, **__: Any) -> GraphValue:
    return cast(x, out.dtype)


@rule(aten.view.dtype)
def _bitcast(out: Tensor, x: GraphValue, dtype: torch.dtype) -> GraphValue:
    if dtype.itemsize != x.dtype.itemsize:
        raise UnsupportedError("the two types differ in size")
    if torch.bool in (dtype, x.dtype):
        return cast(x, dtype)
    return elementwise(lambda element: element.convert("bitcast", dtype), [x], dtype)


@rule(aten.copy.default)
def _copy(out: Tensor, _: GraphValue, source: GraphValue, *__: Any) -> GraphValue:
    return expand(cast(source, out.dtype), out.shape)


@rule(aten.expand.default)
def _expand(out: Tensor, x: GraphValue, *_: Any, **__: Any) -> GraphValue:
    return expand(x, out.shape)


@rule(aten.repeat.default)
def _repeat(out: Tensor, x: GraphValue, counts: Shape) -> GraphValue:
    sizes = [1] * (len(counts) - x.rank) + list(x.shape)
    groups = [[size] if count == 1 else [count, size] for count, size in zip(counts, sizes, strict=True)]
    spaced = reshape(x, [each for group in groups for each in [1, group[-1]][-len(group) :]])
    return reshape(expand(spaced, [each for group in groups for each in group]), out.shape)


@rule(prims.broadcast_in_dim.default)
def _broadcast_in_dim(out: Tensor, x: GraphValue, shape: Shape, axes: Sequence[int]) -> GraphValue:
    sizes = dict(zip(axes, x.shape, strict=True))
    return expand(reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@rule(aten.permute.default)
def _permute(out: Tensor, x: GraphValue, order: Sequence[int]) -> GraphValue:
    return permute(x, [axis % x.rank for axis in order])


@rule(aten.slice.Tensor)
def _slice(
    out: Tensor, x: GraphValue, dim: int = 0, start: int | None = None, end: Any = None, step: int = 1
) -> GraphValue:
    return narrow(x, dim, range(x.shape[dim])[start:end:step].start, out.shape[dim], step)


@rule(aten.select.int)
def _select(out: Tensor, x: GraphValue, dim: int, index: int | GraphValue) -> GraphValue:
    if isinstance(index, int):
        return reshape(narrow(x, dim, index % x.shape[dim], 1), out.shape)
    axis = dim % x.rank
    return gather(x, out.shape, lambda at, i: [*at[:axis], wrapped(i, x.shape[axis]), *at[axis:]], [(index, [])])


def wrapped(index: Scalar, size: int) -> Scalar:
    """A negative index counts from the end. One that is out of range stays so."""
    index = index.to(torch.int64)
    return (index < 0).select(index + size, index)


@rule(aten.slice_scatter.default)
def _slice_scatter(
    out: Tensor, x: GraphValue, part: GraphValue, dim: int = 0, start: int | None = None, end: Any = None, step: int = 1
) -> GraphValue:
    offsets = replaced([0] * x.rank, dim, range(x.shape[dim])[start:end:step].start)
    return insert_slice(cast(part, x.dtype), x, offsets, replaced([1] * x.rank, dim, step))


@rule(aten.select_scatter.default)
def _select_scatter(out: Tensor, x: GraphValue, part: GraphValue, dim: int, index: int) -> GraphValue:
    return _slice_scatter(out, x, reshape(part, replaced(x.shape, dim, 1)), dim, index)


@rule(aten.cat.default)
def _cat(out: Tensor, parts: Sequence[GraphValue], dim: int = 0) -> GraphValue:
    return concatenate([cast(each, out.dtype) for each in parts if each.size], dim % out.dim())


@rule(aten.constant_pad_nd.default)
def _pad(out: Tensor, x: GraphValue, widths: Sequence[int], value: Number = 0) -> GraphValue:
    return pad(x, widths[::2][::-1], widths[1::2][::-1], value)


@rule(aten.flip.default)
def _flip(out: Tensor, x: GraphValue, axes: Sequence[int]) -> GraphValue:
    flipped = {axis % max(x.rank, 1) for axis in axes}

    def element(at: list[Scalar]) -> Scalar:
        return extract(x, [i.like(x.shape[n] - 1) - i if n in flipped else i for n, i in enumerate(at)])

    return generate(full(x.code, x.shape, 0, x.dtype), element)  # Stored schedules count the fill among the tags.


@rule(aten.tril.default)
def _tril(out: Tensor, x: GraphValue, diagonal: int = 0) -> GraphValue:
    output = x.code.empty(x.shape, x.dtype)
    return generate(output, lambda at, each: (at[-1] - at[-2] <= diagonal).select(each, 0), [(x, dims(x.rank))])


@rule(aten.triu.default)
def _triu(out: Tensor, x: GraphValue, diagonal: int = 0) -> GraphValue:
    output = x.code.empty(x.shape, x.dtype)
    return generate(output, lambda at, each: (at[-1] - at[-2] >= diagonal).select(each, 0), [(x, dims(x.rank))])


@rule(aten.diagonal.default)
def _diagonal(out: Tensor, x: GraphValue, offset: int = 0, dim1: int = 0, dim2: int = 1) -> GraphValue:
    shifts = {dim1 % x.rank: max(-offset, 0), dim2 % x.rank: max(offset, 0)}

    def source(at: list[Scalar]) -> list[Scalar]:
        others = iter(at)
        return [at[-1] + shifts[axis] if axis in shifts else next(others) for axis in range(x.rank)]

    return gather(x, out.shape, source)


@rule(aten.unfold.default)
def _unfold(out: Tensor, x: GraphValue, dim: int, size: int, step: int) -> GraphValue:
    if not x.rank:
        return reshape(x, out.shape)
    return gather(x, out.shape, lambda at: replaced(at[:-1], dim, at[dim % x.rank] * step + at[-1]))
