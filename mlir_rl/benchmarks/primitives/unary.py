"""The bodies of the unary primitives, as ops on `%a`."""

import math
from collections.abc import Callable

from mlir_rl.ir.builder import Builder

_TABLE = [1 / (1 + math.exp(8 - entry / 2)) for entry in range(33)]


def _fast_sigmoid(build: Builder) -> list[str]:
    one, half = build.constant(1), build.constant(0.5)
    ratio = ["math.absf %a", f"arith.addf %t0, {one}", "arith.divf %a, %t1"]
    return [*ratio, f"arith.addf %t2, {one}", f"arith.mulf %t3, {half}"]


def _taylor_sigmoid(build: Builder) -> list[str]:
    body = ["arith.mulf %a, %a", f"arith.mulf %t0, {build.constant(1 / 480)}"]
    for term, factor in ((-1 / 48, "%t0"), (1 / 4, "%a")):
        body += [f"arith.addf %t{len(body) - 1}, {build.constant(term)}", f"arith.mulf %t{len(body)}, {factor}"]
    return [*body, f"arith.addf %t{len(body) - 1}, {build.constant(1 / 2)}"]


def _interpolated_sigmoid(build: Builder) -> list[str]:
    """The table is a chain of selects, since an op that reads memory by itself cannot be scheduled."""
    body: list[str] = []

    def op(text: str) -> str:
        body.append(text)
        return f"%t{len(body) - 1}"

    place = "%a"
    for name, number in (("maximumf", -8), ("addf", 8), ("mulf", 2), ("minimumf", 31)):
        place = op(f"arith.{name} {place}, {build.constant(number)}")
    left, right = map(build.constant, _TABLE[:2])
    for entry in range(1, 32):
        reached = op(f"arith.cmpf oge, {place}, {build.constant(entry)}")
        left = op(f"arith.select {reached}, {build.constant(_TABLE[entry])}, {left}")
        right = op(f"arith.select {reached}, {build.constant(_TABLE[entry + 1])}, {right}")
    fraction = op(f"arith.subf {place}, {op(f'math.floor {place}')}")
    rise = op(f"arith.mulf {fraction}, {op(f'arith.subf {right}, {left}')}")
    op(f"arith.addf {left}, {rise}")
    return body


BODIES: dict[str, Callable[[Builder], list[str]]] = {
    "identity": lambda _: [],
    "relu": lambda build: [f"arith.maximumf %a, {build.constant(0)}"],
    "square": lambda _: ["arith.mulf %a, %a"],
    "reciprocal": lambda build: [f"arith.divf {build.constant(1)}, %a"],
    "fast_sigmoid": _fast_sigmoid,
    "taylor_sigmoid": _taylor_sigmoid,
    "interpolated_sigmoid": _interpolated_sigmoid,
}
