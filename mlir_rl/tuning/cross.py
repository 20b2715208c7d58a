"""A schedule for a CPU that is not here, on which nothing can be timed."""

from mlir_rl.compiler.kernel import Kernel
from mlir_rl.ir.program import Program
from mlir_rl.machine import Machine
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.actions.winograd import slack_of
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.transformation import Menu
from mlir_rl.search.space import Guide, Space
from mlir_rl.search.structure import structured
from mlir_rl.tuning.blocks import assemble, cut, is_large
from mlir_rl.tuning.framework import check_against_framework
from mlir_rl.tuning.outcome import passed
from mlir_rl.tuning.single import first_guess


def answer_for(program: Program, machine: Machine, menu: Menu, guide: Guide | None, seed: int) -> Plan:
    """The first guess for that machine. It is checked as compiled for this one."""
    program.load_weights()  # if they are missing, say so at once
    if is_large(program):
        structure = structured(program)
        spaces = {block: Space(block.program, menu, seed, machine, guide) for block in cut(structure, machine)}
        plan = assemble(
            structure, {block: first_guess(each, sampling=False).schedule for block, each in spaces.items()}
        )
    else:
        plan = first_guess(Space(program, menu, seed, machine, guide))
    if not ((example := program.load_example()) and is_large(program)):
        with Meter(workers=1) as meter:
            meter.check_fits(program)
            passed(meter.submit(plan, menu.threads, afresh=True, with_root=False).result())
    if example:
        check_against_framework(Kernel(plan, menu.threads), example, slack_of(plan.state))
    return plan
