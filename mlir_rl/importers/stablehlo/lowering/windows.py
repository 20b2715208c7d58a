"""Ops on sliding windows: cumulative sums and their kin, and the gradient of pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import stablehlo as hlo

from mlir_rl.importers.stablehlo.lowering.building import (
    Values,
    broadcast,
    compare,
    converted,
    empty,
    full,
    generic,
    index,
    integer_type,
    integers,
    loop_index,
    on_scalars,
    scalar,
    tensor_type,
)
from mlir_rl.importers.stablehlo.reading import block_of, ops_of

_LONGEST_DIRECT_SCAN = 64
"""Up to this length, one op that reduces each prefix anew is about as quick as several steps."""
_SCAN_RADIX = 4


def lower_scan(op: Any) -> Values | None:
    """JAX writes a scan as a window as long as its axis. Here it takes log n short windows, each more dilated."""
    if (found := _scan_axis(op)) is None:
        return None
    axis, side = found
    shape, count = op.results[0].type.shape, len(op.results)
    operands = list(op.operands)
    widens = count == 1 and op.results[0].type.element_type.width == 16 and _is_float_sum_or_product(block_of(op))
    if widens:
        # XLA rounds a running total far less often than at each term.
        operands = [converted(each, ir.F32Type.get()) for each in operands]
        for value in (*block_of(op).arguments, ops_of(block_of(op))[0].result):
            value.set_type(operands[1].type)
    values, reach = operands[:count], 1
    while reach < shape[axis]:
        step = op.clone().operation
        for position, value in enumerate([*values, *operands[count:]]):
            step.operands[position] = value
        window, dilations, padding = [1] * len(shape), [1] * len(shape), np.zeros((len(shape), 2), np.int64)
        window[axis], dilations[axis] = min(_SCAN_RADIX, -(-shape[axis] // reach)), reach
        padding[axis, side] = (window[axis] - 1) * reach
        step.attributes["window_dimensions"] = ir.DenseI64ArrayAttr.get(window)
        step.attributes["window_dilations"] = ir.DenseI64ArrayAttr.get(dilations)
        step.attributes["padding"] = ir.DenseElementsAttr.get(padding)
        for result, value in zip(step.results, values, strict=True):
            result.set_type(value.type)
        values, reach = list(step.results), reach * _SCAN_RADIX
    return [converted(value, result.type.element_type) for value, result in zip(values, op.results, strict=True)]


def _scan_axis(op: Any) -> tuple[int, int] | None:
    """The axis of a long scan, and the side that is padded: 0 for prefixes, and 1 for suffixes."""
    shape, window = op.operands[0].type.shape, integers(op, "window_dimensions", [])
    long = [axis for axis, size in enumerate(window) if size > 1]
    steps = (integers(op, name, []) for name in ("window_strides", "base_dilations", "window_dilations"))
    if len(long) != 1 or any(step != 1 for each in steps for step in each):
        return None
    (axis,) = long
    for side in (0, 1):
        padding = [[0, 0] for _ in shape]
        padding[axis][side] = window[axis] - 1
        if window[axis] >= shape[axis] > _LONGEST_DIRECT_SCAN and integers(op, "padding", None) == padding:
            return axis, side
    return None


def _is_float_sum_or_product(block: Any) -> bool:
    first, *rest = ops_of(block)
    is_plain = len(rest) == 1 and set(first.operands) == set(block.arguments)
    is_float = isinstance(block.arguments[0].type.element_type, ir.FloatType)
    return is_plain and is_float and first.name in ("stablehlo.add", "stablehlo.multiply")


def lower_select_and_scatter(op: Any) -> Values:
    """First each window selects a position. Then each position collects from the windows that selected it."""
    operand, source, initial = op.operands
    shape, rank = operand.type.shape, operand.type.rank
    result = broadcast(initial, shape)
    if 0 in source.type.shape:
        return [result]
    window, strides = (integers(op, name, [1] * rank) for name in ("window_dimensions", "window_strides"))
    padding = integers(op, "padding", [[0, 0]] * rank)
    selected = _selected_positions(op, window, strides, padding)

    # On each axis a position lies in at most `overlaps` windows, of which the last is (position + low) // stride.
    overlaps = [-(-size // stride) for size, stride in zip(window, strides, strict=True)]
    subscripts, lows, highs = [], [], []
    for axis, (stride, (low, _)) in enumerate(zip(strides, padding, strict=True)):
        subscripts.append(f"(d{axis} + {low % stride}) floordiv {stride} + d{rank + axis}")
        lows.append(overlaps[axis] - 1 - low // stride)
        highs.append((shape[axis] - 1 + low) // stride + 1 - source.type.shape[axis])
    sources = [
        hlo.pad(each, filler, lows, highs, [0] * rank)
        for each, filler in ((source, initial), (selected, full((), -1, selected.type.element_type)))
    ]

    def collect(value: Any, position: Any, _: Any, total: Any) -> Values:
        here = _flat_position([loop_index(axis) for axis in range(rank)], shape, position.type)
        (combined,) = on_scalars(op.regions[1].blocks[0], [total, value])
        return [arith.select(compare("eq", position, here), combined, total)]

    indices = [subscripts, subscripts, [f"d{rank + axis}" for axis in range(rank)]]
    return generic([*sources, empty(overlaps, ir.F32Type.get())], [result], collect, indices, rank)


def _selected_positions(op: Any, window: Sequence[int], strides: Sequence[int], padding: Sequence[list[int]]) -> Any:
    """For each window, a position in the flattened operand, or -1 if it holds only padding."""
    operand, rank = op.operands[0], len(window)
    shape, element = operand.type.shape, operand.type.element_type
    position_type = integer_type(32 if math.prod(shape) < 2**31 else 64)
    positions = hlo.reshape(
        tensor_type(shape, position_type), hlo.iota(tensor_type([math.prod(shape)], position_type), 0)
    )
    fillers = [full((), 0, element), full((), -1, position_type)]
    lows, highs = ([pair[side] for pair in padding] for side in (0, 1))
    padded = [hlo.pad(a, b, lows, highs, [0] * rank) for a, b in zip((operand, positions), fillers, strict=True)]

    def select(value: Any, position: Any, _: Any, best: Any, best_position: Any) -> Values:
        (prefers_best,) = on_scalars(block_of(op), [best, value])
        zero = scalar(0, position_type)
        keeps = arith.ori(compare("slt", position, zero), arith.andi(compare("sge", best_position, zero), prefers_best))
        return [arith.select(keeps, best, value), arith.select(keeps, best_position, position)]

    subscripts = [f"d{axis} * {stride} + d{rank + axis}" for axis, stride in enumerate(strides)]
    indices = [subscripts, subscripts, [f"d{rank + axis}" for axis in range(rank)]]
    outputs = [broadcast(filler, op.operands[1].type.shape) for filler in fillers]
    return generic([*padded, empty(window, ir.F32Type.get())], outputs, select, indices, rank)[1]


def _flat_position(indices: Values, shape: Sequence[int], type_: Any) -> Any:
    flat = index(0)
    for value, size in zip(indices, shape, strict=True):
        flat = arith.addi(arith.muli(flat, index(size)), value)
    return arith.index_cast(type_, flat)
