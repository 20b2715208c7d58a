"""Our kernel, called from Python on tensors and allocating its result, just as PyTorch's is."""

from functools import partial

from mlir_rl.baselines.contender import Case, Runner
from mlir_rl.baselines.pytorch import as_array, as_tensor
from mlir_rl.compiler.kernel import compile
from mlir_rl.ir.program import Program


def prepare(case: Case) -> dict[str, Runner]:
    kernel = compile(Program.from_text(case.code), case.schedule, case.threads)
    return {"mlir-rl": Runner(partial(kernel, *map(as_tensor, case.inputs)), as_array)}
