"""Values that know how far a correct kernel's may be from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Dtype = np.dtype[Any]

JUMP = 3.0
"""Radii of floats add in quadrature, which needs each to be several times its error. A step is taken in full."""


class Interval(NamedTuple):
    """A scalar or a tensor. A memref is one whose arrays are written in place."""

    value: Array
    """In the element's own type. Integers are signless, and held as signed."""
    radius: Array | None = None
    """In float64; None if all are 0. An infinite one allows any value, NaN too."""
    sources: frozenset[int] = frozenset()
    """The sums whose rounding errors it inherits. Errors with no source in common are independent."""

    @property
    def wide(self) -> Array:
        return np.asarray(self.value, np.float64)

    @property
    def spread(self) -> Array:
        """The radius, as something to compute with."""
        return np.zeros(()) if self.radius is None else self.radius

    @property
    def is_float(self) -> bool:
        return is_float(self.value.dtype)

    def moved(self, move: Callable[[Array], Array]) -> Interval:
        """With its elements rearranged by `move`."""
        if self.radius is None:
            return Interval(move(self.value))
        same = self.radius.shape == self.value.shape
        radius = self.radius if same else np.broadcast_to(self.radius, self.value.shape)
        return Interval(move(self.value), move(radius), self.sources)

    def tidied(self) -> Interval:
        return self if self.radius is None or self.radius.any() else Interval(self.value)

    def writable(self) -> Interval:
        """A copy that may be written in place."""
        radius = np.zeros(self.value.shape)
        if self.radius is not None:
            radius[...] = self.radius
        return Interval(np.array(self.value, order="C"), radius, self.sources)

    def write(self, place: Any, source: Interval) -> None:
        assert self.radius is not None
        self.value[place], self.radius[place] = source.value, source.spread

    def doubted(self, where: Array) -> Interval:
        """With any value allowed in some elements."""
        if not np.any(where):
            return self
        value, where = np.broadcast_arrays(self.value, where)
        return Interval(value, np.where(where, any_value(value.dtype), self.spread), self.sources)


def is_float(dtype: Dtype) -> bool:
    return dtype.kind not in "biu"  # NumPy files bfloat16 under void


def any_value(dtype: Dtype) -> float:
    """The radius that allows every value. That of an integer is finite, so that what follows from it may be too."""
    return np.inf if is_float(dtype) else 1.0 if dtype.kind == "b" else 2.0 ** (8 * dtype.itemsize)


def undefined(shape: Sequence[int], dtype: Dtype) -> Interval:
    return Interval(np.broadcast_to(np.zeros((), dtype), shape), np.broadcast_to(any_value(dtype), shape))


def joined(join: Callable[[list[Array]], Array], parts: Sequence[Interval]) -> Interval:
    """The elements of several intervals, put together by `join`."""
    value = join([part.value for part in parts])
    if all(part.radius is None for part in parts):
        return Interval(value)
    return Interval(value, join([np.broadcast_to(part.spread, part.value.shape) for part in parts])).tidied()


def select(condition: Interval, then: Interval, otherwise: Interval) -> Interval:
    value = np.where(condition.value, then.value, otherwise.value)
    if condition.radius is None and then.radius is None and otherwise.radius is None:
        return Interval(value)
    radius = np.where(condition.value, then.spread, otherwise.spread)
    if condition.radius is not None:
        gap = np.where(then.value == otherwise.value, 0, distance(then.value, otherwise.value))
        either = np.maximum(then.spread, otherwise.spread) + gap * (JUMP if then.is_float else 1)
        radius = np.where(condition.radius > 0, np.where(np.isnan(either), np.inf, either), radius)
    return Interval(value, radius).tidied()


def distance(first: Array, second: Array) -> Array:
    """In float64. Integers wrap, so theirs is the shorter way round."""
    if first.dtype.kind in "iu":
        return np.abs(np.asarray(first - second).view(f"i{first.dtype.itemsize}").astype(np.float64))
    return np.abs(np.asarray(first, np.float64) - np.asarray(second, np.float64))


def outside(got: Array, right: Interval) -> Array:
    """Which elements of `got` no correct kernel could give."""
    if got.dtype.kind == "b":
        return (got.view(np.uint8) != right.value) & (right.spread == 0)
    allowed = got == right.value
    if right.radius is not None:
        narrow = right.radius.dtype == got.dtype  # stored radii allow a comparison without conversions
        allowed |= (np.abs(got - right.value) if narrow else distance(got, right.value)) <= right.radius
    if right.is_float and not allowed.all():
        allowed |= (np.isnan(got) & np.isnan(right.value)) | np.isinf(right.spread)
    return ~allowed
