"""PyTorch's element types in MLIR and in NumPy."""

import math
from typing import Any

import torch
from numpy.typing import NDArray

from mlir_rl.runtime.dtypes import dtype_of

SIGNLESS = {
    torch.bool: "i1",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    **{getattr(torch, f"{sign}int{bits}"): f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
HALVES = (torch.float16, torch.bfloat16)

Number = bool | int | float


def opmath(dtype: torch.dtype) -> torch.dtype:
    """The type that PyTorch computes in."""
    return torch.float32 if dtype in HALVES else dtype


def extreme(dtype: torch.dtype, largest: bool) -> Number:
    if dtype == torch.bool:
        return largest
    if dtype.is_floating_point:
        return math.inf if largest else -math.inf
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def literal(number: Number, dtype: torch.dtype) -> str:
    """Floats are written as their bits, which is exact. Integers wrap around, as they do in PyTorch."""
    if dtype == torch.bool:
        return "true" if number else "false"
    if dtype.is_floating_point:
        bits = torch.tensor([float(number)], dtype=torch.float64).to(dtype).view(torch.uint8)
        return f"0x{bytes(bits.flip(0).tolist()).hex()} : {SIGNLESS[dtype]}"
    half = 1 << (8 * dtype.itemsize - 1)
    return f"{(int(number) + half) % (2 * half) - half} : {SIGNLESS[dtype]}"


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """It may share the tensor's memory."""
    if tensor.dtype == torch.bfloat16:
        return to_numpy(tensor.detach().view(torch.int16)).view(dtype_of("bf16"))
    return tensor.numpy(force=True)
