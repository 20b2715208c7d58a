"""Convolutions and poolings, as linalg's named ops where there is one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlir_rl.importers.pytorch.emit.code import GraphValue, Shape, aten, rule, typed
from mlir_rl.importers.pytorch.emit.dtypes import extreme, opmath
from mlir_rl.importers.pytorch.emit.loops import dims, extract, full, gather, generate, generic, named
from mlir_rl.importers.pytorch.emit.reductions import best_along
from mlir_rl.importers.pytorch.emit.scalars import Scalar
from mlir_rl.importers.pytorch.emit.shapes import insert_slice, pad, reshape

_CONVOLUTIONS = {1: "conv_1d_ncw_fcw", 2: "conv_2d_nchw_fchw", 3: "conv_3d_ncdhw_fcdhw"}


class _Window(NamedTuple):
    """Each field has an entry for each spatial axis."""

    sizes: Shape
    strides: Shape
    padding: Shape
    dilations: Shape

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def attributes(self) -> str:
        gaps, strides = (f"dense<{list(each)}> : vector<{self.rank}xi64>" for each in (self.dilations, self.strides))
        return f"{{dilations = {gaps}, strides = {strides}}}"

    def reads(self, first_position: int, first_offset: int) -> list[str]:
        steps = enumerate(zip(self.strides, self.dilations, strict=True))
        return [f"d{first_position + n} * {stride} + d{first_offset + n} * {gap}" for n, (stride, gap) in steps]

    def padded(self, x: GraphValue, shape: Shape, filler: Any) -> GraphValue:
        """With `ceil_mode`, the last window can reach beyond the padding."""
        axes = zip(x.shape[-self.rank :], shape[-self.rank :], *self, strict=True)
        high = [max(low, (count - 1) * s + (k - 1) * d + 1 - size - low) for size, count, k, s, low, d in axes]
        return pad(x, self.padding, high, filler)


def _window(rank: int, sizes: Any, strides: Any, padding: Any, dilations: Any) -> _Window:
    """PyTorch takes one number for all axes, and no strides for windows that touch."""
    fields = ([each] if isinstance(each, int) else list(each) for each in (sizes, strides or sizes, padding, dilations))
    return _Window(*(each * (rank // len(each)) for each in fields))


@rule(aten.convolution.default)
def _convolution(
    out: Tensor,
    x: GraphValue,
    weight: GraphValue,
    bias: GraphValue | None,
    strides: Shape,
    padding: Shape,
    dilations: Shape,
    transposed: bool,
    _: Shape,
    groups: int,
) -> GraphValue:
    window = _window(x.rank - 2, weight.shape[2:], strides, padding, dilations)
    if window.rank > 1 or groups == 1:
        return _convolve(x, weight, bias, out.shape, window, transposed, groups)
    # linalg's named ops for groups are two-dimensional.
    window = _Window([*window.sizes, 1], [*window.strides, 1], [*window.padding, 0], [*window.dilations, 1])
    x, weight = (reshape(each, [*each.shape, 1]) for each in (x, weight))
    return reshape(_convolve(x, weight, bias, [*out.shape, 1], window, transposed, groups), out.shape)


def _convolve(
    x: GraphValue,
    weight: GraphValue,
    bias: GraphValue | None,
    shape: Shape,
    window: _Window,
    transposed: bool,
    groups: int,
) -> GraphValue:
    if transposed:
        weight, x = _mirrored(weight, groups), _spread(x, shape, window)
        window = window._replace(strides=[1] * window.rank)
    else:
        x = window.padded(x, shape, 0)
    if bias is None:
        start = full(x.code, shape, 0, x.dtype)
    else:
        start = x.code.empty(shape, x.dtype)
        text = f"linalg.broadcast ins({typed([bias])}) outs({typed([start])}) dimensions = {[0, *range(2, x.rank)]}"
        start = replace(start, name=x.code.assign(text))
    if groups == 1:
        return named(f"{_CONVOLUTIONS[window.rank]} {window.attributes}", [x, weight], start)
    if groups == x.shape[1] == shape[1] and window.rank == 2:
        return named(
            f"depthwise_conv_2d_nchw_chw {window.attributes}", [x, reshape(weight, [groups, *window.sizes])], start
        )
    x, start = (reshape(each, [each.shape[0], groups, each.shape[1] // groups, *each.shape[2:]]) for each in (x, start))
    weight = reshape(weight, [groups, weight.shape[0] // groups, *weight.shape[1:]])
    if window.rank == 2:
        return reshape(named(f"conv_2d_ngchw_gfchw {window.attributes}", [x, weight], start), shape)
    channel, loops = start.rank, start.rank + 1 + window.rank
    image = (x, ["d0", "d1", f"d{channel}", *window.reads(3, channel + 1)])
    inputs = [image, (weight, ["d1", "d2", *dims(1 + window.rank, channel)])]
    sums = generic(loops, inputs, [(start, dims(channel))], lambda a, b, total: total + a * b, range(channel, loops))
    return reshape(sums[0], shape)


def _mirrored(weight: GraphValue, groups: int) -> GraphValue:
    """The filters of the plain convolution that equals a transposed one."""
    channels, filters, *sizes = weight.shape
    channels //= groups

    def element(at: list[Scalar]) -> Scalar:
        first = [at[1], at[0]] if groups == 1 else [at[0] / filters * channels + at[1], at[0] % filters]
        return extract(weight, [*first, *(i.like(size - 1) - i for i, size in zip(at[2:], sizes, strict=True))])

    return generate(full(weight.code, [groups * filters, channels, *sizes], 0, weight.dtype), element)


def _spread(x: GraphValue, shape: Shape, window: _Window) -> GraphValue:
    """The input of that convolution: zeros between the elements and around them."""
    offsets, sizes, low, high = [0, 0], list(x.shape[:2]), [], []
    for size, count, width, stride, padding, gap in zip(x.shape[2:], shape[2:], *window, strict=True):
        needed, margin = count + (width - 1) * gap, (width - 1) * gap - padding
        offsets.append(max(margin, 0))
        low.append(min(margin, 0))
        sizes.append(max(needed - low[-1], offsets[-1] + (size - 1) * stride + 1))
        high.append(needed - low[-1] - sizes[-1])
    return pad(insert_slice(x, full(x.code, sizes, 0, x.dtype), offsets, [1, 1, *window.strides]), low, high, 0)


def _pool(x: GraphValue, shape: Shape, window: _Window, largest: bool) -> GraphValue:
    filler = extreme(x.dtype, False) if largest else 0
    # With `ceil_mode`, a lone window may be far larger than its input, and padding to its size would take gigabytes.
    axes = zip(x.shape[-window.rank :], shape[-window.rank :], *window, strict=True)
    window = window._replace(
        sizes=[min(k, -(-(size + 2 * low) // d)) if n == 1 else k for size, n, k, _, low, d in axes]
    )
    batched = [1] * (window.rank + 2 - x.rank)
    x = window.padded(reshape(x, [*batched, *x.shape]), shape, filler)
    start = full(x.code, [*batched, *shape], filler, x.dtype if largest else opmath(x.dtype))
    extents = x.code.empty(window.sizes, x.dtype)
    if window.rank == 2 and x.dtype.is_signed:
        return reshape(
            named(f"pooling_nchw_{'max' if largest else 'sum'} {window.attributes}", [x, extents], start), shape
        )

    def combine(each: Scalar, _: Scalar, total: Scalar) -> Scalar:
        return total.maximum(each) if largest else total + each.to(total.dtype)

    inputs = [(x, ["d0", "d1", *window.reads(2, x.rank)]), (extents, dims(window.rank, x.rank))]
    loops = x.rank + window.rank
    return reshape(generic(loops, inputs, [(start, dims(x.rank))], combine, range(x.rank, loops))[0], shape)


def _average_pool(
    rank: int,
    out: Tensor,
    x: GraphValue,
    sizes: Any,
    strides: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> GraphValue:
    window = _window(rank, sizes, strides, padding, 1)
    sums = _pool(x, out.shape, window, largest=False)

    def mean(at: list[Scalar], total: Scalar) -> Scalar:
        if divisor_override or not (ceil_mode or (any(window.padding) and not count_include_pad)):
            return total / (divisor_override or math.prod(window.sizes))
        count = at[0].like(1)
        for i, size, width, stride, low, _ in zip(at[-rank:], x.shape[-rank:], *window, strict=True):
            start, margin = i * stride - low, low if count_include_pad else 0
            count *= (start + width).minimum(size + margin) - start.maximum(-margin)
        return total / count.to(total.dtype)

    return generate(x.code.empty(out.shape, out.dtype), mean, [(sums, dims(x.rank))])


def _max_pool(
    rank: int,
    out: Any,
    x: GraphValue,
    sizes: Any,
    strides: Any = (),
    padding: Any = 0,
    dilations: Any = 1,
    _: bool = False,
) -> list[GraphValue]:
    window = _window(rank, sizes, strides, padding, dilations)

    def place(axis: int, position: Scalar, offset: Scalar) -> Scalar:
        _, stride, low, gap = (field[axis] for field in window)
        start = position * stride - low
        first, last = ((-start).maximum(0) + (gap - 1)) / gap, (-start + (x.shape[axis - rank] - 1)) / gap
        return start + offset.maximum(first).minimum(last) * gap

    return [_pool(x, out[0].shape, window, largest=True), _search_windows(x, out[0].shape, window.sizes, place)[1]]


def _adaptive_max_pool(out: Any, x: GraphValue, counts: Shape) -> list[GraphValue]:
    sizes = x.shape[-len(counts) :]
    if not any(size % count for size, count in zip(sizes, counts, strict=True)):
        return _max_pool(len(counts), out, x, [size // count for size, count in zip(sizes, counts, strict=True)])

    def place(axis: int, position: Scalar, offset: Scalar) -> Scalar:
        size, count = sizes[axis], counts[axis]
        return (position * size / count + offset).minimum((position * size + (size - 1)) / count)

    widths = [-(-size // count) + 1 for size, count in zip(sizes, counts, strict=True)]
    return _search_windows(x, out[0].shape, widths, place)


def _search_windows(
    x: GraphValue, shape: Shape, widths: Shape, place: Callable[[int, Scalar, Scalar], Scalar]
) -> list[GraphValue]:
    """Each window's maximum, and where that is in its plane. `place` repeats an element where a window is cut short."""
    rank = len(widths)

    def source(at: Sequence[Scalar], number: Scalar) -> list[Scalar]:
        offsets = [number / math.prod(widths[axis + 1 :]) % widths[axis] for axis in range(rank)]
        return [place(axis, at[axis - rank], offset) for axis, offset in enumerate(offsets)]

    def flat_position(at: list[Scalar], number: Scalar) -> Scalar:
        position = number.like(0)
        for size, i in zip(x.shape[-rank:], source(at, number), strict=True):
            position = position * size + i
        return position

    windows = gather(x, [*shape, math.prod(widths)], lambda at: [*at[: -rank - 1], *source(at[:-1], at[-1])])
    values, numbers = best_along(windows, x.rank, largest=True, last_nan=True)
    return [values, generate(x.code.empty(shape, torch.int64), flat_position, [(numbers, dims(x.rank))])]


for _rank in (2, 3):
    rule(getattr(aten, f"avg_pool{_rank}d").default)(partial(_average_pool, _rank))
    rule(getattr(aten, f"max_pool{_rank}d_with_indices").default)(partial(_max_pool, _rank))
    rule(getattr(aten, f"adaptive_max_pool{_rank}d").default)(_adaptive_max_pool)
