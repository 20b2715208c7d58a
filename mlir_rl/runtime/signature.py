"""The buffers that a compiled program takes and fills."""

import math
from dataclasses import dataclass

import numpy as np

from mlir_rl.runtime.dtypes import dtype_of


@dataclass(frozen=True)
class Buffer:
    shape: tuple[int, ...]
    element: str
    seed: int | None = None
    """For a result that the program updates in place: the argument whose copy it starts as."""
    name: str | None = None
    """For a weight whose value travels beside the program."""
    site: int | None = None
    """For a weight: the position, among the entry function's top-level ops as written, of the op that stands for it."""

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return dtype_of(self.element)

    @property
    def is_float(self) -> bool:
        """NumPy does not count bfloat16 among its floats."""
        return self.element in ("bf16", "f16", "f32", "f64")

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return "x".join([*map(str, self.shape), self.element])


@dataclass(frozen=True)
class Signature:
    """Compiled code takes a pointer to each of these buffers, in order, and last a pointer to its workspace."""

    arguments: tuple[Buffer, ...]
    weights: tuple[Buffer, ...]
    """Tensors that the program reads without ever setting them."""
    results: tuple[Buffer, ...]

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return self.arguments + self.weights

    @property
    def bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.inputs + self.results)
