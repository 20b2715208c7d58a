"""Arithmetic in the body of a loop, written with Python's operators. Both operands have the same type."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from mlir_rl.importers.pytorch.emit.code import Code
from mlir_rl.importers.pytorch.emit.dtypes import HALVES, SIGNLESS, Number, literal


def _arithmetic(floats: str, signed: str, unsigned: str = "", bools: str = "") -> Callable[[Scalar, Operand], Scalar]:
    def method(self: Scalar, other: Operand) -> Scalar:
        name = self.by_kind(floats, signed, unsigned or signed)
        return self.apply(f"arith.{bools if bools and self.dtype == torch.bool else name}", other)

    return method


def _comparison(floats: str, signed: str, unsigned: str) -> Callable[[Scalar, Operand], Scalar]:
    return lambda self, other: self.compare(self.by_kind(floats, signed, unsigned), other)


@dataclass(frozen=True, eq=False)
class Scalar:
    code: Code
    name: str
    dtype: torch.dtype

    __add__ = _arithmetic("addf", "addi", bools="ori")
    __sub__ = _arithmetic("subf", "subi")
    __mul__ = _arithmetic("mulf", "muli", bools="andi")
    __truediv__ = _arithmetic("divf", "divsi", "divui")
    """Integers round toward zero, as in C."""
    __mod__ = _arithmetic("remf", "remsi", "remui")
    """The sign is the dividend's, as in C."""
    __and__ = _arithmetic("", "andi")
    __or__ = _arithmetic("", "ori")
    __xor__ = _arithmetic("", "xori")
    __lshift__ = _arithmetic("", "shli")
    __rshift__ = _arithmetic("", "shrsi", "shrui")
    maximum = _arithmetic("maximumf", "maxsi", "maxui", "ori")
    minimum = _arithmetic("minimumf", "minsi", "minui", "andi")
    __lt__ = _comparison("olt", "slt", "ult")
    __le__ = _comparison("ole", "sle", "ule")
    __gt__ = _comparison("ogt", "sgt", "ugt")
    __ge__ = _comparison("oge", "sge", "uge")
    eq = _comparison("oeq", "eq", "eq")
    ne = _comparison("une", "ne", "ne")

    def __neg__(self) -> Scalar:
        return self.apply("arith.negf") if self.is_float else self.like(0) - self

    def __invert__(self) -> Scalar:
        return self ^ -1

    @property
    def type(self) -> str:
        return SIGNLESS[self.dtype]

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def by_kind(self, floats: str, signed: str, unsigned: str) -> str:
        return floats if self.is_float else signed if self.dtype.is_signed else unsigned

    def like(self, other: Operand) -> Scalar:
        return other if isinstance(other, Scalar) else constant(self.code, other, self.dtype)

    def apply(self, op: str, *others: Operand) -> Scalar:
        operands = ", ".join(self.like(each).name for each in (self, *others))
        return Scalar(self.code, self.code.assign(f"{op} {operands} : {self.type}"), self.dtype)

    def compare(self, predicate: str, other: Operand) -> Scalar:
        op = f"arith.cmp{'f' if self.is_float else 'i'} {predicate},"
        return Scalar(self.code, self.apply(op, other).name, torch.bool)

    def is_nan(self) -> Scalar:
        return self.ne(self)

    def select(self, chosen: Scalar, other: Operand) -> Scalar:
        return chosen.apply(f"arith.select {self.name},", other)

    def convert(self, op: str, dtype: torch.dtype) -> Scalar:
        return Scalar(self.code, self.code.assign(f"arith.{op} {self.name} : {self.type} to {SIGNLESS[dtype]}"), dtype)

    def as_index(self) -> str:
        return self.code.assign(f"arith.index_cast {self.to(torch.int64).name} : i64 to index")

    def to(self, dtype: torch.dtype) -> Scalar:
        """Convert in the same steps as PyTorch, so that rounding and wrapping agree."""
        if SIGNLESS[dtype] == self.type:
            return Scalar(self.code, self.name, dtype)
        if (self.dtype in HALVES or dtype in HALVES) and torch.float32 not in (self.dtype, dtype):
            return self.to(torch.float32).to(dtype)
        if dtype == torch.bool:
            return self.ne(0)
        widens = self.dtype == torch.bool or dtype.itemsize > self.dtype.itemsize
        if dtype.is_floating_point:
            return self.convert(self.by_kind("extf" if widens else "truncf", "sitofp", "uitofp"), dtype)
        if not self.is_float:
            return self.convert(self.by_kind("", "extsi", "extui") if widens else "trunci", dtype)
        if dtype == torch.uint64:
            return self.convert("fptoui", dtype)
        return self.convert("fptosi", torch.int32 if dtype.is_signed and dtype.itemsize < 8 else torch.int64).to(dtype)


Operand = Scalar | Number


def constant(code: Code, number: Number, dtype: torch.dtype) -> Scalar:
    return Scalar(code, code.assign(f"arith.constant {literal(number, dtype)}"), dtype)


def from_index(code: Code, name: str) -> Scalar:
    return Scalar(code, code.assign(f"arith.index_cast {name} : index to i64"), torch.int64)


def loop_index(code: Code, loop: int) -> Scalar:
    return from_index(code, code.assign(f"linalg.index {loop} : index"))
