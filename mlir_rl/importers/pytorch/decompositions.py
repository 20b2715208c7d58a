"""Spelling some ops in simpler ones than torch-mlir does. Its own broadcast weights, and normalise in f64."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = torch.mm(x.reshape(-1, x.shape[-1]), weight.reshape(-1, x.shape[-1]).T)
    return (rows if bias is None else rows + bias).reshape(*x.shape[:-1], *weight.shape[:-1])


def _batch_norm(
    x: Tensor, gain: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, _: float, epsilon: float
) -> tuple[Tensor, ...]:
    """One product and one sum, by factors that are constant."""
    scale = torch.rsqrt(variance + epsilon) * (1 if gain is None else gain)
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
    return (normal if bias is None else normal + bias).to(x.dtype), mean, scale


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
    scores = _widened(query @ key.mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores + (torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask)
    # The two clamps make a row that is masked whole give zeros, as in PyTorch.
    limits = torch.finfo(scores.dtype)
    shares = torch.exp(scores - scores.amax(-1, keepdim=True).clamp(min=limits.min))
    shares = shares * shares.sum(-1, keepdim=True).clamp(min=limits.tiny).reciprocal()
    return torch.dropout(shares, dropout_p, train=dropout_p > 0).to(value.dtype) @ value


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.linear.default: _linear,
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    aten.native_layer_norm.default: _layer_norm,
    aten.scaled_dot_product_attention.default: _attention,
}
