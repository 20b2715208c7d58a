"""Native code as a built-in function of Python's. A call through ctypes takes longer than a small kernel runs."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from mlir_rl.runtime.codegen import Source, compile_object
from mlir_rl.runtime.isa import NATIVE
from mlir_rl.runtime.llvm import Library

_METH_FASTCALL = 0x80
_NONE = "_Py_NoneStruct"
_ENTER = f"""
@{_NONE} = external global i8
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @Py_NewRef(ptr)

define ptr @enter(ptr %self, ptr %arguments, i64 %count) {{
start:
  %first = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %record = call ptr @PyLong_AsVoidPtr(ptr %first)
  br label %next
next:
  %number = phi i64 [0, %start], [%following, %fill]
  %field = getelementptr ptr, ptr %record, i64 %number
  %is_full = icmp eq i64 %number, %count
  br i1 %is_full, label %run, label %fill
fill:
  %place = getelementptr ptr, ptr %arguments, i64 %number
  %argument = load ptr, ptr %place
  %address = call ptr @PyLong_AsVoidPtr(ptr %argument)
  %cell = load ptr, ptr %field
  store ptr %address, ptr %cell
  %following = add i64 %number, 1
  br label %next
run:
  %function = load ptr, ptr %field
  %last = getelementptr ptr, ptr %field, i64 1
  %table = load ptr, ptr %last
  %thread = call ptr @PyEval_SaveThread()
  call void %function(ptr %table)
  call void @PyEval_RestoreThread(ptr %thread)
  %none = call ptr @Py_NewRef(ptr @{_NONE})
  ret ptr %none
}}
"""
"""`self` is a tuple. Its first item points to the open cells' addresses, then the function's, then the table's."""


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def builtin(function: int, addresses: Sequence[int | None], owners: object) -> Callable[..., None]:
    """Calls `function` on a table of `addresses`, without the GIL. It keeps `owners` alive.

    It must be given an address for each that is None here. It checks nothing, so it is not for users.
    """
    table = np.array([each or 0 for each in addresses], np.uintp)
    cells = [table[number:].ctypes.data for number, each in enumerate(addresses) if each is None]
    record = np.array([*cells, function, table.ctypes.data], np.uintp)
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    held = (record.ctypes.data, record, table, owners)
    return new(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(_method()), held, None)


@cache
def _method() -> _MethodDef:
    library = Library([compile_object([Source(_ENTER, "verify", ["enter"])], NATIVE)], {}, {})
    method = _MethodDef(b"run", library.address("enter"), _METH_FASTCALL, None)
    # Python never copies it, and reads it when it frees a function, which may be after this module has gone.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((method, library)))
    return method
