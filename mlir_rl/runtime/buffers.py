"""Aligned arrays, and seeded contents for them."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mlir_rl.runtime.signature import Buffer

ALIGNMENT = 64
Array = NDArray[Any]
_NO_BYTES = ctypes.c_char * 0


def aligned_empty(shape: Sequence[int], dtype: DTypeLike = np.uint8) -> Array:
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % ALIGNMENT)


def address_of(array: Array) -> int:
    """Of a dense, writable array of one of NumPy's own types. This takes a third of the time of `array.ctypes.data`."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array))  # type: ignore[arg-type]


class Recipe(NamedTuple):
    """How to draw inputs. None is ever zero."""

    signed: bool
    like_weights: bool = False
    """Scale matrices by their fan-in and keep vectors positive, as a deep network needs to stay finite."""
    scale: float = 1.0
    largest_integer: int = 7


def seeded(buffer: Buffer, seed: int, recipe: Recipe) -> Array:
    random = np.random.default_rng(seed)
    array = aligned_empty(buffer.shape, buffer.dtype)
    flat = array.reshape(-1)
    if buffer.dtype.kind == "b":
        flat[:] = random.integers(0, 2, flat.size, np.uint8)
        return array
    signed = recipe.signed and buffer.dtype.kind != "u" and buffer.element != "index"
    if not buffer.is_float:
        flat[:] = random.integers(1, recipe.largest_integer + 1, flat.size, np.int8)
        if signed:
            flat *= random.integers(0, 2, flat.size, np.int8) * 2 - 1
        return array
    scale = recipe.scale
    long_sides = [size for size in buffer.shape if size > 1]
    if recipe.like_weights:
        signed = signed and len(long_sides) > 1
        scale /= math.sqrt(math.prod(long_sides[1:]))
    values = random.random(flat.size, np.float64 if buffer.element == "f64" else np.float32)
    if signed:
        values -= 0.5
    values *= 1.75 * scale if signed else 0.875 * scale
    values += np.copysign(0.125 * scale, values, dtype=values.dtype)
    flat[:] = values
    return array
