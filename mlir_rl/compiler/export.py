"""A kernel as files, for use without Python."""

import re
from pathlib import Path

from mlir import ir

from mlir_rl.compiler import transform_script
from mlir_rl.compiler.llvm import Source, compile_object
from mlir_rl.compiler.objects import ALL_PASSES, compiling, function_source, llvm_ir
from mlir_rl.compiler.pipeline import ENTRY, lower, whole_module, with_entry
from mlir_rl.files import make_folder, replacing, write_text
from mlir_rl.ir.bindings import fresh_context
from mlir_rl.ir.weights import write_weights
from mlir_rl.machine import Target
from mlir_rl.runtime.buffers import ALIGNMENT
from mlir_rl.runtime.faults import BAD_INDEX, KIND_MASK, ZERO_DIVISOR
from mlir_rl.runtime.linking import Memory
from mlir_rl.runtime.signature import Buffer, Signature
from mlir_rl.schedule.schedule import Plan

# Few C compilers have a bfloat16, so the caller passes its bits.
_C_TYPES = {"bfloat16": "uint16_t", "float16": "_Float16", "float32": "float", "float64": "double", "bool": "bool"}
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
    write_text(folder / "kernel.h", _header(name, program.signature, memory, parallel))

    cause = transform_script.obstacle(plan)
    if cause:
        (folder / _SCRIPT).unlink(missing_ok=True)  # an earlier export's would belong to another schedule
    else:
        write_text(folder / _SCRIPT, transform_script.transform_script(plan))
    return cause


def _header(name: str, signature: Signature, memory: Memory, parallel: bool) -> str:
    fault_offset = sum(memory.workspace + memory.kept)
    buffers = {
        f"{kind}{number}": buffer
        for kind, listed in (("arg", signature.arguments), ("weight", signature.weights), ("result", signature.results))
        for number, buffer in enumerate(listed)
    }
    parameters = ", ".join([*(_parameter(*each) for each in buffers.items()), "void *workspace"])
    copies = [
        f"  memcpy(result{number}, arg{result.seed}, {result.bytes});"
        for number, result in enumerate(signature.results)
        if result.seed is not None
    ]
    lines = [
        "/* Compiled by mlir-rl for the CPU that it ran on. Buffers are dense and row-major, and must not overlap.",
        *(f" *   {key}: {buffer}" for key, buffer in buffers.items()),
        f" *   workspace: {name.upper()}_WORKSPACE_BYTES, aligned to {ALIGNMENT}; one for each call that runs at once",
        *[" *     Zero it before its first call, and when weights change."] * bool(memory.kept),
        f" * After a call, {name}_fault(workspace) is 0, or {BAD_INDEX} if an index was out of range, or",
        f" * {ZERO_DIVISOR} if an integer was divided by zero. The results of a call with a fault are unspecified.",
        f" * Link with kernel.o and -lm{', and with LLVM OpenMP (-lomp)' if parallel else ''}. */",
        "#pragma once",
        "#include <stdbool.h>\n#include <stdint.h>\n#include <string.h>\n",
        f"#define {name.upper()}_WORKSPACE_BYTES {fault_offset + ALIGNMENT}\n",
        '#ifdef __cplusplus\nextern "C"\n#endif',
        f"void {name}_{ENTRY}({parameters});\n",
        f"static inline void {name}({parameters}) {{",
        *copies,
        f"  {name}_{ENTRY}({', '.join([*buffers, 'workspace'])});",
        "}\n",
        f"static inline int {name}_fault(const void *workspace) {{",
        "  int32_t code;",
        f"  memcpy(&code, (const char *)workspace + {fault_offset}, sizeof code);",
        f"  return code & {KIND_MASK};",
        "}\n",
    ]
    return "\n".join(lines)


def _parameter(name: str, buffer: Buffer) -> str:
    element = _C_TYPES.get(buffer.dtype.name, f"{buffer.dtype.name}_t")
    return f"{'' if name.startswith('result') else 'const '}{element} *{name}"
