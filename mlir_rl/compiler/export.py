"""A kernel as files, for use without Python."""

import re
from pathlib import Path

from mlir import ir

from mlir_rl.compiler import transform_script
from mlir_rl.compiler.c_interface import header, write_weight_file
from mlir_rl.compiler.kernel import weights_of
from mlir_rl.compiler.objects import ALL_PASSES, compiling, function_source, llvm_ir
from mlir_rl.compiler.pipeline import ENTRY, lower, whole_module, with_entry
from mlir_rl.files import make_folder, replacing, write_text
from mlir_rl.ir.bindings import fresh_context
from mlir_rl.ir.weights import write_weights
from mlir_rl.machine import Target
from mlir_rl.runtime.codegen import Source, compile_object
from mlir_rl.schedule.schedule import Plan

_SCRIPT = "transform.mlir"


def prepare_folder(folder: Path) -> None:
    """Called before a search too, so that a bad folder costs no budget."""
    make_folder(folder)
    with replacing(folder / ".writable") as draft:
        draft.touch()
    (folder / ".writable").unlink()


def export(plan: Plan, target: Target, folder: Path) -> str | None:
    """Write the schedule, its MLIR, `kernel.o`, `kernel.h` and a transform script. Gives why there is no script."""
    prepare_folder(folder)
    program = plan.state.program
    name = "mlir_rl_" + re.sub(r"[^0-9A-Za-z]", "_", program.name)
    parallel = target.threads > 1 and plan.state.parallel
    write_text(folder / "schedule.txt", f"{plan.schedule}\n")
    if weights := program.load_weights():
        numbered = enumerate(program.signature.weights)
        write_weights(
            folder / "weights.npz", {f"weight{n}": weights[b.name] for n, b in numbered if b.name is not None}
        )
    if program.signature.weights:
        write_weight_file(folder / "weights.bin", program.signature, weights_of(program))
    with compiling(program.origin), fresh_context():
        write_text(folder / "scheduled.mlir", str(whole_module(plan.state, target)))
        (scheduled, functions, memory), entry = with_entry(plan.state, target), f"{name}_{ENTRY}"
        lower(scheduled)
        # Its name is the program's, and the other functions are hidden, so that several kernels link into one program.
        ir.SymbolTable.set_symbol_name(ir.SymbolTable(scheduled.module.operation)[ENTRY], entry)
        sources = [Source(llvm_ir(scheduled.module), ALL_PASSES, [entry])]
        sources += map(function_source, functions.values(), functions)
        with replacing(folder / "kernel.o") as draft:
            draft.write_bytes(compile_object(sources, target.machine.isa, [entry]))
    write_text(folder / "kernel.h", header(name, program.signature, memory, target.machine.isa, parallel))

    cause = transform_script.obstacle(plan)
    if cause:
        (folder / _SCRIPT).unlink(missing_ok=True)  # an earlier export's would belong to another schedule
    else:
        write_text(folder / _SCRIPT, transform_script.transform_script(plan))
    return cause
