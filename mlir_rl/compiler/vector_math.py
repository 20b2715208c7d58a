"""`exp`, `log`, `tanh` and `erf` on vectors, as polynomials. LLVM would call libm once for each lane.

docs/schedules.md gives the error bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, chebyshev

from mlir_rl.compiler.emitter import Emitter, Value, type_text

# log(2) in two parts. The first has so few bits that its product with any exponent is exact.
_LOG2_HIGH, _LOG2_LOW = 355 / 512, -2.1219444005469058277e-4
_CONTRACT = " fastmath<contract>"


class _Format(NamedTuple):
    dtype: type[np.floating]
    integer: str
    exp_degree: int
    log_terms: int
    erf_degree: int
    erf_reach: float
    """Past this, erf rounds to 1."""


_FORMATS = {"f32": _Format(np.float32, "i32", 7, 4, 8, 4.0), "f64": _Format(np.float64, "i64", 13, 10, 22, 6.0)}


@dataclass(frozen=True)
class _Lanes:
    """A vector whose operators write MLIR."""

    emit: Emitter
    value: Value

    @property
    def format(self) -> _Format:
        return _FORMATS[self.value.element]

    @property
    def limits(self) -> np.finfo[np.floating]:
        return np.finfo(self.format.dtype)

    def like(self, other: _Lanes | float) -> _Lanes:
        if isinstance(other, _Lanes):
            return other
        is_float = self.value.element in _FORMATS
        literal = hex(_bits(other, self.format) % (1 << self.limits.bits)) if is_float else str(other)
        return self._named(self.emit.constant(f"dense<{literal}> : {self.value.type}"))

    def op(self, name: str, *others: _Lanes | float, flags: str = "") -> _Lanes:
        names = ", ".join(self.like(each).value.name for each in (self, *others))
        return self._named(self.emit.op(f"{name} {names}{flags} : {self.value.type}"))

    def cast(self, name: str, element: str) -> _Lanes:
        return _Lanes(self.emit, self.emit.convert(name, self.value, element))

    def where(self, predicate: str, bound: float, then: _Lanes | float, otherwise: _Lanes | float) -> _Lanes:
        condition = self.op(f"arith.cmpf {predicate},", bound).value.name
        types = f"{type_text('i1', self.value.width)}, {self.value.type}"
        choices = f"{self.like(then).value.name}, {self.like(otherwise).value.name}"
        return self._named(self.emit.op(f"arith.select {condition}, {choices} : {types}"))

    def polynomial(self, coefficients: Sequence[float]) -> _Lanes:
        """From the constant term up."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total * self + coefficient
        return total

    def __add__(self, other: _Lanes | float) -> _Lanes:
        return self.op("arith.addf", other, flags=_CONTRACT)

    def __sub__(self, other: _Lanes | float) -> _Lanes:
        return self.op("arith.subf", other, flags=_CONTRACT)

    def __mul__(self, other: _Lanes | float) -> _Lanes:
        return self.op("arith.mulf", other, flags=_CONTRACT)

    def __truediv__(self, other: _Lanes) -> _Lanes:
        return self.op("arith.divf", other)

    def _named(self, name: str) -> _Lanes:
        return _Lanes(self.emit, self.value._replace(name=name))


def expand(emit: Emitter, name: str, operand: Value) -> Value | None:
    """The op's result, if this module has an expansion for it."""
    if name not in _FUNCTIONS or operand.element not in _FORMATS or not operand.width:
        return None
    return _FUNCTIONS[name](_Lanes(emit, operand)).value


def _bits(number: float, format_: _Format) -> int:
    return int(np.array(number, format_.dtype).view(f"int{format_.integer[1:]}"))


def _reduced(x: _Lanes) -> tuple[_Lanes, _Lanes]:
    """For `x = n log(2) + r`: `exp(r) - 1`, and `n` as an integer in the place of a float's exponent."""
    rounder = 1.5 * 2.0**x.limits.nmant  # adding this leaves the nearest integer in the low bits
    shifted = x * math.log2(math.e) + rounder
    n = shifted - rounder
    r = x - n * _LOG2_HIGH - n * _LOG2_LOW
    tail = r.polynomial([1 / math.factorial(power) for power in range(2, x.format.exp_degree + 1)])
    return r * r * tail + r, shifted.cast("arith.bitcast", x.format.integer).op("arith.shli", x.limits.nmant)


def _scaled(x: _Lanes, exponent: _Lanes) -> _Lanes:
    return x.cast("arith.bitcast", x.format.integer).op("arith.addi", exponent).cast("arith.bitcast", x.value.element)


def _exp(x: _Lanes) -> _Lanes:
    fraction, exponent = _reduced(x)
    normal = x.where("ole", math.log(x.limits.smallest_normal), 0.0, _scaled(fraction + 1.0, exponent))
    largest = float(np.nextafter(x.format.dtype(math.log(x.limits.max)), x.format.dtype(0)))
    return x.where("ole", largest, normal, x + math.inf)  # the sum keeps a NaN


def _expm1(x: _Lanes) -> _Lanes:
    """For `x` far from overflow and underflow."""
    fraction, exponent = _reduced(x)
    power = _scaled(x.like(1.0), exponent)
    return power * fraction + (power - 1.0)


def _magnitude(x: _Lanes, most: float) -> _Lanes:
    size = x.op("math.absf")
    return size.where("ogt", most, most, size)


def _tanh(x: _Lanes) -> _Lanes:
    grown = _expm1(_magnitude(x, 20.0) * 2.0)
    return (grown / (grown + 2.0)).op("math.copysign", x)


def _erf(x: _Lanes) -> _Lanes:
    """`1 - exp(-t q(t))`, where `q` is smooth enough for one polynomial over the whole range."""
    size = _magnitude(x, x.format.erf_reach)
    slope = (size * (2 / x.format.erf_reach) - 1.0).polynomial(_erf_coefficients(x.value.element))
    return _expm1(size * slope).op("math.copysign", x)


@cache
def _erf_coefficients(element: str) -> list[float]:
    """A least-squares fit of `log(erfc(t)) / t`, weighted by its effect on the relative error of erf."""
    format_, nodes = _FORMATS[element], chebyshev.chebpts1(512)
    points = (nodes + 1) * format_.erf_reach / 2
    values = np.array([(math.log1p(-math.erf(t)) if t < 1 else math.log(math.erfc(t))) / t for t in points])
    weights = np.array([t * math.erfc(t) / math.erf(t) + np.finfo(format_.dtype).eps ** 0.75 for t in points])
    fit = Chebyshev([0.0])
    for _ in range(2):  # the second round fits the first one's rounding errors
        fit += Chebyshev(chebyshev.chebfit(nodes, values - fit(nodes), format_.erf_degree, w=weights, full=True)[0])
    return [float(coefficient) for coefficient in chebyshev.cheb2poly(fit.coef)]


def _log(x: _Lanes) -> _Lanes:
    """`n log(2) + 2 atanh((m - 1) / (m + 1))`, for `x = m 2^n` with `m` within a factor sqrt(2) of 1."""
    limits, smallest = x.limits, float(x.limits.smallest_normal)
    bits = x.where("olt", smallest, x * 2.0**limits.nmant, x).cast("arith.bitcast", x.format.integer)
    exponent = bits.op("arith.subi", _bits(math.sqrt(0.5), x.format)).op("arith.shrsi", limits.nmant)
    m = bits.op("arith.subi", exponent.op("arith.shli", limits.nmant)).cast("arith.bitcast", x.value.element)
    n = exponent.cast("arith.sitofp", x.value.element) - x.where("olt", smallest, limits.nmant, 0.0)
    s = (m - 1.0) / (m + 1.0)
    tail = (s * s).polynomial([2 / (2 * term + 3) for term in range(x.format.log_terms)])
    finite = n * _LOG2_HIGH + (s * 2.0 + (s * s * s * tail + n * _LOG2_LOW))
    positive = x.where("olt", math.inf, finite, x)
    return x.where("ole", 0.0, x.where("oeq", 0.0, -math.inf, math.nan), positive)


_FUNCTIONS: dict[str, Callable[[_Lanes], _Lanes]] = {
    "math.exp": _exp,
    "math.log": _log,
    "math.tanh": _tanh,
    "math.erf": _erf,
}
