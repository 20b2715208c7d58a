"""Keeping large weights in an unnamed file, so that those which a kernel has packed need not stay in memory."""

import math
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from mlir_rl.runtime.buffers import Array
from mlir_rl.runtime.signature import Buffer

LEAST_BYTES = 16 << 20
_BLOCK = 128

Bytes = bytes | memoryview


class _Pages(mmap.mmap):
    """Ours, and shared with its file, so that dropping pages loses nothing."""


def snapshot(weights: Mapping[str, Array]) -> dict[str, Array]:
    """Dense copies, so that a program keeps its values when its model is trained further."""
    arrays = list(weights.values())

    def parts(number: int) -> Iterator[Bytes]:
        return (part.reshape(-1).view(np.uint8).data for part in _dense_parts(arrays[number]))

    return dict(zip(weights, stored(arrays, parts), strict=True))


def stored(likes: Sequence[Array | Buffer], parts: Callable[[int], Iterable[Bytes]]) -> list[Array]:
    """An array like each of `likes`, from the pieces that `parts` gives for its number. No more is held at once."""
    if sum(math.prod(each.shape) * each.dtype.itemsize for each in likes) >= LEAST_BYTES:
        with suppress(OSError):  # without room for the file, they only take more memory
            return _in_file(likes, parts)
    return [np.ndarray(each.shape, each.dtype, bytearray().join(parts(number))) for number, each in enumerate(likes)]


def _in_file(likes: Sequence[Array | Buffer], parts: Callable[[int], Iterable[Bytes]]) -> list[Array]:
    offsets = []
    with tempfile.TemporaryFile() as file:
        for number in range(len(likes)):
            offsets.append(file.seek(-file.tell() % mmap.PAGESIZE, 1))
            file.writelines(parts(number))
        file.truncate(file.tell() + 1)  # an empty array may come last, past the end of the others
        pages = _Pages(file.fileno(), 0)
    return [np.ndarray(each.shape, each.dtype, pages, offset) for each, offset in zip(likes, offsets, strict=True)]


def _dense_parts(array: Array) -> Iterator[Array]:
    """A linear layer's weights come transposed, and are copied four times as fast in blocks that fit the cache."""
    if array.flags.c_contiguous or array.ndim != 2:
        yield np.ascontiguousarray(array)
        return
    for top in range(0, len(array), _BLOCK):
        part = np.empty_like(rows := array[top : top + _BLOCK], order="C")
        for left in range(0, array.shape[1], _BLOCK):
            part[:, left : left + _BLOCK] = rows[:, left : left + _BLOCK]
        yield part


def page_out(arrays: Iterable[Array]) -> None:
    """Those that are read again come back by themselves."""
    for pages in {id(each.base): each.base for each in arrays}.values():
        if isinstance(pages, _Pages):
            pages.madvise(mmap.MADV_DONTNEED)
