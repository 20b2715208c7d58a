"""Restating ops in the forms that upstream lowers rightly. Each function leaves alone an op that needs no change."""

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo as hlo

from mlir_rl.importers.stablehlo.lowering.building import (
    Values,
    broadcast,
    converted,
    full,
    integer_type,
    integers,
    is_unsigned,
    tensor_type,
)


def convert_factors(op: Any) -> Values | None:
    """Linalg casts each factor to the result's type as if it had a sign, even where that type is the narrower."""
    if "algorithm" in op.attributes:  # it allows less precision than the types have, and asks for no more
        del op.attributes["algorithm"]
    factors, wanted = list(op.operands)[:2], op.result.type.element_type
    if any(0 in factor.type.shape for factor in factors):
        return [full(op.result.type.shape, 0, wanted)]
    floats = [each for each in (*(f.type.element_type for f in factors), wanted) if isinstance(each, ir.FloatType)]
    working = max(floats, key=lambda each: each.width, default=wanted)
    if any(each != working and each.width == working.width for each in floats):
        working = ir.F32Type.get()
    for position, factor in enumerate(factors):
        element = factor.type.element_type
        changes = isinstance(working, ir.FloatType) or element.width < working.width
        loses_value = (changes and (is_unsigned(element) or element.width == 1)) or working.width == 1
        if loses_value or (position == 1 and _is_depthwise(op)):
            op.operands[position] = converted(factor, working)
    if working == wanted:
        return None
    product = op.clone().result
    product.set_type(tensor_type(product.type.shape, working))
    return [converted(product, wanted)]


def _is_depthwise(op: Any) -> bool:
    """With one filter for each channel, and channels last, upstream takes the filter to be of the result's type."""
    if op.name != "stablehlo.convolution":
        return False
    numbers = hlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    features = op.operands[0].type.shape[numbers.input_feature_dimension]
    groups = op.attributes["feature_group_count"].value
    return 1 < groups == features == op.operands[1].type.shape[-1] and numbers.input_feature_dimension > 1


def reverse_filter(op: Any) -> None:
    """Upstream's depthwise convolution ignores `window_reversal`."""
    reverses = integers(op, "window_reversal", [])
    if any(reverses) and op.attributes["feature_group_count"].value > 1:
        axes = hlo.ConvDimensionNumbers(op.attributes["dimension_numbers"]).kernel_spatial_dimensions
        op.operands[1] = hlo.reverse(op.operands[1], [axis for axis, on in zip(axes, reverses, strict=True) if on])
        del op.attributes["window_reversal"]


def promote_operands(op: Any) -> None:
    """A reduction's body may work in a wider type than its operands have."""
    count = len(op.results)
    for position, operand in enumerate(list(op.operands)):
        if op.name == "stablehlo.scatter" and position >= count:
            number = position - count - 1
        else:
            number = position - 1 if op.name == "stablehlo.select_and_scatter" else position
        if number >= 0:  # the others are a scatter's indices, and what `select_and_scatter` selects among
            op.operands[position] = converted(operand, op.results[number % count].type.element_type)


def reduce_nothing(op: Any) -> Values | None:
    """Upstream lowers no reduction of an empty tensor, or along no axis."""
    count, operands = len(op.results), list(op.operands)
    if 0 in operands[0].type.shape:
        return [broadcast(initial, op.results[0].type.shape) for initial in operands[count:]]
    if integers(op, "dimensions", []):
        return None
    shape = operands[0].type.shape
    reduction = op.clone().operation
    with ir.InsertionPoint(reduction):
        for position, operand in enumerate(operands[:count]):
            reduction.operands[position] = hlo.reshape(tensor_type([*shape, 1], operand.type.element_type), operand)
    reduction.attributes["dimensions"] = ir.DenseI64ArrayAttr.get([len(shape)])
    return list(reduction.results)


def count_widely(op: Any) -> Values | None:
    """Upstream's iota counts in an integer as wide as its element, which wraps around before f16 or bf16 would."""
    shape, element, axis = op.result.type.shape, op.result.type.element_type, op.attributes["iota_dimension"].value
    if not isinstance(element, ir.FloatType) or shape[axis] <= 2 ** (element.width - 1):
        return None
    return [converted(hlo.iota(tensor_type(shape, integer_type(64)), axis), element)]


def move_index_vector(op: Any) -> None:
    """Upstream's gather mistakes the batch axes that follow the axis of the index vector, so that goes last."""
    numbers = hlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    vector_axis, rank = numbers.index_vector_dim, op.operands[1].type.rank
    if all(axis < vector_axis for axis in numbers.start_indices_batching_dims):
        return
    op.operands[1] = hlo.transpose(op.operands[1], [*range(vector_axis), *range(vector_axis + 1, rank), vector_axis])
    op.attributes["dimension_numbers"] = hlo.GatherDimensionNumbers.get(
        numbers.offset_dims,
        numbers.collapsed_slice_dims,
        numbers.operand_batching_dims,
        [axis - (axis > vector_axis) for axis in numbers.start_indices_batching_dims],
        numbers.start_index_map,
        rank - 1,
    )


def slice_scalar(op: Any) -> Values | None:
    """Upstream crashes on a dynamic slice with no start index."""
    return [op.operands[0]] if op.result.type.rank == 0 else None


def skip_empty(op: Any) -> Values | None:
    """An op whose results have no elements need not run, and upstream mishandles many such."""
    if len(op.results) and all(0 in result.type.shape for result in op.results):
        return [full(result.type.shape, 0, result.type.element_type) for result in op.results]
    return None
