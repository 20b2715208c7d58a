"""Float ops. Each gives what IEEE arithmetic gives, and a radius for what a correct kernel may do otherwise.

A kernel may reorder sums, fuse a multiply and an add, and be off by a few units in the last place in math functions.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from mlir_rl.reference.interval import JUMP, Array, Dtype, Interval
from mlir_rl.runtime.dtypes import float_limits

_ROUNDING_ULPS = 2.5
"""Six standard deviations of the difference between two roundings."""
_MATH_ULPS = {2: 1, 4: 16, 8: 16}
"""By the bytes of an element. Half precision is computed in single precision, and rounded once more."""


@cache
def epsilon(dtype: Dtype) -> float:
    return float(float_limits(dtype).eps)


@cache
def _least(dtype: Dtype) -> float:
    """The finest step to rely on. Vector math may flush a subnormal result to zero."""
    flushed = np.finfo(np.float64 if dtype.itemsize == 8 else np.float32).smallest_normal
    return max(float(float_limits(dtype).smallest_subnormal), float(flushed))


def rounded(wide: Array, spread: Array, dtype: Dtype, operands: Sequence[Interval], may_fuse: bool = False) -> Interval:
    """A result that is within `spread` of `wide` before it is rounded. With `may_fuse`, it need not be rounded."""
    value, size = wide.astype(dtype), np.abs(wide)
    high = (size + spread).astype(dtype)
    if dtype.itemsize == 8:
        certain = (spread == 0) & ((wide == 0) | (not may_fuse))
    elif may_fuse:
        certain = (spread == 0) & ((value == wide) | np.isinf(value))
    else:
        certain = (size - spread).astype(dtype) == high
    radius = _quadrature(spread, _ROUNDING_ULPS * epsilon(dtype) * size + _least(dtype), dtype)
    if not np.isfinite(high).all():
        certain = certain | (~np.isfinite(wide) & ((spread == 0) | _stays_infinite(operands)))
        radius = np.where(np.isfinite(high), radius, np.inf)
    return Interval(value, np.where(certain, 0, radius)).tidied()


def _quadrature(first: Array, second: Array, dtype: Dtype) -> Array:
    """`hypot` is slow, and only the radii of float64 overflow when they are squared."""
    return np.hypot(first, second) if dtype.itemsize == 8 else np.sqrt(first * first + second * second)


def _stays_infinite(operands: Sequence[Interval]) -> Array:
    """Where an infinity or NaN comes from one among the operands, or from exact operands, as a mask's does."""
    known = reduce(np.logical_and, (np.isfinite(each.spread) for each in operands))
    inherited = reduce(np.logical_or, (~np.isfinite(each.value) for each in operands))
    exact = reduce(np.logical_and, (each.spread == 0 for each in operands))
    return known & (inherited | exact)


def _both(first: Array, second: Array, left: Interval, right: Interval) -> Array:
    """The effects of two operands' errors together. Adding independent ones in full would double at each shortcut."""
    if left.sources and right.sources and left.sources.isdisjoint(right.sources):
        return _quadrature(first, second, left.value.dtype)
    return first + second


def _sum(function: np.ufunc, left: Interval, right: Interval) -> Interval:
    if left.radius is None and right.radius is None:
        return Interval(function(left.value, right.value))
    spread = _both(left.spread, right.spread, left, right)
    return rounded(function(left.wide, right.wide), spread, left.value.dtype, (left, right))


def _product_spread(left: Interval, right: Interval) -> Array:
    if right.radius is None:
        return left.spread if left.radius is None else np.abs(right.wide) * left.radius
    if left.radius is None:
        return np.abs(left.wide) * right.radius
    return _both((np.abs(right.wide) + right.radius) * left.radius, np.abs(left.wide) * right.radius, left, right)


def _multiply(left: Interval, right: Interval) -> Interval:
    return rounded(left.wide * right.wide, _product_spread(left, right), left.value.dtype, (left, right), may_fuse=True)


def _divide(left: Interval, right: Interval) -> Interval:
    if left.radius is None and right.radius is None:
        return Interval(left.value / right.value)
    quotient, clearance = left.wide / right.wide, np.maximum(np.abs(right.wide) - right.spread, 0)
    spread = _both(left.spread, np.abs(quotient) * right.spread, left, right) / clearance
    return rounded(quotient, spread, left.value.dtype, (left, right))


def _remainder(left: Interval, right: Interval) -> Interval:
    value = np.fmod(left.wide, right.wide)
    spread = left.spread + np.abs(left.wide / right.wide) * right.spread
    wraps = (spread > 0) & (np.minimum(np.abs(value), np.abs(right.wide) - np.abs(value)) <= spread + right.spread)
    return rounded(value, spread + JUMP * wraps * np.abs(right.wide), left.value.dtype, (left, right))


def _extreme(function: np.ufunc, sign: int, left: Interval, right: Interval) -> Interval:
    value = function(left.value, right.value)
    if (zeros := (left.value == 0) & (right.value == 0)).any():  # IEEE puts -0 below +0, and NumPy does not
        value = np.where(zeros, sign * (sign * left.wide + sign * right.wide), value).astype(value.dtype)
    return winner(value, left, right)


def winner(value: Array, *rivals: Interval) -> Interval:
    """`value` is the largest or least of `rivals`. One that loses by more than its radius adds nothing."""
    wide = np.asarray(value, np.float64)
    reaches = [
        np.where(np.isinf(each.radius), np.inf, each.radius - np.abs(wide - each.wide))
        for each in rivals
        if each.radius is not None
    ]
    return Interval(value, reduce(np.fmax, reaches, np.zeros(()))).tidied() if reaches else Interval(value)


def _swing(function: Callable[..., Array], wide: Array, operands: Sequence[Interval]) -> Array:
    """How far `function` moves as each operand in turn goes to the ends of its interval."""
    total, centres = np.zeros(()), [each.wide for each in operands]
    for number, radius in enumerate(each.radius for each in operands):
        if radius is not None:
            ends = ([*centres[:number], centres[number] + step, *centres[number + 1 :]] for step in (radius, -radius))
            low, high = (_gap(function(*end), wide) for end in ends)
            gap = np.maximum(low, high)
            total = total + np.where(np.isinf(radius) | np.isnan(gap), np.inf, gap)
    return total


def _gap(first: Array, second: Array) -> Array:
    return np.where((first == second) | (np.isnan(first) & np.isnan(second)), 0, np.abs(first - second))


def _approximated(function: Callable[..., Array], *operands: Interval) -> Interval:
    dtype, wide = operands[0].value.dtype, function(*(each.wide for each in operands))
    own = _MATH_ULPS[dtype.itemsize] * epsilon(dtype) * np.abs(wide) + _least(dtype)
    # The exponential of a mask is exactly 0, and a safe softmax tests for that.
    is_limit = (wide == 0) & reduce(np.logical_or, (np.isinf(each.value) for each in operands))
    own = np.where(np.isfinite(wide) & ~is_limit, own, 0)
    return rounded(wide, _swing(function, wide, operands) + own, dtype, operands)


def _periodic(function: np.ufunc, operand: Interval) -> Interval:
    """The ends of an interval that spans a turn or a pole say nothing of what lies between them."""
    return _approximated(function, operand).doubted(operand.spread > 0.5)


def _power(base: Interval, exponent: Interval) -> Interval:
    result = _approximated(np.power, base, exponent)
    result = result.doubted((exponent.value < 0) & (np.abs(base.wide) <= base.spread) & (base.spread > 0))
    if exponent.is_float:
        return result
    spread = result.spread + epsilon(base.value.dtype) * np.abs(exponent.wide * result.wide)  # it is multiplied out
    return rounded(result.wide, spread, base.value.dtype, (base, exponent))


def _square_root(operand: Interval) -> Interval:
    wide = np.sqrt(operand.wide)
    return rounded(wide, _swing(np.sqrt, wide, [operand]), operand.value.dtype, [operand])


def _stepped(function: Callable[[Array], Array], operand: Interval) -> Interval:
    wide = function(operand.wide)
    return Interval(wide.astype(operand.value.dtype), JUMP * _swing(function, wide, [operand])).tidied()


def _round_half_away(wide: Array) -> Array:
    whole = np.trunc(wide)
    return np.where(np.abs(wide - whole) >= 0.5, whole + np.sign(wide), whole)


def _copy_sign(size: Interval, sign: Interval) -> Interval:
    unsure = (sign.spread > 0) & ~(np.abs(sign.wide) > sign.spread)
    radius = size.spread + np.where(unsure, 2 * JUMP * np.nan_to_num(np.abs(size.wide), posinf=np.inf), 0)
    return Interval(np.copysign(size.value, sign.value), radius).tidied()


def _classified(test: Callable[[Array], Array], operand: Interval) -> Interval:
    return Interval(test(operand.value)).doubted(np.isinf(operand.spread))


def _is_normal(value: Array) -> Array:
    return np.isfinite(value) & (np.abs(value) >= float_limits(value.dtype).smallest_normal)


def _error_function(name: str, wide: Array) -> Array:
    from scipy import special  # slow to import, and most programs have no use for it

    return getattr(special, name)(wide)


_ORDERS: dict[int, Callable[[Array, Array], Any]] = {
    0: lambda left, right: np.zeros(np.broadcast_shapes(left.shape, right.shape), bool),
    1: np.equal,
    2: np.greater,
    3: np.greater_equal,
    4: np.less,
    5: np.less_equal,
    6: lambda left, right: (left < right) | (left > right),
    7: lambda left, right: (left == left) & (right == right),
}
_NEGATED = {8: 6, 9: 5, 10: 4, 11: 3, 12: 2, 13: 1, 14: 7, 15: 0}
"""`arith.cmpf` numbers its predicates. Each unordered one is the negation of an ordered one."""


def compare(predicate: int, left: Interval, right: Interval) -> Interval:
    ordered = _NEGATED.get(predicate, predicate)
    result = Interval(_ORDERS[ordered](left.value, right.value) ^ (predicate in _NEGATED))
    if left.radius is None and right.radius is None:
        return result
    spread = left.spread + right.spread
    tests_for_nan = ordered == 7 or left.value.__array_interface__ == right.value.__array_interface__
    near = (spread > 0) & (np.abs(left.wide - right.wide) <= spread) & (not tests_for_nan)
    return result.doubted(near | np.isinf(spread))


def convert(dtype: Dtype, operand: Interval) -> Interval:
    """From one float type to another."""
    source = operand.value.dtype
    if dtype.itemsize > source.itemsize:
        return operand._replace(value=operand.value.astype(dtype))
    # From double to half precision is often rounded twice, on its way through single precision.
    twice = epsilon(np.dtype(np.float32)) * np.abs(operand.wide) if source.itemsize > 2 * dtype.itemsize else 0
    return rounded(operand.wide, operand.spread + twice, dtype, [operand])


maximum, minimum = partial(_extreme, np.maximum, 1), partial(_extreme, np.minimum, -1)
_SMOOTH: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt")},
    **{name: getattr(np, name) for name in ("cosh", "exp", "exp2", "expm1", "log", "log10", "log1p", "log2")},
    **{name: partial(_error_function, name) for name in ("erf", "erfc")},
    "rsqrt": lambda wide: 1 / np.sqrt(wide),
    "sinh": np.sinh,
    "tanh": np.tanh,
}
_STEPS: dict[str, Callable[[Array], Array]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round": _round_half_away,
    "roundeven": np.rint,
    "trunc": np.trunc,
}

RULES: dict[str, Callable[..., Any]] = {
    "arith.addf": partial(_sum, np.add),
    "arith.subf": partial(_sum, np.subtract),
    "arith.mulf": _multiply,
    "arith.divf": _divide,
    "arith.remf": _remainder,
    "arith.negf": lambda operand: operand._replace(value=-operand.value),
    "arith.maximumf": maximum,
    "arith.minimumf": minimum,
    "arith.maxnumf": partial(_extreme, np.fmax, 1),
    "arith.minnumf": partial(_extreme, np.fmin, -1),
    "math.absf": lambda operand: operand._replace(value=np.abs(operand.value)),
    "math.clampf": lambda operand, low, high: maximum(minimum(operand, high), low),
    "math.copysign": _copy_sign,
    "math.fma": lambda left, right, term: _sum(np.add, _multiply(left, right), term),
    "math.powf": _power,
    "math.fpowi": _power,
    "math.sqrt": _square_root,
    "math.sincos": lambda operand: [_periodic(np.sin, operand), _periodic(np.cos, operand)],
    "math.isnormal": partial(_classified, _is_normal),
    **{f"math.{name}": partial(_classified, getattr(np, name)) for name in ("isfinite", "isinf", "isnan")},
    **{f"math.{name}": partial(_periodic, getattr(np, name)) for name in ("sin", "cos", "tan")},
    **{f"math.{name}": partial(_approximated, function) for name, function in _SMOOTH.items()},
    **{f"math.{name}": partial(_stepped, function) for name, function in _STEPS.items()},
}
