"""LLVM's optimizer and code generator, through its C API.

MLIR's own execution engine compiles a whole module at one level of optimization, and cannot load an object.
"""

import ctypes
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

from mlir_rl.runtime.isa import description, triple
from mlir_rl.runtime.llvm import LLVMError, call, check, memory_buffer

_AGGRESSIVE, _POSITION_INDEPENDENT, _SMALL_CODE_MODEL = 3, 2, 3
_INTERNAL_LINKAGE, _OBJECT_FILE = 8, 1


class Source(NamedTuple):
    """A module of LLVM IR."""

    text: str
    passes: str
    exports: Collection[str]
    """The functions that other modules may call."""


def _check_status(name: str, *arguments: Any, last: Sequence[Any] = ()) -> None:
    message = c_char_p()
    if call(name, *arguments, byref(message), *last, result=c_int):
        raise LLVMError((message.value or b"").decode())


class _TargetMachines(threading.local):
    """Each takes milliseconds to set up, and serves one thread."""

    def __init__(self) -> None:
        self._made: dict[str, int] = {}

    def get(self, cpu: str) -> int:
        if cpu not in self._made:
            target = c_void_p()
            _check_status("GetTargetFromTriple", triple(cpu), byref(target))
            options = (_AGGRESSIVE, _POSITION_INDEPENDENT, _SMALL_CODE_MODEL)
            self._made[cpu] = call("CreateTargetMachine", target, triple(cpu), *description(cpu), *options)
        return self._made[cpu]


_MACHINES = _TargetMachines()


def compile_object(sources: Sequence[Source], cpu: str, exports: Collection[str] | None = None) -> bytes:
    """One object file for LLVM's `cpu`, or for `native`. `exports` narrows what the sources export between them."""
    machine, buffer = _MACHINES.get(cpu), c_void_p()
    with _disposed(call("ContextCreate"), "ContextDispose") as context:
        module, *others = (_optimized(source, context, machine) for source in sources)
        for other in others:
            if call("LinkModules2", module, other, result=c_int):
                raise LLVMError("its modules do not link")
        if exports is not None:
            _internalize(module, exports)
        _check_status("TargetMachineEmitToMemoryBuffer", machine, module, _OBJECT_FILE, last=[byref(buffer)])
    with _disposed(buffer, "DisposeMemoryBuffer"):
        return ctypes.string_at(call("GetBufferStart", buffer), call("GetBufferSize", buffer, result=c_size_t))


def _optimized(source: Source, context: int, machine: int) -> c_void_p:
    module = c_void_p()
    _check_status("ParseIRInContext", context, memory_buffer(source.text.encode()), byref(module))
    with _disposed(call("GetTargetMachineTriple", machine), "DisposeMessage") as name:
        call("SetTarget", module, name)
    with _disposed(call("CreateTargetDataLayout", machine), "DisposeTargetData") as layout:
        call("SetModuleDataLayout", module, layout)
    _internalize(module, source.exports)
    with _disposed(call("CreatePassBuilderOptions"), "DisposePassBuilderOptions") as options:
        for option in ("LoopInterleaving", "LoopVectorization", "SLPVectorization", "LoopUnrolling"):
            call(f"PassBuilderOptionsSet{option}", options, 1)
        check(call("RunPasses", module, source.passes.encode(), machine, options))
    return module


def _internalize(module: c_void_p, exports: Collection[str]) -> None:
    function = call("GetFirstFunction", module)
    while function:
        name = call("GetValueName2", function, byref(c_size_t()), result=c_char_p).decode()
        if name not in exports and not call("IsDeclaration", function, result=c_int):
            call("SetLinkage", function, _INTERNAL_LINKAGE)
        function = call("GetNextFunction", function)


@contextmanager
def _disposed(handle: Any, dispose: str) -> Iterator[Any]:
    try:
        yield handle
    finally:
        call(dispose, handle)
