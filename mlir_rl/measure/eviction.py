"""Putting memory out of the caches, as the rest of a network does to a layer's weights between two calls."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache

from mlir_rl import cpus
from mlir_rl.runtime.buffers import Array
from mlir_rl.runtime.codegen import Source, compile_object
from mlir_rl.runtime.llvm import Library

_FLUSH = """
declare void @llvm.x86.clflushopt(ptr)
define void @flush(ptr %start, i64 %bytes) {
entry:
  br label %line
line:
  %offset = phi i64 [0, %entry], [%next, %line]
  %address = getelementptr i8, ptr %start, i64 %offset
  call void @llvm.x86.clflushopt(ptr %address)
  %next = add i64 %offset, 64
  %more = icmp ult i64 %next, %bytes
  br i1 %more, label %line, label %done
done:
  fence seq_cst
  ret void
}
"""


def evict(arrays: Sequence[Array]) -> None:
    """It does nothing on a CPU without x86's `clflushopt`."""
    for array in arrays:
        if array.size and _can_flush():
            _flush()[1](array.ctypes.data, array.nbytes)


@cache
def _can_flush() -> bool:
    return "clflushopt" in cpus.cpuinfo(0).get("flags", "").split()


@cache
def _flush() -> tuple[Library, Callable[[int, int], None]]:
    library = Library([compile_object([Source(_FLUSH, "verify", ["flush"])], "native")], {}, {})
    return library, ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("flush"))
