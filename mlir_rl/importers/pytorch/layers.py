"""The layers of networks, in primitive ops. Half types are widened wherever PyTorch's kernels do that."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from mlir_rl.importers.pytorch.emit.dtypes import opmath

aten = torch.ops.aten


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """One matrix product, whatever the rank of `x`."""
    rows, columns = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), (weight if weight.dim() == 2 else weight[None]).T
    product = torch.mm(rows, columns) if bias is None else torch.addmm(bias, rows, columns)
    return product.reshape((*x.shape[:-1], *weight.shape[:-1]))


def _addmm(bias: Tensor, x: Tensor, y: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    return NotImplemented if beta == alpha == 1 else decomposition_table[aten.addmm.default](bias, x, y, beta, alpha)


def _batch_norm(
    x: Tensor, gain: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, _: float, epsilon: float
) -> tuple[Tensor, ...]:
    """One product and one sum, by factors that are constant."""
    scale = torch.rsqrt(_widened(variance) + epsilon) * (1 if gain is None else gain)
    shift = (0 if bias is None else bias) - mean * scale
    channels = (-1, *[1] * (x.dim() - 2))
    return (x * scale.reshape(channels) + shift.reshape(channels)).to(x.dtype), x.new_empty(0), x.new_empty(0)


def _layer_norm(
    x: Tensor, shape: Sequence[int], gain: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, ...]:
    axes, count, wide = list(range(-len(shape), 0)), math.prod(shape), _widened(x)
    mean = wide.sum(axes, keepdim=True) / count
    centered = wide - mean
    scale = torch.rsqrt((centered * centered).sum(axes, keepdim=True) / count + epsilon)
    normal = centered * scale
    normal = normal if gain is None else normal * gain
    return tuple(each.to(x.dtype) for each in (normal if bias is None else normal + bias, mean, scale))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = (_widened(query) @ _widened(key).mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        scores = scores + (torch.where(attn_mask, scores.new_zeros(()), -math.inf) if is_bool else attn_mask)
    # The two clamps make a row that is masked whole give zeros, as in PyTorch.
    limits = torch.finfo(scores.dtype)
    shares = torch.exp(scores - scores.amax(-1, keepdim=True).clamp(min=limits.min))
    shares = shares * shares.sum(-1, keepdim=True).clamp(min=limits.tiny).reciprocal()
    return (torch.dropout(shares, dropout_p, train=dropout_p > 0) @ _widened(value)).to(value.dtype)


def _widened(x: Tensor) -> Tensor:
    return x.to(opmath(x.dtype))


def _hardtanh(x: Tensor, low: Any = -1, high: Any = 1) -> Tensor:
    if not x.dtype.is_floating_point:
        low, high = max(int(low), torch.iinfo(x.dtype).min), min(int(high), torch.iinfo(x.dtype).max)
    return x.clamp(min=low).clamp(max=high)


def _leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return x.clamp(min=0) + x.clamp(max=0) * slope


def _rrelu(x: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, generator: Any = None) -> Tensor:
    slope = low + (high - low) * torch.rand_like(x) if training else (low + high) / 2
    return x.clamp(min=0) + x.clamp(max=0) * slope


def _hardswish(x: Tensor) -> Tensor:
    wide = _widened(x)
    return (wide * torch.relu(wide + 3).clamp(max=6) / 6).to(x.dtype)


def _adaptive_average_pool(x: Tensor, counts: Sequence[int]) -> Tensor:
    """Uneven windows go one axis at a time: gather each window, and sum what lies inside it."""
    axes, sizes = range(x.dim() - len(counts), x.dim()), x.shape[-len(counts) :]
    if not all(counts):
        return x.new_zeros((*x.shape[: axes[0]], *counts))
    if not any(size % count for size, count in zip(sizes, counts, strict=True)):
        pool = aten.avg_pool2d if len(counts) == 2 else aten.avg_pool3d
        return pool(x, [size // count for size, count in zip(sizes, counts, strict=True)])
    if len(counts) == 2:
        return decomposition_table[aten._adaptive_avg_pool2d.default](x, counts)
    wide = _widened(x)
    for axis, size, count in zip(axes, sizes, counts, strict=True):
        numbers = torch.arange(count)[:, None]
        starts, ends = numbers * size // count, (numbers * size + size + count - 1) // count
        places = starts + torch.arange(-(-size // count) + 1)
        windows = wide.movedim(axis, -1)[..., places.clamp(max=size - 1)]
        wide = (torch.where(places < ends, windows, 0).sum(-1) / (ends - starts)[:, 0]).movedim(-1, axis)
    return wide.to(x.dtype)


def _interpolate(
    x: Tensor, sizes: Sequence[int] | None, align_corners: bool, factors: Sequence[float] | None
) -> Tensor:
    """Linearly, one axis at a time. PyTorch's decomposition subtracts neighbours, which turns infinity into NaN."""
    is_float = x.dtype.is_floating_point
    wide = _widened(x) if is_float else x.int()
    for axis in reversed(range(2, x.dim())):
        size, factor = x.shape[axis], factors[axis - 2] if factors else None
        count = sizes[axis - 2] if sizes else int(size * (factor or 1))
        places = torch.arange(count, dtype=wide.dtype if is_float else torch.float64)
        if count != size and align_corners:
            places = places * ((size - 1) / max(count - 1, 1))
        elif count != size:
            places = ((places + 0.5) * (1 / factor if factor else size / count) - 0.5).clamp(min=0)
        low = places.long().clamp(max=size - 1)
        high = (low + int(count != size)).clamp(max=size - 1)
        share = (places - low).clamp(0, 1).reshape(-1, *[1] * (x.dim() - 1 - axis))
        first, second = wide.index_select(axis, low), wide.index_select(axis, high)
        if is_float:
            wide = first * (1 - share) + second * share
        else:
            wide = _fixed_point_blend(first, second, share * (low != high).reshape(share.shape))
    return wide.to(x.dtype)


def _fixed_point_blend(first: Tensor, second: Tensor, share: Tensor) -> Tensor:
    """PyTorch resizes bytes with weights of as many bits as let the largest fit an int16, and rounds each pass."""
    one = torch.where(torch.maximum(share, 1 - share).max() * 2**15 + 0.5 < 2**15, 2**15, 2**14).int()
    total = first * ((1 - share) * one + 0.5).int() + second * (share * one + 0.5).int()
    return ((total + one // 2) // one).clamp(max=255)


def _bicubic(x: Tensor, *arguments: Any) -> Tensor:
    if not x.dtype.is_floating_point:
        raise ValueError("PyTorch's decomposition of it rounds integers otherwise than its kernel; cast to float first")
    return aten.upsample_bicubic2d.vec.decompose(x, *arguments)


def _embedding_bag(
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    _: bool = False,
    mode: int = 0,
    __: bool = False,
    factors: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    """Modes 0, 1 and 2 are the sum, the mean and the maximum. The other three results serve the backward pass."""
    bags = torch.searchsorted(offsets, torch.arange(len(index), dtype=offsets.dtype), right=True) - 1
    spare = len(offsets) - has_last_offset  # One more row takes the padding, and whatever follows the last bag.
    bags = bags if padding is None else torch.where(index == padding % len(table), spare, bags)
    rows = _widened(table.index_select(0, index))
    rows, zeros = rows if factors is None else rows * factors[:, None], rows.new_zeros(spare + 1, table.shape[1])
    pooled = (
        zeros.index_reduce(0, bags, rows, "mean" if mode == 1 else "amax", include_self=False)
        if mode
        else zeros.index_add(0, bags, rows)
    )
    return pooled[:spare].to(table.dtype), bags, bags, bags


def _fake_quantize(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> Tensor:
    steps = (_widened(x) * (1 / torch.as_tensor(scale, dtype=torch.float32))).round()
    return (((steps + zero).clamp(low, high) - zero) * scale).to(x.dtype)


def _fake_quantize_channels(x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int) -> Tensor:
    channels = (-1, *[1] * (x.dim() - 1 - axis))
    return _fake_quantize(x, scales.reshape(channels), zeros.reshape(channels), low, high)


def _one_hot(x: Tensor, classes: int = -1) -> Tensor:
    """The lookup raises for a class that is out of range, which a comparison alone would hide."""
    if classes < 0:
        raise ValueError("the number of classes depends on the values in a tensor; give num_classes")
    numbers = torch.arange(classes)
    return (numbers.index_select(0, x.flatten()).reshape(*x.shape, 1) == numbers).long()


LAYERS: dict[Any, Callable[..., Any]] = {
    aten.linear.default: _linear,
    aten.addmm.default: _addmm,
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    aten.native_layer_norm.default: _layer_norm,
    aten.scaled_dot_product_attention.default: _attention,
    aten.hardtanh.default: _hardtanh,
    aten.leaky_relu.default: _leaky_relu,
    aten.rrelu.default: _rrelu,
    aten.hardswish.default: _hardswish,
    aten._adaptive_avg_pool2d.default: _adaptive_average_pool,
    aten._adaptive_avg_pool3d.default: _adaptive_average_pool,
    aten.upsample_bicubic2d.vec: _bicubic,
    aten.one_hot.default: _one_hot,
    **dict.fromkeys((aten.embedding_bag.default, aten.embedding_bag.padding_idx), _embedding_bag),
    aten.fake_quantize_per_tensor_affine.default: _fake_quantize,
    aten.fake_quantize_per_tensor_affine.tensor_qparams: _fake_quantize,
    aten.fake_quantize_per_channel_affine.default: _fake_quantize_channels,
    **{op.vec: _interpolate for op in (aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)},
}
