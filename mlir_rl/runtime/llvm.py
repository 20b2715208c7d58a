"""LLVM's C API, and its linker for this process."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_uint8, c_uint64, c_void_p
from functools import cache
from typing import Any

from mlir_rl import libllvm

_EXPORTED_AND_CALLABLE = 1 | 4


class LLVMError(RuntimeError):
    pass


class _Symbol(ctypes.Structure):
    _fields_ = (("name", c_void_p), ("address", c_uint64), ("flags", c_uint8), ("target_flags", c_uint8))


def call(name: str, *arguments: Any, result: Any = c_void_p) -> Any:
    """Whole numbers are passed as pointers, which every handle is. Those fit any narrower parameter too."""
    return _function(name, result)(*(c_void_p(each) if isinstance(each, int) else each for each in arguments))


@cache
def _function(name: str, result: Any) -> Any:
    return ctypes.CFUNCTYPE(result)((f"LLVM{name}", _library()))


@cache
def _library() -> ctypes.CDLL:
    library = libllvm.load()
    for target in ("X86", "AArch64"):
        for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"):
            library[f"LLVMInitialize{target}{part}"]()
    return library


def check(error: int | None) -> None:
    if error:
        raise LLVMError(call("GetErrorMessage", error, result=c_char_p).decode())


def memory_buffer(data: bytes) -> int:
    """Whatever reads it also frees it."""
    return call("CreateMemoryBufferWithMemoryRangeCopy", data, len(data), b"")


class Library:
    """Objects that are linked into this process for as long as this lives. They may call any of its C functions."""

    def __init__(self, objects: Sequence[bytes], symbols: Mapping[str, int], aliases: Mapping[str, str]) -> None:
        """`symbols` gives further names their addresses, and `aliases` the functions that they stand for."""
        self._jit = jit = c_void_p()
        check(call("OrcCreateLLJIT", byref(jit), None))
        weakref.finalize(self, call, "OrcDisposeLLJIT", jit).atexit = False
        self._dylib = call("OrcLLJITGetMainJITDylib", jit)
        for name, address in symbols.items():
            self._define(name, address)
        for data in objects:
            check(call("OrcLLJITAddObjectFile", jit, self._dylib, memory_buffer(data)))
        for name, function in aliases.items():
            self._define(name, self.address(function))

    def _define(self, name: str, address: int) -> None:
        symbol = _Symbol(call("OrcLLJITMangleAndIntern", self._jit, name.encode()), address, _EXPORTED_AND_CALLABLE, 0)
        check(call("OrcJITDylibDefine", self._dylib, call("OrcAbsoluteSymbols", byref(symbol), 1)))

    def address(self, name: str) -> int:
        address = c_uint64()
        check(call("OrcLLJITLookup", self._jit, byref(address), name.encode()))
        return address.value
