"""Native code for one program and schedule, loaded into this process."""

import pickle

from mlir_rl.compiler.builtins import half_types
from mlir_rl.compiler.groups import groups_of
from mlir_rl.compiler.nests import write_function
from mlir_rl.compiler.objects import builtins_object, compiling, function_objects, kernel_object
from mlir_rl.compiler.pipeline import memory_of
from mlir_rl.ir.bindings import reused_context
from mlir_rl.machine import Target
from mlir_rl.runtime.isa import description, needed
from mlir_rl.runtime.linking import Code, LinkedCode
from mlir_rl.schedule.actions.winograd import slack_of
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.state import State
from mlir_rl.store import Store


def _compiled(state: State, target: Target, store: Store | None) -> Code:
    groups, isa, text = groups_of(state), target.machine.isa, state.program.kernel_code
    kernel = kernel_object(state, groups, target)
    with reused_context():
        functions = {name: write_function(groups[tag], strides, target) for name, tag, strides in kernel.calls}
    apart = {name: functions[name] for name, tag, _ in kernel.calls if not groups[tag].can_fault}
    objects = function_objects(list(dict.fromkeys(apart.values())), isa, store)
    if types := half_types(text):
        objects.append(builtins_object(types, isa))
    return Code(
        objects=[kernel.data, *objects],
        aliases={name: each.symbol for name, each in apart.items()},
        faults=kernel.faults,
        memory=memory_of(kernel.slots, functions.values()),
        instructions=needed(isa),
        parallel=target.threads > 1 and state.parallel,
        always_ends="scf.while" not in text,
    )


class Executable(LinkedCode):
    def __init__(self, plan: Plan, target: Target, store: Store | None = None) -> None:
        """With a store, it is for a user who waits: objects are kept on disk, and compiled on every core."""
        state, program = plan.state, plan.state.program
        self.slack = slack_of(state)
        with compiling(program.origin):
            if store:
                store = store._replace(scope=f"{store.scope} {description(target.machine.isa)}")
                key = f"{target} {plan.schedule} {program.kernel_code}"
                code = pickle.loads(store.get(key, lambda: pickle.dumps(_compiled(state, target, store))))
            else:
                code = _compiled(state, target, None)
            super().__init__(code, program.origin)
