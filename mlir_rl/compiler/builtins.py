"""The routines that LLVM calls to convert 16-bit floats where the CPU has no instruction for it.

Only recent C runtimes have them, so a program with such floats brings its own, as weak symbols.
"""

import math
from collections.abc import Callable, Collection

from mlir import ir

from mlir_rl.compiler.arithmetic import convert_float
from mlir_rl.compiler.emitter import Emitter, Value
from mlir_rl.compiler.lanes import Lanes

_DROPPED_BITS = 13
_BIAS_DIFFERENCE = 112


def half_types(code: str) -> tuple[str, ...]:
    """Those that a program with this text may convert."""
    return ("bf16",) * ("bf16" in code) + ("f16",) * ("f16" in code.replace("bf16", ""))


def add_builtins(module: ir.Module, types: Collection[str]) -> None:
    routines: list[tuple[str, str, Callable[[Lanes], Lanes]]] = []
    if "bf16" in types:
        routines += [("__truncsfbf2", "f32", _round_to_bf16), ("__truncdfbf2", "f64", _round_to_bf16)]
    if "f16" in types:
        routines += [("__truncsfhf2", "f32", _round_to_f16), ("__extendhfsf2", "f16", _extend_f16)]
        routines += [("__truncdfhf2", "f64", lambda x: convert_float(x, "f16"))]
    parsed = ir.Module.parse("\n".join(_routine(*each) for each in routines))
    for op in list(parsed.body.operations):
        module.body.append(op)


def _routine(name: str, element: str, compute: Callable[[Lanes], Lanes]) -> str:
    """A weak alias carries the name, since the function itself is hidden in its object."""
    emit = Emitter()
    result, own = compute(Lanes(emit, Value("%x", element))).value, name.lstrip("_")
    return (
        f"llvm.func @{own}(%x: {element}) -> {result.type} {{\n{emit.text()}\n"
        f"llvm.return {result.name} : {result.type}\n}}\n"
        f"llvm.mlir.alias weak @{name} : !llvm.func<{result.type} ({element})> {{\n"
        f"%address = llvm.mlir.addressof @{own} : !llvm.ptr\nllvm.return %address : !llvm.ptr\n}}"
    )


def _round_to_bf16(x: Lanes) -> Lanes:
    # An f16 is returned in the same register, and cannot lead LLVM to call this routine from itself.
    return convert_float(x, "bf16").as_integer().cast("arith.bitcast", "f16")


def _round_to_f16(x: Lanes) -> Lanes:
    size = x.op("math.absf")
    bits = size.as_integer()
    bias = (1 << (_DROPPED_BITS - 1)) - 1 - (_BIAS_DIFFERENCE << x.limits.nmant)
    normal = bits.op("arith.addi", bits.op("arith.shrui", _DROPPED_BITS) & 1).op("arith.addi", bias)
    # The last place of 0.5 is the smallest f16, so the addition does the rounding.
    subnormal = (size + 0.5).as_integer().op("arith.subi", x.bits_of(0.5))
    finite = size.compare("olt", 2.0**-14).select(subnormal, normal.op("arith.shrui", _DROPPED_BITS))
    beyond = size.compare("uno", 0.0).select(bits.like(0x7E00), bits.like(0x7C00))
    sign = x.as_integer().op("arith.shrui", 16) & 0x8000
    rounded = size.compare("olt", 2.0**16).select(finite, beyond) | sign
    return rounded.cast("arith.trunci", "i16").cast("arith.bitcast", "f16")


def _extend_f16(x: Lanes) -> Lanes:
    bits = x.as_integer().cast("arith.extui", "i32")
    size = (bits & 0x7FFF).op("arith.shli", _DROPPED_BITS).cast("arith.bitcast", "f32") * 2.0**_BIAS_DIFFERENCE
    extended = size.compare("olt", 2.0**16).select(size.as_integer(), size.as_integer() | size.bits_of(math.inf))
    return (extended | (bits & 0x8000).op("arith.shli", 16)).cast("arith.bitcast", "f32")
