"""How a schedule changes a program's op counts."""

from mlir_rl.compiler.pipeline import whole_module
from mlir_rl.ir.bindings import fresh_context, parse
from mlir_rl.ir.metrics import count_number_of_operations, get_diff_operation_count
from mlir_rl.ir.screening import Generated
from mlir_rl.machine import Target
from mlir_rl.schedule.schedule import Plan

OpCountDiff = tuple[tuple[str, int, str], ...]


def op_count_diff(plan: Plan, target: Target) -> OpCountDiff:
    """From the program as written to the scheduled one, before it is lowered to LLVM."""
    program = plan.state.program
    with fresh_context():
        before = after = count_number_of_operations(parse(Generated(program.code), program.origin))
        if plan.schedule.steps:
            after = count_number_of_operations(whole_module(plan.state, target))
    return get_diff_operation_count(before.items(), after.items())
