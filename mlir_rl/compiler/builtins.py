"""The rounding routine that LLVM calls when it moves a bf16 through a wider register.

Only recent C runtimes have it, so a program with bf16 brings its own, as a weak symbol.
"""

from mlir import ir

from mlir_rl.compiler.arithmetic import convert_float
from mlir_rl.compiler.emitter import Emitter, Value
from mlir_rl.compiler.lanes import Lanes


def add_bf16_rounding(module: ir.Module) -> None:
    emit = Emitter()
    # An f16 is returned in the same register, and cannot lead LLVM to call this routine from itself.
    rounded = convert_float(Lanes(emit, Value("%x", "f32")), "bf16").as_integer().cast("arith.bitcast", "f16")
    parsed = ir.Module.parse(
        f"llvm.func @round_to_bf16(%x: f32) -> f16 {{\n{emit.text()}\nllvm.return {rounded.value.name} : f16\n}}\n"
        "llvm.mlir.alias weak @__truncsfbf2 : !llvm.func<f16 (f32)> {\n"
        "%address = llvm.mlir.addressof @round_to_bf16 : !llvm.ptr\nllvm.return %address : !llvm.ptr\n}"
    )
    for op in list(parsed.body.operations):
        module.body.append(op)
