"""Ops on single elements, with PyTorch's type promotion and its results for special values."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlir_rl.importers.pytorch.emit.code import RULES, GraphValue, aten, rule
from mlir_rl.importers.pytorch.emit.dtypes import Number, opmath
from mlir_rl.importers.pytorch.emit.loops import elementwise
from mlir_rl.importers.pytorch.emit.scalars import Scalar, constant

Input = GraphValue | Number
_OVERLOADS = ("default", "Tensor", "Scalar", "Scalar_Tensor", "Tensor_Scalar", "Tensor_Tensor")
_MAX_MULTIPLIED_EXPONENT = 16


def pointwise(
    body: Callable[..., Scalar],
    inputs: tuple[Input, ...],
    common: torch.dtype,
    result: torch.dtype,
    rounded: bool = True,
) -> GraphValue:
    """`body` sees its inputs converted to `common`, and in float32 if that is a half type.

    Unless `rounded`, a last input that is one number goes to float32 directly, as a factor or a divisor does.
    """
    tensors = [each for each in inputs if isinstance(each, GraphValue)]

    def element(*elements: Scalar) -> Scalar:
        given, operands = iter(elements), []
        for number, each in enumerate(inputs, 1):
            is_number = not isinstance(each, GraphValue) or not each.rank
            dtype = opmath(common) if not rounded and is_number and number == len(inputs) else common
            scalar = next(given).to(dtype) if isinstance(each, GraphValue) else constant(tensors[0].code, each, dtype)
            operands.append(scalar.to(opmath(common)))
        return body(*operands)

    return elementwise(element, tensors, result)


def _register(name: str, function: Callable[..., GraphValue]) -> None:
    packet = getattr(aten, name)
    RULES.update({getattr(packet, each): function for each in _OVERLOADS if each in packet.overloads()})


def _arithmetic(body: Callable[..., Scalar], out: Tensor, *inputs: Input, **options: Any) -> GraphValue:
    return pointwise(partial(body, **options), inputs, out.dtype, out.dtype)


def _scaling(body: Callable[..., Scalar], out: Tensor, *inputs: Input) -> GraphValue:
    return pointwise(body, inputs, out.dtype, out.dtype, rounded=False)


def _predicate(body: Callable[..., Scalar], out: Tensor, *inputs: Input) -> GraphValue:
    samples: list[Any] = [
        torch.empty([1] * each.rank, dtype=each.dtype) if isinstance(each, GraphValue) else each for each in inputs
    ]
    return pointwise(body, inputs, torch.result_type(samples[0], samples[-1]), torch.bool)


def _logical(body: Callable[..., Scalar], out: Tensor, *inputs: Input) -> GraphValue:
    return pointwise(body, inputs, torch.bool, torch.bool)


def _math(name: str) -> Callable[..., Scalar]:
    return lambda x, *others: x.apply(f"math.{name}", *others)


def _rounding(name: str) -> Callable[[Scalar], Scalar]:
    return lambda x: x.apply(f"math.{name}") if x.is_float else x


def _abs(x: Scalar) -> Scalar:
    return x.apply("math.absf") if x.is_float else (x < 0).select(-x, x)


def _signs_differ(remainder: Scalar, divisor: Scalar) -> Scalar:
    return remainder.ne(0) & (remainder < 0).ne(divisor < 0)


def _fmod(x: Scalar, y: Scalar) -> Scalar:
    """The least integer over -1 overflows, so that divisor is replaced by one with the same remainder."""
    return x % (y if x.is_float or not x.dtype.is_signed else y.eq(-1).select(y.like(1), y))


def _remainder(x: Scalar, y: Scalar) -> Scalar:
    rest = _fmod(x, y)
    return _signs_differ(rest, y).select(rest + y, rest)


def _truncating_divide(x: Scalar, y: Scalar) -> Scalar:
    if x.is_float or not x.dtype.is_signed:
        return _rounding("trunc")(x / y)
    return y.eq(-1).select(-x, x / y.eq(-1).select(y.like(1), y))


def floor_divide(x: Scalar, y: Scalar) -> Scalar:
    """For floats this is Python's algorithm: the floor of the rounded quotient can be one too large."""
    rest = _fmod(x, y)
    quotient = (x - rest) / y if x.is_float else _truncating_divide(x, y)
    quotient = _signs_differ(rest, y).select(quotient - 1, quotient)
    if not x.is_float:
        return quotient
    whole = quotient.apply("math.floor")
    whole = (quotient - whole > 0.5).select(whole + 1, whole)
    return y.eq(0).select(x / y, quotient.eq(0).select(x.like(0).apply("math.copysign", x / y), whole))


def _shift_left(x: Scalar, count: Scalar) -> Scalar:
    bits = 8 * x.dtype.itemsize
    return count.compare("ult", bits).select(x << (count & (bits - 1)), 0)


def _shift_right(x: Scalar, count: Scalar) -> Scalar:
    bits = 8 * x.dtype.itemsize
    return count.compare("ult", bits).select(x >> (count & (bits - 1)), (x < 0).select(x.like(-1), 0))


def _power(x: Scalar, exponent: Scalar) -> Scalar:
    """Integers go by repeated squaring, a step for each bit of the exponent."""
    if x.is_float:
        return x.apply("math.powf", exponent)
    product, square = x.like(1), x
    for bit in range(8 * x.dtype.itemsize):
        product = (exponent & (1 << bit)).ne(0).select(product * square, product)
        square = square * square
    return ((exponent < 0) & _abs(x).ne(1)).select(x.like(0), product)


def _gelu(x: Scalar, approximate: str = "none") -> Scalar:
    if approximate == "tanh":
        return x * ((((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("math.tanh") + 1) * 0.5)
    return x * (((x * math.sqrt(0.5)).apply("math.erf") + 1) * 0.5)


_FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf erfc copysign"
_ANGLES = "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
_ARITHMETIC: dict[str, Callable[..., Scalar]] = {
    **{name: _math(name) for name in f"{_FUNCTIONS} {_ANGLES}".split()},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    "round": _rounding("roundeven"),
    "add": lambda x, y, alpha=1: x + (y if alpha == 1 else y * alpha),
    "sub": lambda x, y, alpha=1: x - (y if alpha == 1 else y * alpha),
    "neg": operator.neg,
    "abs": _abs,
    "sign": lambda x: (x < 0).select(x.like(-1), (x > 0).to(x.dtype)),
    "reciprocal": lambda x: x.like(1) / x,
    "sigmoid": lambda x: x.like(1) / ((-x).apply("math.exp") + 1),
    "relu": lambda x: x.compare("ugt", 0).select(x, 0) if x.is_float else x.maximum(0),
    "gelu": _gelu,
    "maximum": lambda x, y: ((x > y) | x.is_nan()).select(x, y),
    "minimum": lambda x, y: ((x < y) | x.is_nan()).select(x, y),
    "fmax": lambda x, y: (x.is_nan() | (y > x)).select(y, x),
    "fmin": lambda x, y: (x.is_nan() | (y < x)).select(y, x),
    "fmod": _fmod,
    "remainder": _remainder,
    "pow": _power,
    "hypot": lambda x, y: _hypot(_abs(x), _abs(y)),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _shift_left),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _shift_right),
}
_SCALINGS: dict[str, Callable[..., Scalar]] = {
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_divide": floor_divide,
}
_PREDICATES: dict[str, Callable[..., Scalar]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Scalar.eq,
    "ne": Scalar.ne,
    "isnan": Scalar.is_nan,
    "isinf": lambda x: _abs(x).eq(math.inf) if x.is_float else x.ne(x),
    "signbit": lambda x: (x.like(1).apply("math.copysign", x) if x.is_float else x) < 0,
}
_LOGICAL: dict[str, Callable[..., Scalar]] = {
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
}
for _kind, _bodies in (
    (_arithmetic, _ARITHMETIC),
    (_scaling, _SCALINGS),
    (_predicate, _PREDICATES),
    (_logical, _LOGICAL),
):
    for _name, _body in _bodies.items():
        _register(_name, partial(_kind, _body))


def _hypot(x: Scalar, y: Scalar) -> Scalar:
    """Scaled by the longer side, so that no square overflows."""
    longer = x.maximum(y)
    ratio = x.minimum(y) / longer
    length = longer.eq(0).select(longer, longer * (ratio * ratio + 1).apply("math.sqrt"))
    return (x.eq(math.inf) | y.eq(math.inf)).select(x.like(math.inf), length)


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(out: Tensor, x: Input, y: Input, rounding_mode: str | None = None) -> GraphValue:
    if rounding_mode == "trunc" and isinstance(y, GraphValue) and y.size > 1:  # PyTorch rounds a half quotient first.
        return _arithmetic(lambda x, y: _truncated(x, y, out.dtype), out, x, y)
    body = {None: operator.truediv, "trunc": _truncating_divide, "floor": floor_divide}[rounding_mode]
    return _scaling(body, out, x, y)


def _truncated(x: Scalar, y: Scalar, dtype: torch.dtype) -> Scalar:
    return (x / y).to(dtype).to(x.dtype).apply("math.trunc") if x.is_float else _truncating_divide(x, y)


@rule(aten.pow.Tensor_Scalar)
def _constant_power(out: Tensor, base: GraphValue, exponent: Input) -> GraphValue:
    if isinstance(exponent, GraphValue):
        return _arithmetic(_power, out, base, exponent)
    if exponent in (0.5, -0.5):
        return _arithmetic(_math("sqrt" if exponent > 0 else "rsqrt"), out, base)
    if exponent not in range(-2, _MAX_MULTIPLIED_EXPONENT + 1):
        return _arithmetic(_power, out, base, exponent)

    def multiplied(x: Scalar) -> Scalar:
        product = math.prod([x] * (abs(int(exponent)) - 1), start=x) if exponent else x.like(1)
        return product if exponent >= 0 else x.like(1) / product

    return _arithmetic(multiplied, out, base)


def _replace_if(test: Scalar, element: Scalar, limit: Scalar, source: Input) -> Scalar:
    """A comparison keeps a NaN element, and is quicker than `maximumf`. Only a NaN limit needs a second one."""
    may_be_nan = isinstance(source, GraphValue) or math.isnan(source)
    return (test | limit.is_nan() if may_be_nan else test).select(limit, element)


@rule(aten.clamp.default, aten.clamp.Tensor)
def _clamp(out: Tensor, x: GraphValue, low: Input | None = None, high: Input | None = None) -> GraphValue:
    def clamped(element: Scalar, *limits: Scalar) -> Scalar:
        if low is not None:
            element = _replace_if(element < limits[0], element, limits[0], low)
        return element if high is None else _replace_if(element > limits[-1], element, limits[-1], high)

    return _arithmetic(clamped, out, x, *(each for each in (low, high) if each is not None))


@rule(aten.where.self)
def _where(out: Tensor, condition: GraphValue, x: GraphValue, y: GraphValue) -> GraphValue:
    def choose(test: Scalar, chosen: Scalar, other: Scalar) -> Scalar:
        return test.to(torch.bool).select(chosen.to(out.dtype), other.to(out.dtype))

    return elementwise(choose, [condition, x, y], out.dtype)
