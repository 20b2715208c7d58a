"""Writing the MLIR of one function: values, loops and branches, with common subexpressions shared."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

Integer = int | str
"""A number known now, or the name of an `i64` value."""
Condition = bool | str

_Remembered = TypeVar("_Remembered")
AS_WRITTEN = "vectorize = <disable = true>, interleave = <count = 1 : i32>, unroll = <disable = true>"
"""Hints that stop LLVM from unrolling or vectorizing a loop."""


class Value(NamedTuple):
    name: str
    element: str
    width: int = 0
    """Lanes; 0 for a scalar."""

    @property
    def type(self) -> str:
        return type_text(self.element, self.width)


def type_text(element: str, width: int) -> str:
    return f"vector<{width}x{element}>" if width else element


class Emitter:
    def __init__(self) -> None:
        self._constants: dict[str, str] = {}
        self._lines: list[str] = []
        self._scopes: list[dict[Hashable, Any]] = [{}]
        self._count = 0

    def text(self) -> str:
        return "\n".join([*(f"{name} = {op}" for op, name in self._constants.items()), *self._lines])

    def name(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def statement(self, text: str) -> None:
        self._lines.append(text)

    def remembered(self, key: Hashable, make: Callable[[], _Remembered]) -> _Remembered:
        """What `make` gave for this key in an enclosing scope, or else gives now."""
        for scope in reversed(self._scopes):
            if key in scope:
                return scope[key]
        made = self._scopes[-1][key] = make()
        return made

    def op(self, text: str) -> str:
        """The result of an op without side effects. A load counts as one until its scope ends."""
        for scope in reversed(self._scopes):
            if text in scope:
                return scope[text]
        name = self._scopes[-1][text] = self.name()
        self._lines.append(f"{name} = {text}")
        return name

    def constant(self, attribute: str) -> str:
        op = f"arith.constant {attribute}"
        if op not in self._constants:
            self._constants[op] = self.name()
        return self._constants[op]

    def vector_constant(self, values: Sequence[object], element: str) -> Value:
        listed = ", ".join(map(str, values)).lower()
        return Value(self.constant(f"dense<[{listed}]> : vector<{len(values)}x{element}>"), element, len(values))

    def mask(self, lanes: int, width: int) -> Value:
        return self.vector_constant([lane < lanes for lane in range(width)], "i1")

    def broadcast(self, value: Value, width: int) -> Value:
        if value.width == width:
            return value
        name = self.op(f"vector.broadcast {value.name} : {value.type} to {type_text(value.element, width)}")
        return Value(name, value.element, width)

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        name = self.op(f"llvm.shufflevector {first.name}, {second.name} {list(lanes)} : {first.type}")
        return Value(name, first.element, len(lanes))

    def convert(self, op: str, value: Value, element: str) -> Value:
        name = self.op(f"{op} {value.name} : {value.type} to {type_text(element, value.width)}")
        return Value(name, element, value.width)

    def integer(self, value: Integer) -> str:
        return self.constant(f"{value} : i64") if isinstance(value, int) else value

    def arithmetic(self, op: str, left: Integer, right: Integer, flags: str = "") -> str:
        return self.op(f"arith.{op} {self.integer(left)}, {self.integer(right)}{flags} : i64")

    def add(self, left: Integer, right: Integer) -> Integer:
        if isinstance(left, int) and isinstance(right, int):
            return left + right
        return right if left == 0 else left if right == 0 else self.arithmetic("addi", left, right, " overflow<nsw>")

    def scale(self, value: Integer, factor: int) -> Integer:
        if isinstance(value, int):
            return value * factor
        return value if factor == 1 else self.arithmetic("muli", value, factor, " overflow<nsw>") if factor else 0

    def divide(self, value: Integer, divisor: int, modulus: int = 0) -> Integer:
        """`value // divisor % modulus` of a value that is not negative. A modulus of 0 means none."""
        if isinstance(value, int):
            return value // divisor % modulus if modulus else value // divisor
        quotient = self.arithmetic("divui", value, divisor) if divisor > 1 else value
        return self.arithmetic("remui", quotient, modulus) if modulus else quotient

    def minimum(self, left: Integer, right: Integer) -> Integer:
        if isinstance(left, int) and isinstance(right, int):
            return min(left, right)
        return self.arithmetic("minsi", left, right)

    def all_equal(self, pairs: Sequence[tuple[Integer, int]]) -> Condition:
        if any(isinstance(value, int) and value != wanted for value, wanted in pairs):
            return False
        result: Condition = True
        for value, wanted in pairs:
            if isinstance(value, str):
                equal = self.arithmetic("cmpi eq,", value, wanted)
                result = equal if result is True else self.op(f"arith.andi {result}, {equal} : i1")
        return result

    @contextmanager
    def scope(self, opening: str = "", closing: str = "") -> Iterator[None]:
        self._lines.append(opening)
        self._scopes.append({})
        yield
        self._scopes.pop()
        self._lines.append(closing)

    def loop(
        self,
        start: Integer,
        end: Integer,
        step: int,
        carried: Sequence[Value],
        body: Callable[[Integer, list[Value]], list[Value]],
        hints: str,
    ) -> list[Value]:
        """`hints` are the fields of a loop annotation, which tells LLVM what to make of the loop."""
        if isinstance(start, int) and isinstance(end, int) and end - start <= step:
            return body(start, list(carried)) if end > start else list(carried)
        index, result = self.name(), self.name()
        inner = [value._replace(name=self.name()) for value in carried]
        header = f"scf.for {index} = {self.integer(start)} to {self.integer(end)} step {self.integer(step)}"
        if carried:
            arguments = ", ".join(f"{new.name} = {old.name}" for new, old in zip(inner, carried, strict=True))
            header = f"{result}:{len(carried)} = {header} iter_args({arguments}) -> ({_types(carried)})"
        annotation = hints and f" {{loop_annotation = #llvm.loop_annotation<{hints}>}}"
        with self.scope(f"{header} : i64 {{", "}" + annotation):
            self._yield(body(index, inner))
        return _results(result, carried)

    def branch(
        self, condition: Condition, then: Callable[[], list[Value]], otherwise: Callable[[], list[Value]]
    ) -> list[Value]:
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        result, header = self.name(), len(self._lines)
        with self.scope():
            values = then()
            self._yield(values)
        with self.scope("} else {", "}"):
            self._yield(otherwise())
        self._lines[header] = f"scf.if {condition} {{"
        if values:
            self._lines[header] = f"{result}:{len(values)} = scf.if {condition} -> ({_types(values)}) {{"
        return _results(result, values)

    @contextmanager
    def threads(self, count: int) -> Iterator[Integer]:
        """Run the block once for each thread number, in parallel."""
        if count == 1:
            yield 0
            return
        number, (start, end, step) = self.name(), map(self.integer, (0, count, 1))
        opening = (
            f"omp.parallel num_threads({self.constant(f'{count} : i32')} : i32) {{\nomp.wsloop nowait {{\n"
            f"omp.loop_nest ({number}) : i64 = ({start}) to ({end}) step ({step}) {{"
        )
        with self.scope(opening, "omp.yield\n}\n}\nomp.terminator\n}"):
            yield number

    def _yield(self, values: Sequence[Value]) -> None:
        if values:
            self.statement(f"scf.yield {', '.join(value.name for value in values)} : {_types(values)}")


def _types(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)


def _results(name: str, like: Sequence[Value]) -> list[Value]:
    return [value._replace(name=f"{name}#{number}") for number, value in enumerate(like)]
