import ctypes
import gc
import sys
import weakref

from mlir_rl.runtime.builtin import builtin


def reader(tables, length):
    return ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_size_t))(lambda table: tables.append(table[:length]))


def bound(function, addresses):
    return builtin(ctypes.cast(function, ctypes.c_void_p).value, addresses, function)


def test_each_call_fills_the_open_cells_and_leaves_the_others():
    tables = []
    run = bound(reader(tables, 5), [None, 7, 0, None, 9])
    assert run(1, 2) is None
    run(2**63 + 8, 0)
    assert tables == [[1, 7, 0, 2, 9], [2**63 + 8, 7, 0, 0, 9]]


def test_it_holds_its_owners_for_as_long_as_it_lives_and_counts_references_right():
    function = reader([], 0)
    run, owner = bound(function, []), weakref.ref(function)
    del function
    gc.collect()
    before = sys.getrefcount(None)
    for _ in range(10_000):
        run()
    assert abs(sys.getrefcount(None) - before) < 1000
    assert owner() is not None
    del run
    gc.collect()
    assert owner() is None
