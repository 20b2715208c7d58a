"""Keeping large weights in an unnamed file, so that those which a kernel has packed need not stay in memory."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from mlir_rl.runtime.buffers import Array

LEAST_BYTES = 16 << 20
_BLOCK = 128


class _Pages(mmap.mmap):
    """Ours, and shared with its file, so that dropping pages loses nothing."""


def snapshot(weights: Mapping[str, Array]) -> dict[str, Array]:
    """Dense copies, so that a program keeps its values when its model is trained further."""
    if sum(each.nbytes for each in weights.values()) >= LEAST_BYTES:
        with suppress(OSError):  # without room for the file, they only take more memory
            return _in_file(weights)
    return {name: np.array(array, order="C") for name, array in weights.items()}


def _in_file(weights: Mapping[str, Array]) -> dict[str, Array]:
    offsets = {}
    with tempfile.TemporaryFile() as file:
        for name, array in weights.items():
            offsets[name] = file.seek(-file.tell() % mmap.PAGESIZE, 1)
            file.writelines(part.reshape(-1).view(np.uint8).data for part in _dense_parts(array))
        file.flush()
        pages = _Pages(file.fileno(), 0)
    return {name: np.ndarray(each.shape, each.dtype, pages, offsets[name]) for name, each in weights.items()}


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
