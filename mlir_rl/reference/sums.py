"""Sums of products, by matrix multiplication in wider precision."""

import math
from typing import NamedTuple

import numpy as np

from mlir_rl.reference import floats, integers
from mlir_rl.reference.interval import Array, Dtype, Interval

_LONGEST_IN_SINGLE_PRECISION = 1 << 16
"""Kernels keep longer sums in double precision, and none in less than single."""
_RANDOM_ERROR, _EXTRA_TERMS = 1.5, 4
"""Whatever their order, n terms round by under `_RANDOM_ERROR * (n + _EXTRA_TERMS)` units of their Euclidean norm."""
_SYSTEMATIC_ERROR = 0.5
"""Equal terms round the same way each time, by up to this many units of the total for each term."""
_DOUBLE_BITS = 53
_LEAST_NORM = 1e-150
"""The squares of smaller terms underflow."""


class _Matrices:
    """Lays two factors out as batches of matrices, whose inner dimension is the summed axes."""

    def __init__(self, left: Interval, right: Interval, summed: dict[int, int], rank: int) -> None:
        """`summed` gives the length of each of those axes."""
        own = [each.value.shape or (1,) * rank for each in (left, right)]
        self._shapes = [[summed.get(axis, size) for axis, size in enumerate(shape)] for shape in own]
        sizes = [1 if axis in summed else max(pair) for axis, pair in enumerate(zip(*own, strict=True))]
        kept = [axis for axis in range(rank) if axis not in summed]
        rows, columns = ([axis for axis in kept if shape[axis] < sizes[axis]] for shape in reversed(own))
        batch = [axis for axis in kept if axis not in rows and axis not in columns]
        self._groups = [(batch, rows, list(summed), columns), (batch, list(summed), columns, rows)]
        order = [*batch, *rows, *columns, *summed]
        self._unflattened, self._back = [sizes[axis] for axis in order], np.argsort(order)

    def factor(self, side: int, array: Array, dtype: type[np.generic] = np.float64) -> Array:
        shape, groups = self._shapes[side], self._groups[side]
        moved = np.broadcast_to(array, shape).transpose([axis for group in groups for axis in group])
        sizes = [math.prod(shape[axis] for axis in group) for group in groups[:3]]
        return moved.astype(dtype, order="C").reshape(sizes)

    def restored(self, product: Array) -> Array:
        return product.reshape(self._unflattened).transpose(self._back)


class Rounding(NamedTuple):
    """What decides how much a kernel's sum may be off."""

    length: int
    is_widened: bool
    """Whether a kernel must keep it in a wide accumulator, as it does one with a single addition."""
    is_plain: bool
    """Whether its terms are formed here as they are in the kernel."""


class FloatSum:
    """Collects the parts of one sum, and then says how far a kernel's may be from it."""

    def __init__(self, start: Interval, rounding: Rounding, with_radius: bool) -> None:
        self._dtype, self._with_radius = start.value.dtype, with_radius
        own, single, double = (floats.epsilon(np.dtype(each)) / 2 for each in (self._dtype, np.float32, np.float64))
        wide = double if rounding.length > _LONGEST_IN_SINGLE_PRECISION else min(own, single)
        self._drift = rounding.length * (wide if rounding.is_widened else own)
        term_unit = min(own, single) if rounding.is_plain and rounding.is_widened else 2 * own
        self._weight = _RANDOM_ERROR * (self._drift + _EXTRA_TERMS * term_unit)
        self._total = start.wide
        self._variance = np.square(self._weight * start.wide) + np.square(start.spread)
        self._keeps_infinities = rounding.is_plain and _is_bounded(start)

    def add(self, left: Interval, right: Interval, summed: dict[int, int], rank: int) -> None:
        layout = _Matrices(left, right, summed, rank)
        first, second = layout.factor(0, left.value), layout.factor(1, right.value)
        product = _split_product(first, second) if self._dtype.itemsize == 8 else first @ second
        self._total = self._total + layout.restored(product)
        if not self._with_radius:
            return
        np.square(first, out=first)
        np.square(second, out=second)
        variance: Array = np.zeros(())
        if left.radius is not None:
            variance = np.square(layout.factor(0, left.radius))
        if right.radius is not None:
            inherited = (first + variance) @ np.square(layout.factor(1, right.radius))
            self._variance = self._variance + layout.restored(inherited)
        first *= self._weight**2
        first += variance
        self._variance = self._variance + layout.restored(first @ second)
        self._keeps_infinities &= _is_bounded(left) and _is_bounded(right)

    def result(self) -> Interval:
        if not self._with_radius:
            return Interval(self._total.astype(self._dtype))
        spread = np.sqrt(self._variance) + _SYSTEMATIC_ERROR * self._drift * np.abs(self._total)
        # Infinite terms give the same infinity in any order, unless some term could be anything.
        terms = Interval(self._total, None if self._keeps_infinities else np.array(np.inf))
        floor = _LEAST_NORM if self._dtype.itemsize == 8 else 0
        return floats.rounded(self._total, spread + floor, self._dtype, [terms])


def _is_bounded(term: Interval) -> bool:
    return term.radius is None or bool(np.isfinite(term.radius).all())


def _split_product(first: Array, second: Array) -> Array:
    """Ozaki's scheme: the factors' leading bits multiply and add up exactly, and the rest is a small correction."""
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        return first @ second
    bits = (_DOUBLE_BITS - first.shape[-1].bit_length()) // 2
    heads = []
    for matrices, axis in ((first, -1), (second, -2)):
        _, exponent = np.frexp(np.abs(matrices).max(axis, keepdims=True))
        heads.append(np.ldexp(np.rint(np.ldexp(matrices, bits - exponent)), exponent - bits))
    return heads[0] @ heads[1] + (heads[0] @ (second - heads[1]) + (first - heads[0]) @ second)


class IntegerSum:
    def __init__(self, start: Interval) -> None:
        self._dtype: Dtype = start.value.dtype
        self._total, self._radius = start.value.astype(np.int64), start.spread

    def add(self, left: Interval, right: Interval, summed: dict[int, int], rank: int) -> None:
        layout = _Matrices(left, right, summed, rank)
        first, second = layout.factor(0, left.value), layout.factor(1, right.value)
        if np.abs(first).max() * np.abs(second).max() * first.shape[-1] < 2**_DOUBLE_BITS:
            product = (first @ second).astype(np.int64)
        else:
            product = layout.factor(0, left.value, np.int64) @ layout.factor(1, right.value, np.int64)
        self._total = self._total + layout.restored(product)
        if left.radius is not None or right.radius is not None:
            radii = layout.factor(0, left.spread), layout.factor(1, right.spread)
            self._radius = self._radius + layout.restored(
                radii[0] @ (np.abs(second) + radii[1]) + np.abs(first) @ radii[1]
            )

    def result(self) -> Interval:
        return integers.wrapped(self._total, self._dtype, self._radius)
