"""Integer ops, and conversions. An integer has a radius only if it follows from a float that was near a step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mlir_rl.reference import floats
from mlir_rl.reference.interval import JUMP, Array, Dtype, Interval, any_value

Reading = Callable[[Interval], Interval]
"""Takes signless bits for a number."""


def signed(operand: Interval) -> Interval:
    value = operand.value
    return _ordered(-value.astype(np.int8) if value.dtype.kind == "b" else value, operand)


def unsigned(operand: Interval) -> Interval:
    return _ordered(operand.value.astype(f"u{operand.value.dtype.itemsize}"), operand)


def _ordered(value: Array, operand: Interval) -> Interval:
    """An interval that wraps round the ends of the type could be anywhere."""
    if operand.radius is None or operand.value.dtype.kind == "b":
        return Interval(value, operand.radius)
    limits = np.iinfo(value.dtype)
    wraps = (value - operand.radius < limits.min) | (value + operand.radius > limits.max)
    return Interval(value, operand.radius).doubted(wraps & (operand.radius > 0))


def wrapped(value: Array, dtype: Dtype, radius: Array | None = None) -> Interval:
    value = (value & 1).astype(bool) if dtype.kind == "b" else value.astype(dtype)
    return Interval(value) if radius is None else Interval(value, np.fmin(radius, any_value(dtype))).tidied()


def _bits(dtype: Dtype) -> int:
    return 1 if dtype.kind == "b" else 8 * dtype.itemsize


def _exact(function: Callable[..., Array], read: Reading, *operands: Interval) -> Interval:
    """For an op whose result may be anything once an operand is in doubt."""
    result = wrapped(function(*(read(each).value for each in operands)), operands[0].value.dtype)
    for radius in (each.radius for each in operands):
        result = result if radius is None else result.doubted(radius > 0)
    return result


def _modular(function: np.ufunc, left: Interval, right: Interval) -> Interval:
    dtype, radius = left.value.dtype, None
    if left.radius is not None or right.radius is not None:
        radius = left.spread + right.spread
        if function is np.multiply:
            radius = (np.abs(right.wide) + right.spread) * left.spread + np.abs(left.wide) * right.spread
    values = (each.value.astype(np.int8) if dtype.kind == "b" else each.value for each in (left, right))
    return wrapped(function(*values), dtype, radius)


def _bitwise(function: np.ufunc, absorbing: int | None, left: Interval, right: Interval) -> Interval:
    result = _exact(function, signed, left, right)
    if result.radius is None or absorbing is None:
        return result
    decided = [(signed(each).value == absorbing) & (each.spread == 0) for each in (left, right)]
    return Interval(result.value, np.where(decided[0] | decided[1], 0, result.radius)).tidied()


def _extreme(function: np.ufunc, read: Reading, left: Interval, right: Interval) -> Interval:
    first, second = read(left), read(right)
    result = floats.winner(function(first.value, second.value), first, second)
    return wrapped(result.value, left.value.dtype, result.radius)


def _toward_zero(left: Array, right: Array) -> Array:
    return (left - np.fmod(left, right)) // right


def _upward(left: Array, right: Array) -> Array:
    return left // right + (left % right != 0)


def _quotient(function: Callable[[Array, Array], Array], read: Reading, left: Interval, right: Interval) -> Interval:
    first, second = read(left), read(right)
    radius = None if first.radius is None else np.ceil(first.radius / np.abs(second.wide))
    result = wrapped(function(first.value, second.value), left.value.dtype, radius)
    return result.doubted((second.value == 0) | (second.spread > 0))


def _remainder(read: Reading, left: Interval, right: Interval) -> Interval:
    return _exact(np.fmod, read, left, right).doubted(right.value == 0)


def _shifted(function: np.ufunc, read: Reading, operand: Interval, count: Interval) -> Interval:
    number, places = read(operand), unsigned(count)
    radius = None if number.radius is None else np.ceil(number.radius * 2.0 ** _direction(function, places.wide))
    result = wrapped(function(number.value, places.value.astype(number.value.dtype)), operand.value.dtype, radius)
    return result.doubted((places.value >= _bits(operand.value.dtype)) | (places.spread > 0))


def _direction(shift: np.ufunc, places: Array) -> Array:
    return places if shift is np.left_shift else -places


def _magnitude(operand: Interval) -> Interval:
    number = signed(operand)
    return wrapped(np.abs(number.value), operand.value.dtype, number.radius)


def _power(base: Array, exponent: Array) -> Array:
    inverse = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, inverse, np.power(base, np.maximum(exponent, 0)))


def _leading_zeros(value: Array) -> Array:
    for step in range(_bits(value.dtype).bit_length() - 1):
        value = value | (value >> (1 << step))
    return np.bitwise_count(~value)


def _high_half(left: Array, right: Array) -> Array:
    """Of the product, which Python's integers hold whole."""
    bits = _bits(left.dtype)
    high = np.asarray(left).astype(object) * np.asarray(right).astype(object) >> bits
    return np.array(high % (1 << bits), np.uint64)


def _long_product(read: Reading, left: Interval, right: Interval) -> list[Interval]:
    return [_modular(np.multiply, left, right), _exact(_high_half, read, left, right)]


def _sum_and_carry(left: Interval, right: Interval) -> list[Interval]:
    total = _modular(np.add, left, right)
    return [total, compare(_UNSIGNED_LESS, total, left)]


_ORDERS = (np.equal, np.not_equal, *(np.less, np.less_equal, np.greater, np.greater_equal) * 2)
_UNSIGNED_LESS = 6
"""`arith.cmpi` numbers its predicates as above, the unsigned ones last."""


def compare(predicate: int, left: Interval, right: Interval) -> Interval:
    first, second = map(signed if predicate < _UNSIGNED_LESS else unsigned, (left, right))
    result = Interval(_ORDERS[predicate](first.value, second.value))
    if first.radius is None and second.radius is None:
        return result
    spread = first.spread + second.spread
    return result.doubted((spread > 0) & (np.abs(first.wide - second.wide) <= spread))


def _resized(read: Reading, dtype: Dtype, operand: Interval) -> Interval:
    number = read(operand) if _bits(dtype) > _bits(operand.value.dtype) else operand
    return wrapped(number.value, dtype, number.radius)


def _to_float(read: Reading, dtype: Dtype, operand: Interval) -> Interval:
    number = read(operand)
    size, spread = np.abs(number.wide), JUMP * number.spread
    if dtype.itemsize < 8:  # a large integer may be rounded twice, on its way through a wider float
        spread = spread + np.where(size > 1 << 24, floats.epsilon(np.dtype(np.float32)) * size, 0)
    return floats.rounded(number.wide, spread, dtype, [number])


def _from_float(is_signed: bool, dtype: Dtype, operand: Interval) -> Interval:
    """A float that the type cannot hold gives poison."""
    bits = _bits(dtype)
    least, end = (-(2.0 ** (bits - 1)), 2.0 ** (bits - 1)) if is_signed else (0, 2.0**bits)
    whole, low, high = (np.trunc(operand.wide + step) for step in (0, -operand.spread, operand.spread))
    result = wrapped(whole.astype(np.int64 if is_signed else np.uint64), dtype, np.maximum(high - whole, whole - low))
    return result.doubted(~((low >= least) & (high < end)))


def _same_bits(dtype: Dtype, operand: Interval) -> Interval:
    if operand.value.dtype == dtype:
        return operand
    result = Interval(np.asarray(operand.value).view(dtype))
    if not operand.is_float:
        return result.doubted(operand.spread > 0)
    # The bits of floats of one sign are in their order, and NaN has many patterns.
    ends = ((operand.wide + step).astype(operand.value.dtype) for step in (operand.spread, -operand.spread))
    swing = np.maximum(*(np.abs(np.asarray(end).view(dtype) - result.wide) for end in ends))
    changes_sign = (operand.spread > 0) & ~(np.abs(operand.wide) > operand.spread)
    result = wrapped(result.value, dtype, np.where(operand.spread > 0, swing + np.spacing(np.abs(result.wide)), 0))
    return result.doubted(changes_sign | np.isnan(operand.value))


RULES: dict[str, Callable[..., Any]] = {
    "arith.addi": partial(_modular, np.add),
    "arith.subi": partial(_modular, np.subtract),
    "arith.muli": partial(_modular, np.multiply),
    "arith.andi": partial(_bitwise, np.bitwise_and, 0),
    "arith.ori": partial(_bitwise, np.bitwise_or, -1),
    "arith.xori": partial(_bitwise, np.bitwise_xor, None),
    "arith.floordivsi": partial(_quotient, np.floor_divide, signed),
    "arith.shli": partial(_shifted, np.left_shift, signed),
    "arith.addui_extended": _sum_and_carry,
    "math.absi": _magnitude,
    "math.ipowi": partial(_exact, _power, signed),
    "math.ctpop": partial(_exact, np.bitwise_count, unsigned),
    "math.ctlz": partial(_exact, _leading_zeros, unsigned),
    "math.cttz": partial(_exact, lambda value: np.bitwise_count(~value & (value - 1)), unsigned),
}
CONVERSIONS: dict[str, Callable[[Dtype, Interval], Interval]] = {
    "arith.extf": floats.convert,
    "arith.truncf": floats.convert,
    "arith.trunci": partial(_resized, signed),
    "arith.index_cast": partial(_resized, signed),
    "arith.index_castui": partial(_resized, unsigned),
    **dict.fromkeys(("arith.bitcast", "tensor.bitcast", "builtin.unrealized_conversion_cast"), _same_bits),
}
for _suffix, _read in (("si", signed), ("ui", unsigned)):
    RULES |= {
        f"arith.max{_suffix}": partial(_extreme, np.maximum, _read),
        f"arith.min{_suffix}": partial(_extreme, np.minimum, _read),
        f"arith.div{_suffix}": partial(_quotient, _toward_zero, _read),
        f"arith.ceildiv{_suffix}": partial(_quotient, _upward, _read),
        f"arith.rem{_suffix}": partial(_remainder, _read),
        f"arith.shr{_suffix}": partial(_shifted, np.right_shift, _read),
        f"arith.mul{_suffix}_extended": partial(_long_product, _read),
    }
    CONVERSIONS |= {
        f"arith.ext{_suffix}": partial(_resized, _read),
        f"arith.{_suffix}tofp": partial(_to_float, _read),
        f"arith.fpto{_suffix}": partial(_from_float, _read is signed),
    }
