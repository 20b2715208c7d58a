"""Scatter, as loops that update one window in place at each step."""

from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import stablehlo as hlo

from mlir_rl.importers.stablehlo.lowering.building import (
    Values,
    compare,
    converted,
    create,
    extract,
    for_loop,
    generic,
    index,
    integer_type,
    is_unsigned,
    on_scalars,
    scalar,
    tensor_type,
)
from mlir_rl.importers.stablehlo.reading import block_of


def lower_scatter(op: Any) -> Values:
    count, operands = len(op.results), list(op.operands)
    targets, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    if 0 in updates[0].type.shape:
        return targets
    if is_unsigned(indices.type.element_type):
        # An index of 2**63 or more turns negative, and so stays out of range.
        indices = converted(indices, integer_type(64))
    numbers = hlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    shape, update_shape = targets[0].type.shape, updates[0].type.shape
    window = [update_shape[axis] for axis in numbers.update_window_dims]
    dropped = {*numbers.inserted_window_dims, *numbers.input_batching_dims}
    lengths = iter(window)
    sizes = [1 if axis in dropped else next(lengths) for axis in range(len(shape))]
    row_axes = [axis for axis in range(len(update_shape)) if axis not in numbers.update_window_dims]
    row_sizes = [1 if axis in row_axes else size for axis, size in enumerate(update_shape)]

    def update_row(row: Values, tensors: Values) -> Values:
        starts, fits = _window_start(numbers, indices, row, [a - b for a, b in zip(shape, sizes, strict=True)])
        place = _slice_attributes(starts, sizes)
        row_place = _slice_attributes(dict(zip(row_axes, row, strict=True)), row_sizes)
        offsets = [starts[axis] for axis in sorted(starts)]
        old = [_read(tensor, offsets, window, place) for tensor in tensors]
        new = [_read(update, row, window, row_place) for update in updates]

        def combine(*values: Any) -> Values:
            combined = on_scalars(block_of(op), [*values[count:], *values[:count]])
            return [arith.select(fits, a, b) for a, b in zip(combined, values[count:], strict=True)]

        windows = generic(new, old, combine)
        return [_write(each, tensor, offsets, place) for each, tensor in zip(windows, tensors, strict=True)]

    def loops(row: Values, tensors: Values) -> Values:
        if len(row) == len(row_axes):
            return update_row(row, tensors)
        extent = update_shape[row_axes[len(row)]]
        return for_loop(0, extent, tensors, lambda counter, carried: loops([*row, counter], carried))

    return loops([], targets)


def _window_start(numbers: Any, indices: Any, row: Values, limits: Sequence[int]) -> tuple[dict[int, Any], Any]:
    """The row's start on each axis that has one, moved into range, and whether it was in range.

    XLA skips the whole of a window that is partly outside.
    """
    vector_axis, starts, fits = numbers.index_vector_dim, {}, scalar(1, integer_type(1))
    for component, axis in enumerate(numbers.scattered_dims_to_operand_dims):
        within = [index(component)] if vector_axis < indices.type.rank else []
        given = extract(indices, [*row[:vector_axis], *within, *row[vector_axis:]])
        start = arith.index_cast(ir.IndexType.get(), given)
        starts[axis] = arith.minsi(arith.maxsi(start, index(0)), index(limits[axis]))
        fits = arith.andi(fits, compare("eq", start, starts[axis]))
    for axis, source in zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        starts[axis] = row[source - (source > vector_axis)]
    return starts, fits


def _slice_attributes(starts: dict[int, Any], sizes: Sequence[int]) -> dict[str, Any]:
    dynamic = ir.ShapedType.get_dynamic_stride_or_offset()
    return {
        "static_offsets": ir.DenseI64ArrayAttr.get([dynamic if axis in starts else 0 for axis in range(len(sizes))]),
        "static_sizes": ir.DenseI64ArrayAttr.get(sizes),
        "static_strides": ir.DenseI64ArrayAttr.get([1] * len(sizes)),
    }


def _read(tensor: Any, offsets: Values, window: Sequence[int], place: dict[str, Any]) -> Any:
    segments = ir.DenseI32ArrayAttr.get([1, len(offsets), 0, 0])
    type_ = tensor_type(window, tensor.type.element_type)
    return create("tensor.extract_slice", [tensor, *offsets], [type_], operandSegmentSizes=segments, **place).result


def _write(window: Any, tensor: Any, offsets: Values, place: dict[str, Any]) -> Any:
    segments = ir.DenseI32ArrayAttr.get([1, 1, len(offsets), 0, 0])
    operands = [window, tensor, *offsets]
    return create("tensor.insert_slice", operands, [tensor.type], operandSegmentSizes=segments, **place).result
