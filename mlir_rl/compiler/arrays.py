"""Finding the memory of NumPy arrays and torch tensors. A small kernel runs for less time than this takes."""

import sys
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mlir_rl.compiler.buffers import address_of, aligned_empty
from mlir_rl.ir.signature import Buffer


class Slot(NamedTuple):
    """A buffer, in the terms of one library."""

    shape: tuple[int, ...]
    dtype: Any
    bytes: int


class NumpyArrays:
    def slot(self, buffer: Buffer) -> Slot:
        return Slot(buffer.shape, buffer.dtype, buffer.bytes)

    def address(self, value: Any, slot: Slot) -> int:
        """0 unless `value` is a dense, writable array of this library that fits the slot."""
        if type(value) is np.ndarray and value.shape == slot.shape and value.dtype == slot.dtype and value.flags.carray:
            return address_of(value)
        return 0

    def empty(self, slot: Slot) -> tuple[Any, int]:
        array = aligned_empty(slot.shape, slot.dtype)
        return array, address_of(array)


class TorchArrays(NumpyArrays):
    def __init__(self, torch: Any) -> None:
        self._torch, self._plain = torch, (torch.Tensor, torch.nn.Parameter)
        self._cpu = torch.device("cpu")

    def slot(self, buffer: Buffer) -> Slot:
        return Slot(buffer.shape, getattr(self._torch, buffer.dtype.name), buffer.bytes)

    def address(self, value: Any, slot: Slot) -> int:
        fits = type(value) in self._plain and value.dtype is slot.dtype and value.shape == slot.shape
        return value.data_ptr() if fits and value.is_cpu and value.is_contiguous() and not value.is_neg() else 0

    def empty(self, slot: Slot) -> tuple[Any, int]:
        tensor = self._torch.empty(*slot.shape or [()], dtype=slot.dtype, device=self._cpu)
        return tensor, tensor.data_ptr()


_NUMPY = NumpyArrays()


def library_of(values: tuple[Any, ...]) -> NumpyArrays:
    """Torch, if any value is a tensor. It is never imported here: without it, there can be no tensor."""
    if torch := sys.modules.get("torch"):
        for value in values:
            if type(value) is torch.Tensor or (type(value) is not np.ndarray and isinstance(value, torch.Tensor)):
                return _torch_arrays()
    return _NUMPY


def as_numpy(value: Any) -> Any:
    return value.detach().resolve_neg().numpy() if library_of((value,)) is not _NUMPY else value


@cache
def _torch_arrays() -> TorchArrays:
    return TorchArrays(sys.modules["torch"])
