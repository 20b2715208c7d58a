"""Native code for one program and schedule, loaded into this process."""

import ctypes
import pickle
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mlir_rl.compiler import openmp
from mlir_rl.compiler.buffers import Array
from mlir_rl.compiler.builtins import half_types
from mlir_rl.compiler.faults import Faults
from mlir_rl.compiler.groups import groups_of
from mlir_rl.compiler.llvm import Library, description
from mlir_rl.compiler.nests import write_function
from mlir_rl.compiler.objects import CALLER, builtins_object, compiling, function_objects, kernel_object
from mlir_rl.compiler.pipeline import Memory
from mlir_rl.compiler.workspace import ALIGNMENT
from mlir_rl.ir.bindings import reused_context
from mlir_rl.machine import Target
from mlir_rl.schedule.actions.winograd import slack_of
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.state import State
from mlir_rl.store import Store


class BoundCall(NamedTuple):
    run: Callable[[], None]
    """Raises a `KernelError` for a bad index or a division by zero."""
    cells: memoryview
    places: list[int]
    """Where in `cells` the address of each open buffer goes, before `run`."""


class _Code(NamedTuple):
    objects: list[bytes]
    aliases: dict[str, str]
    """The symbol of each function that the kernel calls."""
    faults: Faults
    memory: Memory


def _compiled(state: State, target: Target, store: Store | None) -> _Code:
    groups = groups_of(state)
    kernel = kernel_object(state, groups, target)
    with reused_context():
        functions = {name: write_function(groups[tag], strides, target) for name, tag, strides in kernel.calls}
    apart = {name: functions[name] for name, tag, _ in kernel.calls if not groups[tag].can_fault}
    objects = function_objects(list(dict.fromkeys(apart.values())), target.machine.isa, store)
    if types := half_types(state.program.kernel_code):
        objects.append(builtins_object(types, target.machine.isa))
    aliases = {name: each.symbol for name, each in apart.items()}
    return _Code([kernel.data, *objects], aliases, kernel.faults, Memory.of(kernel.slots, functions.values()))


class Executable:
    def __init__(self, plan: Plan, target: Target, store: Store | None = None) -> None:
        """With a store, it is for a user who waits: objects are kept on disk, and compiled on every core."""
        state, program = plan.state, plan.state.program
        self.parallel, self.slack, self._origin = target.threads > 1 and state.parallel, slack_of(state), program.origin
        with compiling(program.origin):
            if store:
                store = store._replace(scope=f"{store.scope} {description(target.machine.isa)}")
                key = f"{target} {plan.schedule} {program.kernel_code}"
                code = pickle.loads(store.get(key, lambda: pickle.dumps(_compiled(state, target, store))))
            else:
                code = _compiled(state, target, None)
            self._library = Library(code.objects, openmp.entry_points() if self.parallel else {}, code.aliases)
            self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library.address(CALLER))
        self._faults, self._memory = code.faults, code.memory
        self.workspace_bytes, self.kept_bytes = sum(self._memory.workspace) + ALIGNMENT, sum(self._memory.kept)

    @cached_property
    def kept(self) -> Array:
        memory = np.zeros(self.kept_bytes + ALIGNMENT, np.uint8)
        return memory[-memory.ctypes.data % ALIGNMENT :][: self.kept_bytes]

    def bind(self, buffers: Sequence[Array | None]) -> BoundCall:
        """To the signature's buffers and the workspace, all dense. Buffers given as None are left open.

        All bindings share the packed weights, so they must have the same weights.
        """
        *addresses, workspace = (0 if buffer is None else buffer.ctypes.data for buffer in buffers)
        *slots, fault_word = accumulate(self._memory.workspace, initial=workspace)
        *kept, _ = accumulate(self._memory.kept, initial=self.kept.ctypes.data)
        table = np.array([*addresses, *slots, *kept, fault_word], np.uintp)
        places = [number for number, buffer in enumerate(buffers) if buffer is None]
        run: Callable[[], None] = partial(self._function, ctypes.c_void_p(table.ctypes.data))
        vars(run)["kept_alive"] = (self, table, buffers)  # `run` may outlive the binding
        if self._faults.causes:
            run = partial(self._run_checked, run, ctypes.c_int32.from_address(int(table[-1])))
        return BoundCall(run, table.data, places)

    def _run_checked(self, run: Callable[[], None], fault: ctypes.c_int32) -> None:
        run()
        if fault.value:
            raise self._faults.error(fault.value, self._origin)
