"""A call on arrays that need no conversion, generated for one signature.

A small kernel runs for less time than Python takes to loop over its arguments, so this code has no loops.
"""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mlir_rl.runtime.buffers import Array, address_of, aligned_empty
from mlir_rl.runtime.dtypes import dtype_of, is_bfloat16
from mlir_rl.runtime.linking import BoundCall
from mlir_rl.runtime.signature import Buffer, Signature

Call = Callable[..., Any]
_PASS_ON = "return otherwise(*arguments, out=out)"


class _Library(NamedTuple):
    fits: str
    address: Callable[[Buffer], str]
    """Both give expressions about `{0}`."""
    names: dict[str, Any]
    dtype: Callable[[Buffer], Any]
    allocator: Callable[[Buffer], Callable[[], Any]]
    guard: Callable[[Sequence[Buffer]], Callable[..., bool]] | None = None
    """Makes a quick test of all arguments at once. Where that fails, they may still fit."""


def is_tensor(value: object) -> bool:
    """Torch is never imported here: without it, there can be no tensor."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_numpy(value: Any) -> Any:
    """A tensor as an array that shares its memory. Anything else is left as it is."""
    if not is_tensor(value):
        return value
    torch, tensor = sys.modules["torch"], value.detach().resolve_neg()
    return tensor.view(torch.int16).numpy().view(dtype_of("bf16")) if tensor.dtype is torch.bfloat16 else tensor.numpy()


def as_tensor(array: Array) -> Any:
    torch = sys.modules["torch"]
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def direct_call(signature: Signature, idle: list[BoundCall], on_tensors: bool, warned: bool, otherwise: Call) -> Call:
    """Takes arguments and `out=`, and runs on a binding that it borrows from `idle`.

    It calls `otherwise` unless there is such a binding, and all buffers are dense, apart and of the one library.
    Until the caller has been `warned`, it does so too for tensors that autograd is recording.
    """
    library = _torch() if on_tensors else _numpy()
    arguments = {f"a{number}": buffer for number, buffer in enumerate(signature.arguments)}
    results = {f"r{number}": buffer for number, buffer in enumerate(signature.results)}
    buffers = arguments | results
    names = {**library.names, "idle": idle, "memmove": ctypes.memmove, "otherwise": otherwise}
    for name, buffer in buffers.items():
        names |= {f"{name}_shape": buffer.shape, f"{name}_dtype": library.dtype(buffer)}
    names |= {f"new_{name}": library.allocator(buffer) for name, buffer in results.items()}

    def all_fit(listed: Sequence[str]) -> str:
        return " and ".join(library.fits.format(name) for name in listed) or "True"

    overlaps = " or ".join(
        f"-{buffers[result].bytes} < {result}_at - {other}_at < {buffers[other].bytes}"
        for number, result in enumerate(results)
        for other in list(buffers)[: len(arguments) + number]
    )
    recorded = " or ".join(f"{name}.requires_grad" for name, buffer in arguments.items() if buffer.is_float)
    if library.guard and arguments:
        names["are_usual"] = library.guard(signature.arguments)
    lines = [
        f"if len(arguments) != {len(arguments)}: {_PASS_ON}",
        f"[{', '.join(arguments)}] = arguments",
        f"if not {'are_usual(*arguments)' if 'are_usual' in names else False}:",
        f"    if not ({all_fit(list(arguments))}): {_PASS_ON}",
        *[f"    if ({recorded or False}) and is_grad_enabled(): {_PASS_ON}"] * (on_tensors and not warned),
        f"if out is None: {'; '.join(f'{name} = new_{name}()' for name in results)}",
        "else:",
        "    given = out if type(out) is tuple else (out,)",
        f"    if len(given) != {len(results)}: {_PASS_ON}",
        f"    [{', '.join(results)}] = given",
        f"    if not ({all_fit(list(results))}): {_PASS_ON}",
        *(f"{name}_at = {library.address(buffer).format(name)}" for name, buffer in buffers.items()),
        f"if out is not None and ({overlaps or False}): {_PASS_ON}",
        "try: binding = idle.pop()",
        "except IndexError: binding = None",
        f"if binding is None: {_PASS_ON}",
        *(
            f"memmove({name}_at, a{each.seed}_at, {each.bytes})"
            for name, each in results.items()
            if each.seed is not None
        ),
        f"try: binding({', '.join(f'{name}_at' for name in buffers)})",
        "finally: idle.append(binding)",
        f"return {', '.join(results)}",
    ]
    exec("\n    ".join(["def call(*arguments, out=None):", *lines]), names)
    return names.pop("call")  # left among its own globals, it would be a reference cycle


def _numpy() -> _Library:
    return _Library(
        "type({0}) is ndarray and {0}.shape == {0}_shape and {0}.dtype == {0}_dtype and {0}.flags.carray",
        lambda buffer: "{0}.ctypes.data" if is_bfloat16(buffer.dtype) else "address_of({0})",
        {"ndarray": np.ndarray, "address_of": address_of},
        lambda buffer: buffer.dtype,
        lambda buffer: partial(aligned_empty, buffer.shape, buffer.dtype),
    )


def _torch() -> _Library:
    """It checks and allocates as Inductor's generated code does, in half the time that the public calls take."""
    torch = sys.modules["torch"]
    guards = torch._C._dynamo.guards

    def dtype(buffer: Buffer) -> Any:
        return getattr(torch, buffer.dtype.name)

    def allocator(buffer: Buffer) -> Callable[[], Any]:
        strides = tuple(math.prod(max(1, size) for size in buffer.shape[dim + 1 :]) for dim in range(len(buffer.shape)))
        return partial(guards._empty_strided_cpu, buffer.shape, strides, dtype(buffer))

    def guard(buffers: Sequence[Buffer]) -> Callable[..., bool]:
        patterns = [allocator(buffer)() for buffer in buffers]  # their pages are never touched
        return guards.TensorGuards(*patterns, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    return _Library(
        "type({0}) in plain and {0}.dtype is {0}_dtype and {0}.shape == {0}_shape and {0}.is_cpu "
        "and {0}.is_contiguous() and not {0}.is_neg()",
        lambda _: "{0}.data_ptr()",
        {"plain": (torch.Tensor, torch.nn.Parameter), "is_grad_enabled": torch.is_grad_enabled},
        dtype,
        allocator,
        guard,
    )
