"""A compiled program as a Python function."""

from mlir_rl.compiler.executable import Executable
from mlir_rl.errors import MlirRLError
from mlir_rl.ir.program import Program
from mlir_rl.machine import Target, host
from mlir_rl.runtime.buffers import Array, Recipe, seeded
from mlir_rl.runtime.kernel import NativeKernel
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.store import Store


def compile(program: Program, schedule: Schedule | str | None = None, threads: int = 1) -> "Kernel":
    """Compile `program` in this process. Without a schedule, this is the root."""
    if not isinstance(threads, int) or threads < 1:
        raise MlirRLError(f"threads must be a whole number of at least 1, not {threads!r}")
    plan = Plan.of(program, Schedule.parse(schedule) if isinstance(schedule, str) else schedule)
    return Kernel(plan, threads)


class Kernel(NativeKernel[Schedule]):
    """Unlike a loaded kernel, it knows its program."""

    def __init__(self, plan: Plan, threads: int, store: Store | None = None) -> None:
        self.program = program = plan.state.program
        executable = Executable(plan, Target(host(), threads), store)
        super().__init__(executable, program.signature, weights_of(program), plan.schedule, threads)


def weights_of(program: Program) -> list[Array]:
    """Those that travel with the program, and seeded values for the rest."""
    signature, values = program.signature, program.load_weights()
    return [
        seeded(buffer, seed, Recipe(signed=True, like_weights=True)) if buffer.name is None else values[buffer.name]
        for seed, buffer in enumerate(signature.weights, len(signature.arguments))
    ]
