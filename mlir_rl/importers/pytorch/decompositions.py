"""How every op that is not primitive breaks into those that are: PyTorch's own decompositions, and ours."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from mlir_rl.importers.pytorch.emit.code import RULES
from mlir_rl.importers.pytorch.emit.dtypes import opmath
from mlir_rl.importers.pytorch.layers import LAYERS

aten, prims = torch.ops.aten, torch.ops.prims


def _filled(number: Any, x: Tensor, shape: Any = None, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """A constant takes only its shape and type from `x`, and so can be computed once."""
    return torch.full(x.shape if shape is None else shape, number, dtype=dtype or x.dtype)


def _variance(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    """In float64, as PyTorch accumulates it."""
    wide = x.double()
    centered = wide - wide.mean(dim, keepdim=True)
    squares = (centered * centered).sum(dim, keepdim=keepdim)
    count = x.numel() // max(squares.numel(), 1)
    return (squares / max(count - (1 if correction is None else correction), 0)).to(x.dtype)


def _deviation(x: Tensor, dim: Any = None, **options: Any) -> Tensor:
    """The variance of a half tensor can overflow where its root does not."""
    return _variance(x.to(opmath(x.dtype)), dim, **options).sqrt().to(x.dtype)


def _norm(x: Tensor, order: float = 2, *others: Any, **options: Any) -> Any:
    general = decomposition_table[aten.linalg_vector_norm.default]
    return NotImplemented if order == 2 else general(x, order, *others, **options)


def _index_fill(x: Tensor, dim: int, index: Tensor, number: Any) -> Tensor:
    """Unlike `index_copy`, which PyTorch decomposes it into, it takes negative indices."""
    target, value = (
        x.reshape(x.shape or 1),
        number.to(x.dtype) if isinstance(number, Tensor) else x.new_full((), number),
    )
    return aten.index_put(target, [*[None] * (dim % target.dim()), index.reshape(-1)], value).reshape(x.shape)


def _distances(x: Tensor, y: Tensor, order: float, _: Any) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, -1)


def _addbmm(bias: Tensor, x: Tensor, y: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(bias, x.transpose(0, 1).flatten(1), y.flatten(0, 1), **factors)


def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [x.narrow(dim, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return _ranked(x, dim, keepdim, torch.full((), k - 1))


def _median(x: Tensor, dim: int, keepdim: bool = False, *, skips_nan: bool) -> tuple[Tensor, ...]:
    """NaN sorts last, so the first one stands right after the numbers."""
    numbers = (x == x).sum(dim, keepdim=True)
    middle, size = (numbers - 1).clamp(min=0) // 2, x.shape[dim] if x.dim() else 1
    return _ranked(x, dim, keepdim, middle if skips_nan else torch.where(numbers < size, numbers, middle))


def _ranked(x: Tensor, dim: int, keepdim: bool, rank: Tensor) -> tuple[Tensor, ...]:
    rank = rank.expand(x.narrow(dim, 0, 1).shape if x.dim() else ())
    picked = (each.gather(dim, rank) for each in x.sort(dim=dim, stable=True))
    return tuple(each if keepdim else each.squeeze(dim) for each in picked)


def _whole_median(x: Tensor, *, skips_nan: bool) -> Tensor:
    return _median(x.flatten(), 0, skips_nan=skips_nan)[0] if x.numel() else x.new_full((), math.nan)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = aten.broadcast_tensors([x, mask])
    if not source.numel():
        return x.clone()
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten().index_select(0, places).reshape(x.shape), x)


def _diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    steps = torch.arange(source.shape[-1])
    rows = x.movedim((dim1, dim2), (0, 1)).index_put(
        (steps + max(-offset, 0), steps + max(offset, 0)), source.movedim(-1, 0)
    )
    return rows.movedim((0, 1), (dim1, dim2))


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % max(x.shape[dim], 1)
        x = torch.cat([x.narrow(dim, cut, x.shape[dim] - cut), x.narrow(dim, 0, cut)], dim)
    return x


def _round(x: Tensor, *, decimals: int) -> Tensor:
    wide, scale = x.to(opmath(x.dtype)), 10.0 ** abs(decimals)
    return ((wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale).to(x.dtype)


def _bucketize(x: Tensor | float, edges: Tensor, **options: Any) -> Tensor:
    return torch.searchsorted(
        edges, x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=torch.float64), **options
    )


_OWN: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.zeros_like.default, aten.empty_like.default), partial(_filled, 0)),
    **dict.fromkeys((aten.new_zeros.default, aten.new_empty.default, aten.zero.default), partial(_filled, 0)),
    **dict.fromkeys((aten.ones_like.default, aten.new_ones.default), partial(_filled, 1)),
    aten.full_like.default: lambda x, number, **options: _filled(number, x, **options),
    aten.fill.Scalar: lambda x, number: _filled(number, x),
    aten.fill.Tensor: lambda x, number: number.to(x.dtype).expand(x.shape).clone(),
    aten.new_full.default: lambda x, shape, number, **options: _filled(number, x, shape, **options),
    aten.new_empty_strided.default: lambda x, shape, _, **options: _filled(0, x, shape, **options),
    aten.empty.memory_format: lambda shape, dtype=None, **_: torch.zeros(shape, dtype=dtype),
    aten.masked_fill.Scalar: lambda x, mask, number: torch.where(mask, x.new_full((), number), x),
    aten.masked_fill.Tensor: lambda x, mask, number: torch.where(mask, number.to(x.dtype), x),
    aten.linalg_vector_norm.default: _norm,
    **dict.fromkeys((aten.index_fill.int_Scalar, aten.index_fill.int_Tensor), _index_fill),
    aten._cdist_forward.default: _distances,
    aten.addbmm.default: _addbmm,
    aten.split_with_sizes.default: _split,
    aten.var.correction: _variance,
    aten.var_mean.correction: lambda x, dim=None, keepdim=False, **options: (
        _variance(x, dim, keepdim=keepdim, **options),
        x.mean(dim, keepdim),
    ),
    aten.std.correction: _deviation,
    aten.std_mean.correction: lambda x, dim=None, keepdim=False, **options: (
        _deviation(x, dim, keepdim=keepdim, **options),
        x.mean(dim, keepdim),
    ),
    aten.kthvalue.default: _kthvalue,
    aten.median.dim: partial(_median, skips_nan=False),
    aten.nanmedian.dim: partial(_median, skips_nan=True),
    aten.median.default: partial(_whole_median, skips_nan=False),
    aten.nanmedian.default: partial(_whole_median, skips_nan=True),
    aten.masked_scatter.default: _masked_scatter,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.roll.default: _roll,
    aten.round.decimals: _round,
    aten.bucketize.Tensor: _bucketize,
    aten.bucketize.Scalar: _bucketize,
    aten.searchsorted.Scalar: lambda edges, x, **options: _bucketize(x, edges, **options),
    aten.clamp_min.default: lambda x, low: x.clamp(min=low),
    aten.clamp_min.Tensor: lambda x, low: x.clamp(min=low),
    aten.clamp_max.default: lambda x, high: x.clamp(max=high),
    aten.clamp_max.Tensor: lambda x, high: x.clamp(max=high),
    prims.sum.default: lambda x, dims, **_: x.sum(dims, dtype=x.dtype) if dims else x.clone(),
    prims.where.default: torch.where,
    prims.transpose.default: torch.permute,
    **LAYERS,
}


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Ops that take no tensor stay whole, since they are computed once, by PyTorch. Random ones stay to be refused."""

    def stays(op: Any) -> bool:
        is_factory = not any("Tensor" in str(each.type) for each in op._schema.arguments)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        return op in RULES or op is aten.as_strided.default or is_factory or is_random or op._can_decompose()

    ops = [op for op in decomposition_table if isinstance(op, torch._ops.OpOverload)]
    return {op: decomposition_table[op] for op in ops if not stays(op)} | _OWN
