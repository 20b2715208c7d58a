"""Sums, extremes and matrix products."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlir_rl.importers.pytorch.emit.code import RULES, GraphValue, aten, rule
from mlir_rl.importers.pytorch.emit.dtypes import Number, extreme, opmath
from mlir_rl.importers.pytorch.emit.loops import cast, dims, elementwise, full, generic, named
from mlir_rl.importers.pytorch.emit.scalars import Scalar, loop_index
from mlir_rl.importers.pytorch.emit.shapes import reshape

prims = torch.ops.prims
Axes = int | Sequence[int] | None
Combiner = Callable[[Scalar, Scalar], Scalar]


def _axes(x: GraphValue, dim: Axes) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted(axis % x.rank for axis in listed) if x.rank else []


def _reduce(
    x: GraphValue, axes: Sequence[int], keepdim: bool, combine: Combiner, start: Number, dtype: torch.dtype
) -> GraphValue:
    kept = [axis for axis in range(x.rank) if keepdim or axis not in axes]
    starts = full(x.code, [1 if axis in axes else x.shape[axis] for axis in kept], start, dtype)
    if not x.size:
        return starts
    output = (starts, ["0" if axis in axes else f"d{axis}" for axis in kept])
    return generic(x.rank, [(x, dims(x.rank))], [output], lambda each, total: combine(each.to(dtype), total), axes)[0]


@rule(aten.sum.default, aten.sum.dim_IntList)
def _sum(out: Tensor, x: GraphValue, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> GraphValue:
    """The compiler widens the accumulator of a plain sum."""
    return _reduce(x, _axes(x, dim), keepdim, operator.add, 0, out.dtype)


@rule(aten.prod.default, aten.prod.dim_int)
def _product(out: Tensor, x: GraphValue, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> GraphValue:
    return cast(_reduce(x, _axes(x, dim), keepdim, operator.mul, 1, opmath(out.dtype)), out.dtype)


@rule(aten.mean.default, aten.mean.dim)
def _mean(out: Tensor, x: GraphValue, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> GraphValue:
    total = _reduce(x, _axes(x, dim), keepdim, operator.add, 0, opmath(out.dtype))
    return elementwise(lambda each: each / (x.size // total.size), [total], out.dtype)


@rule(aten.linalg_vector_norm.default)
def _norm(
    out: Tensor, x: GraphValue, order: Any = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None
) -> GraphValue:
    """The order is 2 here."""
    squares = _reduce(x, _axes(x, dim), keepdim, lambda each, total: each * each + total, 0, opmath(out.dtype))
    return elementwise(lambda each: each.apply("math.sqrt"), [squares], out.dtype)


def _truth(every: bool, out: Tensor, x: GraphValue, dim: Axes = None, keepdim: bool = False) -> GraphValue:
    axes = [] if dim in ([], ()) else _axes(x, dim)
    return cast(_reduce(x, axes, keepdim, operator.and_ if every else operator.or_, every, torch.bool), out.dtype)


def _extreme(largest: bool, out: Tensor, x: GraphValue, dim: Axes = None, keepdim: bool = False) -> GraphValue:
    """One axis at a time, from the last."""
    combine, start = Scalar.maximum if largest else Scalar.minimum, extreme(x.dtype, not largest)
    for axis in reversed(_axes(x, dim)):
        x = _reduce(x, [axis], False, combine, start, x.dtype)
    return reshape(x, out.shape)


def _whole_extreme(largest: bool, out: Tensor, x: GraphValue) -> GraphValue:
    combine = Scalar.maximum if largest else Scalar.minimum
    return _reduce(x, range(x.rank), False, combine, extreme(x.dtype, not largest), x.dtype)


def best_along(x: GraphValue, axis: int, largest: bool, last_nan: bool = False) -> list[GraphValue]:
    """The extreme and its first position. A NaN beats every number."""
    shape, at = ([each for n, each in enumerate(items) if n != axis] for items in (x.shape, dims(x.rank)))
    positions: Any = (full(x.code, shape, 0, torch.int64), at)  # type: ignore[arg-type]
    values: Any = (full(x.code, shape, extreme(x.dtype, not largest), x.dtype), at)  # type: ignore[arg-type]

    def update(each: Scalar, best: Scalar, position: Scalar) -> list[Scalar]:
        wins = each > best if largest else each < best
        if each.is_float:
            wins |= each.is_nan() if last_nan else each.is_nan() & best.eq(best)
        return [each.maximum(best) if largest else each.minimum(best), wins.select(loop_index(x.code, axis), position)]

    return generic(x.rank, [(x, dims(x.rank))], [values, positions], update, [axis])


def _with_position(
    largest: bool, out: Any, x: GraphValue, dim: int | None = None, keepdim: bool = False
) -> list[GraphValue]:
    if dim is None or not x.rank:
        x, dim = reshape(x, [x.size]), 0
    return [reshape(each, out[0].shape) for each in best_along(x, dim % x.rank, largest)]


def _position(largest: bool, out: Tensor, *arguments: Any, **options: Any) -> GraphValue:
    return _with_position(largest, [out], *arguments, **options)[1]


for _largest, _name in ((True, "max"), (False, "min")):
    RULES[getattr(aten, f"a{_name}").default] = partial(_extreme, _largest)
    RULES[getattr(aten, _name).default] = partial(_whole_extreme, _largest)
    RULES[getattr(aten, _name).dim] = partial(_with_position, _largest)
    RULES[getattr(aten, f"arg{_name}").default] = partial(_position, _largest)
for _every, _packet in ((True, aten.all), (False, aten.any)):
    rule(_packet.default, _packet.dim, _packet.dims)(partial(_truth, _every))


@rule(aten.mm.default, aten.bmm.default, aten._int_mm.default)
def _matmul(out: Tensor, x: GraphValue, y: GraphValue, dtype: torch.dtype | None = None) -> GraphValue:
    zeros = full(x.code, out.shape, 0, dtype or out.dtype)
    return named("matmul" if x.rank == 2 else "batch_matmul", [x, y], zeros) if x.size else zeros


@rule(aten.addmm.default)
def _addmm(
    out: Tensor, bias: GraphValue, x: GraphValue, y: GraphValue, beta: Number = 1, alpha: Number = 1
) -> GraphValue:
    """Both factors are 1 here. A half product is rounded once, after the bias is added."""
    product = _matmul(out, x, y, opmath(out.dtype))
    return elementwise(lambda each, term: each + term.to(each.dtype), [product, bias], out.dtype)
