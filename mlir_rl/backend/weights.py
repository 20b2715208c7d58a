"""Telling whether weights still have the values that were folded and packed."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import attrgetter

import numpy as np
from torch import Tensor

_SAMPLES, _LEAST_SAMPLES_EACH = 256, 3
"""Each is likely to be a cache miss, on every call."""
_WORD = 4
_version = attrgetter("_version")


class WeightWatch:
    """It compares addresses and version counters.

    A write through `.data` or NumPy, or to an inference tensor, moves neither. So a few values are compared too.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._memory = [each.untyped_storage() for each in weights]  # held, so that no other tensor takes its address
        self._addresses = list(map(Tensor.data_ptr, weights))
        self._all_counted = not any(each.is_inference() for each in weights)
        self._versions = self._versions_of(weights)
        count = max(_LEAST_SAMPLES_EACH, _SAMPLES // max(1, len(weights)))
        places = [_sampled_words(each, count) for each in weights]
        self._spans = list(pairwise(accumulate((_WORD * len(each) for each in places), initial=0)))
        # One gather from an array that spans all the weights is far quicker than one for each.
        joined = np.concatenate([np.zeros(0, np.intp), *places])
        low, high = (int(joined.min()), int(joined.max())) if joined.size else (0, -1)
        self._words = np.ctypeslib.as_array((ctypes.c_uint32 * (high + 1 - low)).from_address(_WORD * low or 1))
        self._offsets = joined - low
        self._sample = self._read()

    def changed(self, weights: Sequence[Tensor]) -> list[int]:
        """The numbers of those that have changed."""
        addresses, versions = list(map(Tensor.data_ptr, weights)), self._versions_of(weights)
        if addresses != self._addresses or versions != self._versions:
            pairs = zip(
                zip(addresses, versions, strict=True), zip(self._addresses, self._versions, strict=True), strict=True
            )
            return [number for number, (new, old) in enumerate(pairs) if new != old]
        if (sample := self._read()) == self._sample:
            return []
        return [number for number, (low, high) in enumerate(self._spans) if sample[low:high] != self._sample[low:high]]

    def _versions_of(self, weights: Sequence[Tensor]) -> list[int]:
        if self._all_counted:
            return list(map(_version, weights))
        return [0 if each.is_inference() else each._version for each in weights]

    def _read(self) -> bytes:
        return self._words.take(self._offsets).tobytes()


def _sampled_words(weight: Tensor, count: int) -> np.ndarray:
    """The addresses, counted in words, of `count` evenly spaced elements."""
    numbers = np.linspace(0, weight.numel() - 1, min(count, weight.numel()), dtype=np.intp)
    offsets = np.zeros_like(numbers)
    if weight.dim() and weight.numel():
        offsets = np.array(weight.stride()) @ np.array(np.unravel_index(numbers, weight.shape))
    return (
        (weight.data_ptr() + offsets[:, None] * weight.itemsize + np.arange(0, weight.itemsize, _WORD)) // _WORD
    ).ravel()
