"""Scans, sorting and searching, in a number of whole-tensor steps that grows with the logarithm of the length."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlir_rl.importers.pytorch.emit.code import GraphValue, aten, replaced, rule
from mlir_rl.importers.pytorch.emit.loops import cast, dims, extract, gather, generate, generic, repeat
from mlir_rl.importers.pytorch.emit.reductions import Combiner
from mlir_rl.importers.pytorch.emit.scalars import Scalar, constant, loop_index
from mlir_rl.importers.pytorch.emit.shapes import concatenate, narrow


def _scan(tensors: list[GraphValue], axis: int, combine: Callable[..., Sequence[Scalar]]) -> list[GraphValue]:
    """Each step doubles the run that an element covers. `combine` takes the earlier elements and then the later."""
    first = tensors[0]
    size, at = first.shape[axis] if first.rank else 1, dims(first.rank)
    for shift in (1 << step for step in range((size - 1).bit_length())):
        inputs = [(narrow(each, axis, start, size - shift), at) for start in (0, shift) for each in tensors]
        outputs = [(first.code.empty(inputs[0][0].shape, each.dtype), at) for each in tensors]
        tails = generic(first.rank, inputs, outputs, lambda *elements: combine(*elements[: len(elements) * 2 // 3]))
        heads = [narrow(each, axis, 0, shift) for each in tensors]
        tensors = [concatenate(pair, axis % first.rank) for pair in zip(heads, tails, strict=True)]
    return tensors


def _accumulate(combine: Combiner, out: Tensor, x: GraphValue, dim: int, dtype: Any = None) -> GraphValue:
    """PyTorch accumulates these in a wider type."""
    wide = torch.float64 if out.dtype.is_floating_point else out.dtype
    (totals,) = _scan([cast(cast(x, out.dtype), wide)], dim, lambda earlier, later: [combine(earlier, later)])
    return cast(totals, out.dtype)


def _log_add_exp(x: Scalar, y: Scalar) -> Scalar:
    high, low = x.maximum(y), x.minimum(y)
    return high.apply("math.absf").eq(math.inf).select(high, high + (low - high).apply("math.exp").apply("math.log1p"))


def _positions(x: GraphValue, axis: int) -> GraphValue:
    return generate(x.code.empty(x.shape, torch.int64), lambda at: at[axis] if at else constant(x.code, 0, torch.int64))


def _running_extreme(largest: bool, out: Any, x: GraphValue, dim: int) -> list[GraphValue]:
    def combine(best: Scalar, position: Scalar, later: Scalar, later_position: Scalar) -> list[Scalar]:
        wins = later.is_nan() | (later >= best if largest else later <= best)
        return [wins.select(later, best), wins.select(later_position, position)]

    return _scan([x, _positions(x, dim)], dim, combine)


rule(aten.cumsum.default)(partial(_accumulate, operator.add))
rule(aten.cumprod.default)(partial(_accumulate, operator.mul))
rule(aten.logcumsumexp.default)(partial(_accumulate, _log_add_exp))
rule(aten.cummax.default)(partial(_running_extreme, True))
rule(aten.cummin.default)(partial(_running_extreme, False))


def _is_less(x: Scalar, y: Scalar) -> Scalar:
    """NaN sorts after every number."""
    return (x < y) | (y.is_nan() & x.eq(x)) if x.is_float else x < y


@rule(aten.sort.default, aten.sort.stable)
def _sort(
    out: Any, x: GraphValue, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[GraphValue]:
    """A bitonic network, made stable by comparing the positions of equal elements.

    Every exchange puts the earlier element first, so one whose partner lies past the end stays where it is.
    """
    size = x.shape[dim] if x.rank else 1
    if size == 1:
        return [x, _positions(x, dim)]
    levels = range(1, (size - 1).bit_length() + 1)
    masks = [mask for level in levels for mask in ((1 << level) - 1, *(1 << bit for bit in reversed(range(level - 1))))]
    table, at = x.code.tensor(f"arith.constant dense<{masks}> :", [len(masks)], torch.int64), dims(x.rank)

    def stage(number: Scalar, values: GraphValue, positions: GraphValue) -> list[GraphValue]:
        mask = extract(table, [number])

        def exchange(value: Scalar, position: Scalar, *_: Scalar) -> list[Scalar]:
            here = [loop_index(x.code, loop) for loop in range(x.rank)]
            partner = here[dim] ^ mask
            there = replaced(here, dim, (partner < size).select(partner, here[dim]))
            other, other_position = extract(values, there), extract(positions, there)
            ahead, behind = _is_less(value, other), _is_less(other, value)
            ahead, behind = (behind, ahead) if descending else (ahead, behind)
            stays = (ahead | (~behind & (position < other_position))).eq(here[dim] < partner)
            return [stays.select(value, other), stays.select(position, other_position)]

        outputs = [(x.code.empty(x.shape, each.dtype), at) for each in (values, positions)]
        return generic(x.rank, [(values, at), (positions, at)], outputs, exchange)

    return repeat(len(masks), [x, _positions(x, dim)], stage)


@rule(aten.topk.default)
def _topk(
    out: Any, x: GraphValue, k: int, dim: int = -1, largest: bool = True, ordered: bool = True
) -> list[GraphValue]:
    return [narrow(each, dim, 0, k) if x.rank else each for each in _sort(out, x, dim, largest)]


@rule(aten.searchsorted.Tensor)
def _searchsorted(
    out: Tensor, edges: GraphValue, x: GraphValue, right: bool = False, side: Any = None, **options: Any
) -> GraphValue:
    """Bisection, unrolled in the body."""
    if (sorter := options.get("sorter")) is not None:
        edges = gather(edges, edges.shape, lambda at, i: [*at[:-1], i], [(sorter, dims(edges.rank))])
    size, common = edges.shape[-1], torch.promote_types(edges.dtype, x.dtype)

    def count(at: list[Scalar], element: Scalar) -> Scalar:
        low, high, element = constant(x.code, 0, torch.int64), constant(x.code, size, torch.int64), element.to(common)
        for _ in range(size.bit_length()):
            middle = (low + high) >> 1
            edge = extract(edges, [*at[: edges.rank - 1], middle.minimum(size - 1)]).to(common)
            is_past = ~(edge > element if right or side == "right" else edge >= element) & (low < high)
            low, high = is_past.select(middle + 1, low), is_past.select(high, middle)
        return low

    return generate(x.code.empty(x.shape, out.dtype), count, [(x, dims(x.rank))])
