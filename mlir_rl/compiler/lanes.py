"""Scalars and vectors whose Python operators write MLIR."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlir_rl.compiler.emitter import Emitter, Value, type_text
from mlir_rl.runtime.dtypes import dtype_of, float_limits

FLOATS = ("bf16", "f16", "f32", "f64")
_CONTRACT = " fastmath<contract>"


@dataclass(frozen=True)
class Lanes:
    emit: Emitter
    value: Value

    @property
    def element(self) -> str:
        return self.value.element

    @property
    def limits(self) -> np.finfo[np.floating]:
        return float_limits(dtype_of(self.element))

    def bits_of(self, number: float) -> int:
        """How this float type stores `number`."""
        return int(np.array(number, dtype_of(self.element)).view(f"uint{self.limits.bits}"))

    def as_integer(self) -> Lanes:
        return self.cast("arith.bitcast", f"i{self.limits.bits}")

    def like(self, other: Lanes | float) -> Lanes:
        if isinstance(other, Lanes):
            return other
        literal = hex(self.bits_of(other)) if self.element in FLOATS else str(other)
        literal = f"dense<{literal}>" if self.value.width else literal
        return self._named(self.emit.constant(f"{literal} : {self.value.type}"))

    def op(self, name: str, *others: Lanes | float, flags: str = "") -> Lanes:
        names = ", ".join(self.like(each).value.name for each in (self, *others))
        return self._named(self.emit.op(f"{name} {names}{flags} : {self.value.type}"))

    def cast(self, name: str, element: str) -> Lanes:
        return Lanes(self.emit, self.emit.convert(name, self.value, element))

    def compare(self, predicate: str, other: Lanes | float) -> Lanes:
        compared = self.op(f"arith.cmp{'f' if self.element in FLOATS else 'i'} {predicate},", other)
        return Lanes(self.emit, compared.value._replace(element="i1"))

    def select(self, then: Lanes, otherwise: Lanes) -> Lanes:
        types = f"{type_text('i1', self.value.width)}, " * bool(self.value.width) + then.value.type
        names = f"{self.value.name}, {then.value.name}, {otherwise.value.name}"
        return then._named(self.emit.op(f"arith.select {names} : {types}"))

    def where(self, predicate: str, bound: Lanes | float, then: Lanes | float, otherwise: Lanes | float) -> Lanes:
        return self.compare(predicate, bound).select(self.like(then), self.like(otherwise))

    def polynomial(self, coefficients: Sequence[float]) -> Lanes:
        """From the constant term up."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total * self + coefficient
        return total

    def __add__(self, other: Lanes | float) -> Lanes:
        return self.op("arith.addf", other, flags=_CONTRACT)

    def __sub__(self, other: Lanes | float) -> Lanes:
        return self.op("arith.subf", other, flags=_CONTRACT)

    def __mul__(self, other: Lanes | float) -> Lanes:
        return self.op("arith.mulf", other, flags=_CONTRACT)

    def __truediv__(self, other: Lanes) -> Lanes:
        return self.op("arith.divf", other)

    def __and__(self, other: Lanes | int) -> Lanes:
        return self.op("arith.andi", other)

    def __or__(self, other: Lanes | int) -> Lanes:
        return self.op("arith.ori", other)

    def _named(self, name: str) -> Lanes:
        return Lanes(self.emit, self.value._replace(name=name))
