"""The OpenMP runtime for kernels on several threads."""

import ctypes
import importlib.metadata
import os
import re
from collections.abc import Iterable
from contextvars import ContextVar
from functools import cache

import psutil

from mlir_rl.errors import CompileError

_NAMES = ("global_thread_num", "push_num_threads", "fork_call", "for_static_init_8u", "for_static_fini", "barrier")
ROUTINES = tuple(f"__kmpc_{name}" for name in _NAMES)
"""What LLVM's code for `omp.parallel` and `omp.wsloop` calls."""
STAND_INS = ContextVar[dict[str, int] | None]("STAND_INS", default=None)
"""The addresses of other routines to link in their place."""
_LLVM_OR_INTEL = re.compile(r"lib(omp|iomp5)\b.*\.so")


@cache
def runtime() -> ctypes.CDLL:
    """The runtime that this process has loaded already, or else our own.

    LLVM's and Intel's runtimes abort the process when they start beside another copy.
    """
    for mapping in psutil.Process().memory_maps() if psutil.LINUX else ():
        if _LLVM_OR_INTEL.match(os.path.basename(mapping.path)) and os.path.exists(mapping.path):
            return ctypes.CDLL(mapping.path)
    # A runtime that comes later reads this. Ours exports its symbols to kernels alone, so the two never mix.
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    try:
        return ctypes.CDLL(openmp_library())
    except (importlib.metadata.PackageNotFoundError, StopIteration, OSError):
        raise CompileError("running on several threads needs OpenMP: pip install cmeel-libomp") from None


def openmp_library() -> str:
    """The path of our own runtime."""
    files = importlib.metadata.files("cmeel-libomp") or []
    return str(next(file for file in files if file.name in ("libomp.so", "libomp.dylib")).locate())


def entry_points() -> dict[str, int]:
    return STAND_INS.get() or addresses(runtime(), ROUTINES)


def addresses(library: ctypes.CDLL, names: Iterable[str]) -> dict[str, int]:
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names}
