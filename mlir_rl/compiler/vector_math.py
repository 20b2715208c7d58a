"""`exp`, `log`, `tanh` and `erf` on vectors, as polynomials. LLVM would call libm once for each lane.

Upstream lowers `expm1` and `log1p` to formulas that lose small arguments, so those are expanded on scalars too.
docs/schedules.md gives the error bounds.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, chebyshev

from mlir_rl.compiler.emitter import Value
from mlir_rl.compiler.lanes import Lanes

# log(2) in two parts. The first has so few bits that its product with any exponent is exact.
_LOG2_HIGH, _LOG2_LOW = 355 / 512, -2.1219444005469058277e-4
_ALSO_ON_SCALARS = ("math.expm1", "math.log1p")


class _Format(NamedTuple):
    exp_degree: int
    log_terms: int


_FORMATS = {"f32": _Format(7, 4), "f64": _Format(13, 10)}
_ERF_REACH = {"f32": 3.92, "f64": 6.0}
"""Past this, erf rounds to 1."""


def expand(name: str, x: Lanes) -> Value | None:
    """The op's result, if this module has an expansion for it."""
    if name not in _FUNCTIONS or x.element not in _FORMATS or not (x.value.width or name in _ALSO_ON_SCALARS):
        return None
    return _FUNCTIONS[name](x).value


def _reduced(x: Lanes) -> tuple[Lanes, Lanes]:
    """For `x = n log(2) + r`: `exp(r) - 1`, and `n` as an integer in the place of a float's exponent."""
    rounder = 1.5 * 2.0**x.limits.nmant  # adding this leaves the nearest integer in the low bits
    shifted = x * math.log2(math.e) + rounder
    n = shifted - rounder
    r = x - n * _LOG2_HIGH - n * _LOG2_LOW
    tail = r.polynomial([1 / math.factorial(power) for power in range(2, _FORMATS[x.element].exp_degree + 1)])
    return r * r * tail + r, shifted.as_integer().op("arith.shli", x.limits.nmant)


def _scaled(x: Lanes, exponent: Lanes) -> Lanes:
    return x.as_integer().op("arith.addi", exponent).cast("arith.bitcast", x.element)


def _exp(x: Lanes) -> Lanes:
    fraction, exponent = _reduced(x)
    normal = x.where("ole", math.log(x.limits.smallest_normal), 0.0, _scaled(fraction + 1.0, exponent))
    largest = float(np.nextafter(x.limits.dtype.type(math.log(x.limits.max)), x.limits.dtype.type(0)))
    return x.where("ole", largest, normal, x + math.inf)  # the sum keeps a NaN


def _moderate_expm1(x: Lanes) -> Lanes:
    """For `x` far from overflow and underflow."""
    fraction, exponent = _reduced(x)
    power = _scaled(x.like(1.0), exponent)
    return power * fraction + (power - 1.0)


def _expm1(x: Lanes) -> Lanes:
    moderate = x.where("olt", -40.0, -1.0, x.where("oeq", 0.0, x, _moderate_expm1(x)))
    return x.where("ole", 40.0, moderate, _exp(x))


def _magnitude(x: Lanes, most: float) -> Lanes:
    size = x.op("math.absf")
    return size.where("ogt", most, most, size)


def _tanh(x: Lanes) -> Lanes:
    grown = _moderate_expm1(_magnitude(x, 20.0) * 2.0)
    return (grown / (grown + 2.0)).op("math.copysign", x)


def _erf(x: Lanes) -> Lanes:
    """In f64, `1 - exp(-t q(t))`, where `q` is smooth enough for one polynomial over the whole range.

    In f32 a rational function is enough, and takes half the instructions.
    """
    if x.element == "f32":
        size, (above, below) = x.op("math.absf"), _erf_fraction()
        ratio = size * (x * x).polynomial(above) / (x * x).polynomial(below)
        return size.where("oge", _ERF_REACH["f32"], 1.0, ratio.where("ogt", 1.0, 1.0, ratio)).op("math.copysign", x)
    size = _magnitude(x, _ERF_REACH["f64"])
    slope = (size * (2 / _ERF_REACH["f64"]) - 1.0).polynomial(_erf_exponent())
    return _moderate_expm1(size * slope).op("math.copysign", x)


@cache
def _erf_fraction(degrees: tuple[int, int] = (6, 4)) -> tuple[list[float], list[float]]:
    """Polynomials in `t * t` whose ratio is `erf(t) / t`. Each fit's denominator weighs the next fit."""
    points = (chebyshev.chebpts1(512) + 1) * _ERF_REACH["f32"] / 2
    values = np.array([math.erf(t) / t for t in points])
    above, below = (np.vander(points**2, degree + 1, increasing=True) for degree in degrees)
    terms, weights = np.hstack([above, -values[:, None] * below[:, 1:]]), 1 / values
    for _ in range(8):
        scales = np.abs(terms * weights[:, None]).max(0)
        fit = np.linalg.lstsq(terms * weights[:, None] / scales, values * weights, rcond=None)[0] / scales
        numerator, denominator = fit[: degrees[0] + 1].tolist(), [1.0, *fit[degrees[0] + 1 :].tolist()]
        weights = 1 / (values * (below @ denominator))
    return numerator, denominator


@cache
def _erf_exponent(degree: int = 22) -> list[float]:
    """A least-squares fit of `log(erfc(t)) / t`, weighted by its effect on the relative error of erf."""
    nodes = chebyshev.chebpts1(512)
    points = (nodes + 1) * _ERF_REACH["f64"] / 2
    values = np.array([(math.log1p(-math.erf(t)) if t < 1 else math.log(math.erfc(t))) / t for t in points])
    weights = np.array([t * math.erfc(t) / math.erf(t) + np.finfo(np.float64).eps ** 0.75 for t in points])
    fit = Chebyshev([0.0])
    for _ in range(2):  # the second round fits the first one's rounding errors
        fit += Chebyshev(chebyshev.chebfit(nodes, values - fit(nodes), degree, w=weights, full=True)[0])
    return [float(coefficient) for coefficient in chebyshev.cheb2poly(fit.coef)]


def _log(x: Lanes) -> Lanes:
    """`n log(2) + 2 atanh((m - 1) / (m + 1))`, for `x = m 2^n` with `m` within a factor sqrt(2) of 1."""
    limits, smallest = x.limits, float(x.limits.smallest_normal)
    bits = x.where("olt", smallest, x * 2.0**limits.nmant, x).as_integer()
    exponent = bits.op("arith.subi", x.bits_of(math.sqrt(0.5))).op("arith.shrsi", limits.nmant)
    m = bits.op("arith.subi", exponent.op("arith.shli", limits.nmant)).cast("arith.bitcast", x.element)
    n = exponent.cast("arith.sitofp", x.element) - x.where("olt", smallest, limits.nmant, 0.0)
    s = (m - 1.0) / (m + 1.0)
    tail = (s * s).polynomial([2 / (2 * term + 3) for term in range(_FORMATS[x.element].log_terms)])
    finite = n * _LOG2_HIGH + (s * 2.0 + (s * s * s * tail + n * _LOG2_LOW))
    positive = x.where("olt", math.inf, finite, x)
    return x.where("ole", 0.0, x.where("oeq", 0.0, -math.inf, math.nan), positive)


def _log1p(x: Lanes) -> Lanes:
    """`log(u) / (u - 1)` changes so slowly that the rounding of `u = 1 + x` does it no harm."""
    u = x.op("arith.addf", 1.0)
    scaled = (_log(u) if x.value.width else u.op("math.log")) * (x / (u - 1.0))
    return u.where("oeq", 1.0, x, u.where("oeq", math.inf, u, scaled))


_FUNCTIONS: dict[str, Callable[[Lanes], Lanes]] = {
    "math.exp": _exp,
    "math.expm1": _expm1,
    "math.log": _log,
    "math.log1p": _log1p,
    "math.tanh": _tanh,
    "math.erf": _erf,
}
