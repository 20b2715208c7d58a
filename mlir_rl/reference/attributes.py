"""MLIR's attributes as numbers, lists, arrays and functions."""

import operator
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from mlir import ir

from mlir_rl.reference.interval import Array, Dtype
from mlir_rl.runtime import dtypes

_Index = Callable[[Sequence[Any]], Any]
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineModExpr: operator.mod,
    ir.AffineFloorDivExpr: operator.floordiv,
    ir.AffineCeilDivExpr: lambda left, right: -(-left // right),
}
_ALIGNMENT_BYTES = 4
"""A resource's data begins with its alignment."""


class IndexMap:
    """An affine map, from the positions of loops to an index. Positions may be arrays."""

    def __init__(self, affine_map: ir.AffineMap) -> None:
        self.loop_count, results = affine_map.n_dims, list(affine_map.results)
        self._indices = [_index(result) for result in results]
        self.loops = frozenset(loop for result in results for loop in _loops(result))
        self.is_linear = not re.search("mod|div", str(affine_map))
        self.plain_loops = [each.position if isinstance(each, ir.AffineDimExpr) else None for each in results]
        """For each dimension, the loop that its index is, if it is exactly one."""

    def __call__(self, positions: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(index(positions) for index in self._indices)

    @cached_property
    def matrix(self) -> Array:
        """Of a linear map: a row for each loop, with how far one step moves each index."""
        origin = np.array(self([0] * self.loop_count), int)
        steps = [np.subtract(self(step), origin) for step in np.eye(self.loop_count, dtype=int).tolist()]
        return np.array(steps, int).reshape(self.loop_count, len(origin))


def _index(expr: ir.AffineExpr) -> _Index:
    if isinstance(expr, ir.AffineDimExpr):
        return operator.itemgetter(expr.position)
    if isinstance(expr, ir.AffineConstantExpr):
        value = expr.value
        return lambda _: value
    combine, left, right = _OPERATORS[type(expr)], _index(expr.lhs), _index(expr.rhs)
    return lambda positions: combine(left(positions), right(positions))


def _loops(expr: ir.AffineExpr) -> set[int]:
    if isinstance(expr, ir.AffineBinaryExpr):
        return _loops(expr.lhs) | _loops(expr.rhs)
    return {expr.position} if isinstance(expr, ir.AffineDimExpr) else set()


def dtype_of(type_: ir.Type) -> Dtype:
    """That of its elements, signless. A vector, or a type that NumPy lacks, gives `object`."""
    is_array = isinstance(type_, ir.ShapedType) and not isinstance(type_, ir.VectorType)
    element = str(type_.element_type if is_array else type_)
    signless = element.removeprefix("u")
    return dtypes.dtype_of(signless) if signless in dtypes.DTYPES else np.dtype(object)


def plain(attribute: ir.Attribute, code: str) -> Any:
    """`code` is the module's text, which alone holds the data of resources."""
    match attribute:
        case ir.BoolAttr() | ir.IntegerAttr() | ir.FloatAttr() | ir.StringAttr() | ir.FlatSymbolRefAttr():
            return attribute.value
        case ir.DenseI32ArrayAttr() | ir.DenseI64ArrayAttr():
            return list(attribute)
        case ir.ArrayAttr():
            return [plain(each, code) for each in attribute]
        case ir.AffineMapAttr() if not attribute.value.n_symbols:
            return IndexMap(attribute.value)
        case ir.TypeAttr() if isinstance(attribute.value, ir.ShapedType):
            return tuple(attribute.value.shape), dtype_of(attribute.value)
        case ir.DenseElementsAttr() if not dtype_of(attribute.type).hasobject:
            return _dense(attribute, dtype_of(attribute.type))
    resource = re.fullmatch("dense_resource<(.*)> : [^:]*", text := str(attribute))
    if resource and not dtype_of(attribute.type).hasobject:
        data = code.rpartition("{-#")[2].partition(f' {resource[1]}: "0x')[2].partition('"')[0]
        return np.frombuffer(bytes.fromhex(data)[_ALIGNMENT_BYTES:], dtype_of(attribute.type))
    return text


def _dense(attribute: ir.DenseElementsAttr, dtype: Dtype) -> Array:
    """A splat is one element, and any other is flat."""
    if attribute.is_splat:
        return np.array(attribute.get_splat_value().value).astype(dtype)
    if dtype.name != "bfloat16":
        return np.array(attribute).astype(dtype).reshape(-1)
    literal = str(attribute).removeprefix("dense<").rpartition("> : ")[0]  # the bindings give no buffer of these
    if literal.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(literal[3:-1]), dtype)
    numbers = re.findall(r"[^][,\s]+", literal)
    return np.array([np.uint16(int(each, 16)).view(dtype) if "x" in each else float(each) for each in numbers], dtype)
