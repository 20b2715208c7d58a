"""Batch normalization, in terms of plainer ops. Statistics are taken in f32 at least."""

import math
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo as hlo

from mlir_rl.importers.stablehlo.lowering.building import Values, broadcast, converted, full, tensor_type


def lower_batch_norm(op: Any) -> Values:
    element = op.results[0].type.element_type
    wide = element if element.width >= 32 else ir.F32Type.get()
    x, scale, *others = (converted(operand, wide) for operand in op.operands)
    shape, axis = x.type.shape, op.attributes["feature_index"].value

    def spread(features: Any) -> Any:
        return broadcast(features, shape, [axis])

    def mean_of(total: Any) -> Any:
        return hlo.divide(total, full([shape[axis]], math.prod(shape) // shape[axis], wide))

    def inverse_deviation(variance: Any) -> Any:
        return hlo.rsqrt(hlo.add(variance, full([shape[axis]], op.attributes["epsilon"].value, wide)))

    if op.name == "stablehlo.batch_norm_grad":
        mean, variance, gradient = others
        factor = inverse_deviation(variance)
        normal = hlo.multiply(hlo.subtract(x, spread(mean)), spread(factor))
        of_scale, of_offset = _sum(hlo.multiply(gradient, normal), axis), _sum(gradient, axis)
        explained = hlo.add(spread(mean_of(of_offset)), hlo.multiply(normal, spread(mean_of(of_scale))))
        of_x = hlo.multiply(hlo.subtract(gradient, explained), spread(hlo.multiply(scale, factor)))
        return [converted(each, element) for each in (of_x, of_scale, of_offset)]
    offset, *given = others
    mean = given[0] if given else mean_of(_sum(x, axis))
    centered = hlo.subtract(x, spread(mean))
    variance = given[1] if given else mean_of(_sum(hlo.multiply(centered, centered), axis))
    result = hlo.add(hlo.multiply(centered, spread(hlo.multiply(scale, inverse_deviation(variance)))), spread(offset))
    return [converted(each, element) for each in (result, mean, variance)[: len(op.results)]]


def _sum(value: Any, kept_axis: int) -> Any:
    shape, element = value.type.shape, value.type.element_type
    zero, axes = full((), 0, element), [axis for axis in range(len(shape)) if axis != kept_axis]
    total = hlo.ReduceOp([tensor_type([shape[kept_axis]], element)], [value], [zero], axes)
    block = total.regions[0].blocks.append(zero.type, zero.type)
    with ir.InsertionPoint(block):
        hlo.return_([hlo.add(*block.arguments)])
    return total.result
