"""`maximumf` and `minimumf`, which keep a NaN and put -0 below +0, in fewer x86 instructions than LLVM spends."""

import math
import platform

from mlir_rl.compiler.lanes import Lanes

EXTREMA = ("arith.maximumf", "arith.minimumf") if platform.machine() == "x86_64" else ()
"""Other CPUs have an instruction for each."""


def against_constant(name: str, x: Lanes, bound: Lanes, number: float) -> Lanes:
    """One comparison is enough when `bound` is known to be `number`, and no NaN."""
    is_maximum = name == "arith.maximumf"
    loses_ties = number == 0 and (math.copysign(1, number) < 0) == is_maximum
    wins_ties = number == 0 and not loses_ties
    predicate = ("ol" if is_maximum else "og") + ("e" if wins_ties else "t")
    return x.where(predicate, bound, bound, x)


def extremum(name: str, a: Lanes, b: Lanes) -> Lanes:
    """An ordered comparison and a select make one instruction, which is wrong only for zeros and NaN."""
    if name == "arith.minimumf":
        # The two orders differ only for those, and then the union of their bits is -0 or a NaN.
        bits = a.where("olt", b, a, b).as_integer() | b.where("olt", a, b, a).as_integer()
    else:
        # The first choice keeps a NaN in `a`. A maximum is negative only if `b` is.
        own = b.as_integer()
        bits = b.where("ogt", a, b, a).as_integer() & (own | (1 << (b.limits.bits - 1)) - 1)
        bits |= b.compare("uno", 0.0).cast("arith.extsi", bits.element)
    return bits.cast("arith.bitcast", a.element)
