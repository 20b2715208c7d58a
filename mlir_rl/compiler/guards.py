"""Checking, at run time, each index, slice and integer divisor that is not provably safe.

A guard swaps a bad operand for a harmless one, so loops keep their shape and the kernel runs to its end. A value that
was loaded or divided that way carries the fault's code through arithmetic, and the code is reported only where the
value is used. Programs may thus load first, and select afterwards by whether the index was in range.
"""

from collections.abc import Mapping, Sequence
from functools import reduce

from mlir import ir

from mlir_rl.compiler.checks import Check, check, compare, constant, select
from mlir_rl.compiler.ranges import Ranges
from mlir_rl.ir.bindings import TAG, body_of, create, is_linalg, walk
from mlir_rl.runtime.faults import Faults

_ACCESSES = ("memref.load", "memref.store", "memref.copy")
_DECIDING_OPERAND = {"arith.andi": 0, "arith.muli": 0, "arith.ori": -1}
"""The operand that gives each op its result, whatever the other is."""


def insert_guards(kernel: ir.Operation, functions: Mapping[str, ir.Operation]) -> Faults:
    """The last argument of `kernel` is the word for faults, and so is that of each function that may divide."""
    faults = Faults()
    ir.Context.current.get_dialect_descriptor("scf")  # loads the dialect
    _Guards(kernel, faults, functions, None).insert()
    return faults


class _Guards:
    def __init__(
        self, function: ir.Operation, faults: Faults, callees: Mapping[str, ir.Operation], tag: str | None
    ) -> None:
        """`tag` is that of a generated function, which may run on several threads."""
        self._ops, self._faults, self._callees, self._tag = walk(function)[1:], faults, callees, tag
        self._word = list(body_of(function).arguments)[-1]
        self._code_type = self._word.type.element_type
        self._ranges = Ranges(self._ops)
        self._codes: dict[ir.Value, ir.Value] = {}
        """For each value that may stem from a fault, the fault's code, which is 0 if it does not."""
        self._unsafe: set[ir.Value] = set()
        """Views that may reach outside their buffer after a fault."""

    def insert(self) -> None:
        for op in self._ops:
            if op.name == "func.call" and self._word in list(op.operands):
                name = op.attributes["callee"].value
                _Guards(self._callees[name], self._faults, {}, name).insert()
            with ir.InsertionPoint(op):
                self._guard(op)
        for op in self._ops if self._faults.causes else ():
            if op.name == "scf.condition":  # on made-up values, the loop might never end
                with ir.InsertionPoint(op):
                    op.operands[0] = create("arith.andi", [op.operands[0], self._no_fault()], op.operands[0].type)

    def _guard(self, op: ir.Operation) -> None:
        code = self._inherited_code(op)
        found = check(op, self._ranges)
        if found:
            code = self._merged([code, self._new_code(op, found)])
        memrefs = [value for value in op.operands if isinstance(value.type, ir.MemRefType)]
        is_unsafe = any(value in self._unsafe for value in memrefs)
        if is_unsafe or (found and not found.harmless):
            self._unsafe.update(value for value in op.results if isinstance(value.type, ir.MemRefType))
        is_deferred = op.name.startswith(("arith.", "math.", "index.")) or op.name == "memref.load"
        if code is not None and not is_deferred:
            self._report(code)
        results = list(op.results)
        if (op.name in _ACCESSES or is_linalg(op)) and (is_unsafe or not all(map(_surely_has_elements, memrefs))):
            results = self._skip_after_fault(op, code)
        if code is not None and is_deferred:
            self._codes |= dict.fromkeys(results, code)

    def _inherited_code(self, op: ir.Operation) -> ir.Value | None:
        operands = list(op.operands)
        codes = [self._codes.get(value) for value in operands]
        merged = self._merged(codes)
        if merged is None or not operands or isinstance(operands[0].type, ir.VectorType):
            return merged
        zero = self._code(0)
        own = [zero if code is None else code for code in codes]
        if op.name == "arith.select":
            return self._merged([codes[0], select(operands[0], *own[1:])])
        for value, code in zip(operands, own, strict=True) if op.name in _DECIDING_OPERAND else ():
            merged = select(compare("eq", value, _DECIDING_OPERAND[op.name]), self._if_sound(code, merged), merged)
        return merged

    def _if_sound(self, code: ir.Value, merged: ir.Value) -> ir.Value:
        return select(compare("eq", code, 0), code, merged)

    def _new_code(self, op: ir.Operation, found: Check) -> ir.Value | None:
        if found.passed is None:
            return None
        tag = self._tag or _enclosing_tag(op)
        code = self._faults.add(found.kind, f"in {tag}, {found.cause}" if tag else found.cause)
        return select(found.passed, self._code(0), self._code(code))

    def _code(self, number: int) -> ir.Value:
        return constant(number, self._code_type)

    def _merged(self, codes: Sequence[ir.Value | None]) -> ir.Value | None:
        distinct = dict.fromkeys(code for code in codes if code is not None)
        return reduce(lambda a, b: create("arith.maxui", [a, b], a.type), distinct) if distinct else None

    def _reported(self) -> ir.Value:
        return create("memref.load", [self._word], self._code_type)

    def _no_fault(self) -> ir.Value:
        return compare("eq", self._reported(), 0)

    def _report(self, code: ir.Value) -> None:
        if self._tag is None:  # LLVM turns this into a reduction, which it can vectorize
            create("memref.store", [self._merged([self._reported(), code]), self._word])
            return
        # Threads must not write back a 0 over each other's codes.
        with ir.InsertionPoint(_branch(compare("ne", code, 0), []).regions[0].blocks[0]):
            create("memref.store", [self._merged([self._reported(), code]), self._word])
            create("scf.yield")

    def _skip_after_fault(self, op: ir.Operation, code: ir.Value | None) -> list[ir.Value]:
        """For an access that no choice of operands makes harmless. Gives what stands for its results."""
        types = [result.type for result in op.results]
        branch = _branch(compare("eq", self._merged([self._reported(), code]), 0), types)
        for old, new in zip(op.results, branch.results, strict=True):
            old.replace_all_uses_with(new)
        with ir.InsertionPoint(branch.regions[0].blocks[0]):
            op.move_before(ir.Operation.create("scf.yield", operands=list(op.results)))
        with ir.InsertionPoint(branch.regions[1].blocks.append()):
            create("scf.yield", [constant(0, type_) for type_ in types])
        return list(branch.results)


def _branch(condition: ir.Value, results: list[ir.Type]) -> ir.Operation:
    branch = ir.Operation.create("scf.if", results, [condition], regions=2)
    branch.regions[0].blocks.append()
    return branch


def _surely_has_elements(memref: ir.Value) -> bool:
    """A dynamic size is given as a negative number."""
    return all(size > 0 for size in memref.type.shape)


def _enclosing_tag(op: ir.Operation) -> str | None:
    while op.name != "func.func" and TAG not in op.attributes:
        op = op.parent.operation
    return op.attributes[TAG].value if TAG in op.attributes else None
