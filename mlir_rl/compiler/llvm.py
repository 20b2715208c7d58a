"""LLVM's optimizer, code generator and linker, through its C API.

MLIR's own execution engine compiles a whole module at one level of optimization, and cannot load an object.
"""

import ctypes
import platform
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint8, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

from mlir_rl import libllvm

_AGGRESSIVE, _POSITION_INDEPENDENT, _SMALL_CODE_MODEL = 3, 2, 3
_INTERNAL_LINKAGE, _OBJECT_FILE = 8, 1
_EXPORTED_AND_CALLABLE = 1 | 4


class LLVMError(RuntimeError):
    pass


class Source(NamedTuple):
    """A module of LLVM IR."""

    text: str
    passes: str
    exports: Collection[str]
    """The functions that other modules may call."""


class _Symbol(ctypes.Structure):
    _fields_ = (("name", c_void_p), ("address", c_uint64), ("flags", c_uint8), ("target_flags", c_uint8))


def _call(name: str, *arguments: Any, result: Any = c_void_p) -> Any:
    """Whole numbers are passed as pointers, which every handle is. Those fit any narrower parameter too."""
    return _function(name, result)(*(c_void_p(each) if isinstance(each, int) else each for each in arguments))


@cache
def _function(name: str, result: Any) -> Any:
    return ctypes.CFUNCTYPE(result)((f"LLVM{name}", _library()))


@cache
def _library() -> ctypes.CDLL:
    library = libllvm.load()
    target = "AArch64" if platform.machine() in ("aarch64", "arm64") else "X86"
    for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"):
        library[f"LLVMInitialize{target}{part}"]()
    return library


def _check(error: int | None) -> None:
    if error:
        raise LLVMError(_call("GetErrorMessage", error, result=c_char_p).decode())


def _check_status(name: str, *arguments: Any, last: Sequence[Any] = ()) -> None:
    message = c_char_p()
    if _call(name, *arguments, byref(message), *last, result=c_int):
        raise LLVMError((message.value or b"").decode())


@cache
def description(cpu: str) -> tuple[bytes, bytes]:
    """LLVM's name for the CPU, and the features that it has besides those which the name implies."""
    if cpu != "native":
        return cpu.encode(), b""
    return _call("GetHostCPUName", result=c_char_p), _call("GetHostCPUFeatures", result=c_char_p)


class _TargetMachines(threading.local):
    """Each takes milliseconds to set up, and serves one thread."""

    def __init__(self) -> None:
        self._made: dict[str, int] = {}

    def get(self, cpu: str) -> int:
        if cpu not in self._made:
            triple, target = _call("GetDefaultTargetTriple"), c_void_p()
            _check_status("GetTargetFromTriple", triple, byref(target))
            options = (_AGGRESSIVE, _POSITION_INDEPENDENT, _SMALL_CODE_MODEL)
            self._made[cpu] = _call("CreateTargetMachine", target, triple, *description(cpu), *options)
        return self._made[cpu]


_MACHINES = _TargetMachines()


def compile_object(sources: Sequence[Source], cpu: str, exports: Collection[str] | None = None) -> bytes:
    """One object file for LLVM's `cpu`, or for `native`. `exports` narrows what the sources export between them."""
    machine, buffer = _MACHINES.get(cpu), c_void_p()
    with _disposed(_call("ContextCreate"), "ContextDispose") as context:
        module, *others = (_optimized(source, context, machine) for source in sources)
        for other in others:
            if _call("LinkModules2", module, other, result=c_int):
                raise LLVMError("its modules do not link")
        if exports is not None:
            _internalize(module, exports)
        _check_status("TargetMachineEmitToMemoryBuffer", machine, module, _OBJECT_FILE, last=[byref(buffer)])
    with _disposed(buffer, "DisposeMemoryBuffer"):
        return ctypes.string_at(_call("GetBufferStart", buffer), _call("GetBufferSize", buffer, result=c_size_t))


def _optimized(source: Source, context: int, machine: int) -> c_void_p:
    module = c_void_p()
    _check_status("ParseIRInContext", context, _buffer(source.text.encode()), byref(module))
    with _disposed(_call("GetTargetMachineTriple", machine), "DisposeMessage") as triple:
        _call("SetTarget", module, triple)
    with _disposed(_call("CreateTargetDataLayout", machine), "DisposeTargetData") as layout:
        _call("SetModuleDataLayout", module, layout)
    _internalize(module, source.exports)
    with _disposed(_call("CreatePassBuilderOptions"), "DisposePassBuilderOptions") as options:
        for option in ("LoopInterleaving", "LoopVectorization", "SLPVectorization", "LoopUnrolling"):
            _call(f"PassBuilderOptionsSet{option}", options, 1)
        _check(_call("RunPasses", module, source.passes.encode(), machine, options))
    return module


def _internalize(module: c_void_p, exports: Collection[str]) -> None:
    function = _call("GetFirstFunction", module)
    while function:
        name = _call("GetValueName2", function, byref(c_size_t()), result=c_char_p).decode()
        if name not in exports and not _call("IsDeclaration", function, result=c_int):
            _call("SetLinkage", function, _INTERNAL_LINKAGE)
        function = _call("GetNextFunction", function)


def _buffer(data: bytes) -> int:
    """Whatever reads it also frees it."""
    return _call("CreateMemoryBufferWithMemoryRangeCopy", data, len(data), b"")


@contextmanager
def _disposed(handle: Any, dispose: str) -> Iterator[Any]:
    try:
        yield handle
    finally:
        _call(dispose, handle)


class Library:
    """Objects that are linked into this process for as long as this lives. They may call any of its C functions."""

    def __init__(self, objects: Sequence[bytes], symbols: Mapping[str, int], aliases: Mapping[str, str]) -> None:
        """`symbols` gives further names their addresses, and `aliases` the functions that they stand for."""
        self._jit = jit = c_void_p()
        _check(_call("OrcCreateLLJIT", byref(jit), None))
        weakref.finalize(self, _call, "OrcDisposeLLJIT", jit).atexit = False
        self._dylib = _call("OrcLLJITGetMainJITDylib", jit)
        for name, address in symbols.items():
            self._define(name, address)
        for data in objects:
            _check(_call("OrcLLJITAddObjectFile", jit, self._dylib, _buffer(data)))
        for name, function in aliases.items():
            self._define(name, self.address(function))

    def _define(self, name: str, address: int) -> None:
        symbol = _Symbol(_call("OrcLLJITMangleAndIntern", self._jit, name.encode()), address, _EXPORTED_AND_CALLABLE, 0)
        _check(_call("OrcJITDylibDefine", self._dylib, _call("OrcAbsoluteSymbols", byref(symbol), 1)))

    def address(self, name: str) -> int:
        address = c_uint64()
        _check(_call("OrcLLJITLookup", self._jit, byref(address), name.encode()))
        return address.value
