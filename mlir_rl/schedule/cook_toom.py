"""The three linear maps of Winograd's convolution F(m, 3), as expressions.

A convolution is the transpose of a product of polynomials, which is evaluated at a few points and interpolated.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from mlir_rl.ir.expr import Apply, Constant, Expr

WINDOW = 3
POINTS = {2: ("1",), 4: ("3/4", "3/2"), 6: ("1", "2", "1/2")}
"""For each size of tile. Each stands for itself and its negative, and 0 and infinity are added."""

Row = Sequence[float]
Map = Callable[[Sequence[Expr]], list[Expr]]


class Transforms(NamedTuple):
    """Each works along one axis. Their sides of `tile + 2` elements are in the order 0, p, -p, ..., infinity."""

    image: Map
    filter: Map
    result: Map


@cache
def transforms(tile: int) -> Transforms:
    positive = [Fraction(each) for each in POINTS[tile]]
    points = [Fraction(0), *(sign * point for point in positive for sign in (1, -1))]
    others = {point: [each for each in points if each != point] for point in points}
    image = [*([*_polynomial(others[point]), Fraction(0)] for point in points), _polynomial(points)]
    scales = {point: math.prod(point - each for each in others[point]) for point in points}
    filter_ = [[point**power / scales[point] for power in range(WINDOW)] for point in points]
    filter_.append([Fraction(power == WINDOW - 1) for power in range(WINDOW)])

    powers = [[*(float(p**n) for p in positive), float(n == 0), float(n == tile - 1)] for n in range(tile)]

    def result(values: Sequence[Expr]) -> list[Expr]:
        pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
        halves = [[_apply(op, *pair) for pair in pairs] for op in ("addf", "subf")]
        return [_sum(row, [*halves[power % 2], values[0], values[-1]]) for power, row in enumerate(powers)]

    return Transforms(_paired(image), _paired(filter_), result)


def along_both_axes(transform: Map, rows: Sequence[Sequence[Expr]]) -> list[list[Expr]]:
    columns = zip(*map(transform, rows), strict=True)
    return [list(row) for row in zip(*map(transform, columns), strict=True)]


def _polynomial(roots: Sequence[Fraction]) -> list[Fraction]:
    """Its coefficients, from the lowest power up."""
    coefficients = [Fraction(1)]
    for root in roots:
        pairs = zip([Fraction(0), *coefficients], [*coefficients, Fraction(0)], strict=True)
        coefficients = [shifted - root * own for shifted, own in pairs]
    return coefficients


def _paired(rows: Sequence[Sequence[Fraction]]) -> Map:
    """The rows of a point and of its negative share their even and their odd terms."""
    (first, last), pairs = (list(map(float, row)) for row in (rows[0], rows[-1])), []
    for plus, minus in zip(rows[1:-1:2], rows[2:-1:2], strict=True):
        even, odd = ([(a + sign * b) / 2 for a, b in zip(plus, minus, strict=True)] for sign in (1, -1))
        scale = next(each for each in reversed(odd) if each)  # it costs nothing in the last two sums
        pairs.append((list(map(float, even)), [float(each / scale) for each in odd], float(scale)))

    def transform(values: Sequence[Expr]) -> list[Expr]:
        results = [_sum(first, values)]
        for even, odd, scale in pairs:
            halves = [_sum(even, values), _sum(odd, values)]
            results += (_sum([1, sign * scale], halves) for sign in (1, -1))
        return [*results, _sum(last, values)]

    return transform


def _sum(coefficients: Row, values: Sequence[Expr]) -> Expr:
    """Starting from a term that needs no product, so that each other one is a single fused multiply-add."""
    terms = [pair for pair in zip(coefficients, values, strict=True) if pair[0]]
    first, *others = sorted(terms, key=lambda pair: pair[0] != 1)
    total = _scaled(*first)
    for coefficient, value in others:
        total = _apply("addf" if coefficient > 0 else "subf", total, _scaled(abs(coefficient), value))
    return total


def _scaled(coefficient: float, value: Expr) -> Expr:
    constant = Constant(f"{coefficient:.17e} : {value.type}", value.type)
    return value if coefficient == 1 else _apply("mulf", value, constant)


def _apply(op: str, left: Expr, right: Expr) -> Apply:
    return Apply(f"arith.{op}", (left, right), left.type)
