"""MLIR's element types in NumPy. `ml_dtypes` can take a second to import, so only bfloat16 loads it."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

DTYPES = {
    "bf16": "bfloat16",
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    "i1": "bool",
    "index": "int64",
    **{f"{sign}i{bits}": f"int{bits}" for sign in ("", "s") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


@cache
def dtype_of(element: str) -> np.dtype[Any]:
    return np.dtype(import_module("ml_dtypes").bfloat16 if element == "bf16" else DTYPES[element])


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == DTYPES["bf16"]


@cache
def float_limits(dtype: np.dtype[Any]) -> Any:
    return (import_module("ml_dtypes") if is_bfloat16(dtype) else np).finfo(dtype)
