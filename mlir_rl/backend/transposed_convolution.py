"""A transposed convolution as plain ones, whose results are interleaved (sub-pixel convolution).

`from_torch` spreads the input out with zeros instead, since stored schedules name the ops that this gives.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten


class _Phases(NamedTuple):
    """Those positions modulo the stride, along one axis, that the same number of filter taps reach."""

    positions: range
    taps: int


def by_phases(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
) -> Any:
    rank, widths = x.dim() - 2, weight.shape[2:]
    strides, padding, dilations, extra = (
        [*each] * (rank // len(each)) for each in (strides, padding, dilations, extra)
    )
    if not transposed or not x.numel() or any(min(pair) > 1 for pair in zip(strides, dilations, strict=True)):
        return NotImplemented
    axes = zip(x.shape[2:], widths, strides, padding, dilations, extra, strict=True)
    sizes = [
        (size - 1) * stride - 2 * low + (width - 1) * gap + 1 + more for size, width, stride, low, gap, more in axes
    ]
    spans = [range(low // s, (size - 1 + low) // s + 1) for size, s, low in zip(sizes, strides, padding, strict=True)]
    filters = torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2)
    start = x.new_zeros(groups * filters.shape[1]) if bias is None else bias

    def convolved(chosen: list[_Phases]) -> Tensor:
        """Its axes are the batch, the groups, a phase for each spatial axis, the filters, and the spatial axes."""
        counts = [len(each.positions) for each in chosen]
        starts = start.reshape(groups, *[1] * rank, -1).expand(-1, *counts, -1)
        if not all(each.taps for each in chosen):
            return starts.reshape(*starts.shape, *[1] * rank).expand(len(x), *starts.shape, *map(len, spans))
        taps, margins = filters, list[int]()
        for axis in reversed(range(rank)):
            (positions, count), span = chosen[axis], spans[axis]
            steps = strides[axis] * torch.arange(count).flip(0)
            picked = torch.arange(positions.start, positions.stop)[:, None] + steps
            taps = torch.unflatten(taps.index_select(3 + axis, picked.flatten()), 3 + axis, picked.shape)
            margins += [(count - 1) * dilations[axis] - span.start, span.stop - x.shape[2 + axis]]
        taps = taps.permute(0, *range(3, taps.dim(), 2), 1, 2, *range(4, taps.dim(), 2)).flatten(0, rank + 1)
        settings = ([1] * rank, [0] * rank, dilations, False, [0] * rank, groups)
        result = aten.convolution(aten.constant_pad_nd(x, margins), taps, starts.flatten(), *settings)
        return torch.unflatten(result, 1, starts.shape)

    def joined(chosen: list[_Phases]) -> Tensor:
        if (axis := len(chosen)) == rank:
            return convolved(chosen)
        taps, rest = divmod(widths[axis], strides[axis])
        kinds = (_Phases(range(rest), taps + 1), _Phases(range(rest, strides[axis]), taps))
        parts = [joined([*chosen, each]) for each in kinds if each.positions]
        return torch.cat(parts, 2 + axis) if len(parts) > 1 else parts[0]

    order = [0, 1, 2 + rank, *(each for axis in range(rank) for each in (3 + rank + axis, 2 + axis))]
    lengths = [len(span) * stride for span, stride in zip(spans, strides, strict=True)]
    result = joined([]).permute(order).reshape(len(x), -1, *lengths)
    for axis in range(rank):
        result = result.narrow(2 + axis, padding[axis] % strides[axis], sizes[axis])
    return result
