"""A real worker whose compiled schedules have the fault that the first argument names. Roots stay sound."""

import ctypes
import os
import sys
import time

from mlir_rl.compiler import body
from mlir_rl.compiler.memory import View
from mlir_rl.measure import worker

fault = sys.argv.pop(1)
apply, store = body.apply, View.store


def faulty_apply(emit, node, operands):
    if fault == "crash":
        ctypes.string_at(0)
    if fault == "hang":
        time.sleep(600)
    if fault.startswith("pause:") and not os.path.islink(sign := fault.removeprefix("pause:")):
        os.symlink(str(os.getpid()), sign)
        time.sleep(600)
    if fault == "wrong_op" and node.name == "arith.addf":
        node = type(node)("arith.subf", node.operands, node.type)
    return apply(emit, node, operands)


body.apply = faulty_apply
if fault == "unwritten":
    View.store = lambda view, values: store(view, dict(list(values.items())[1:]))
worker.main()
