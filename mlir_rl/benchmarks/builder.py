"""Writing linalg programs the way that frameworks export them: on tensors, with a fill before each reduction."""

from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
_NEGATIVE_INFINITY = {"f32": "0xFF800000", "f64": "0xFFF0000000000000"}


class Value(NamedTuple):
    name: str
    shape: Shape
    element: str

    @property
    def type(self) -> str:
        return f"tensor<{'x'.join([*map(str, self.shape), self.element])}>"


class Builder:
    def __init__(self, element: str = "f32") -> None:
        self.element = element
        self._arguments: list[Value] = []
        self._lines: list[str] = []

    def argument(self, *shape: int) -> Value:
        self._arguments.append(Value(f"%arg{len(self._arguments)}", shape, self.element))
        return self._arguments[-1]

    def text(self, *results: Value) -> str:
        arguments = ", ".join(f"{value.name}: {value.type}" for value in self._arguments)
        lines = [*self._lines, f"return {_typed(results)}"]
        body = "".join(f"  {line}\n" for line in lines)
        return f"func.func @main({arguments}) -> ({', '.join(value.type for value in results)}) {{\n{body}}}\n"

    def define(self, shape: Shape, op: str) -> Value:
        """Append an op with one result. `$T` in it stands for that result's type."""
        value = Value(f"%{len(self._lines)}", shape, self.element)
        self._lines.append(f"{value.name} = {op.replace('$T', value.type)}")
        return value

    def constant(self, number: float) -> str:
        literal = _NEGATIVE_INFINITY[self.element] if number == -float("inf") else f"{number:.17e}"
        return self.define((), f"arith.constant {literal} : {self.element}").name

    def empty(self, shape: Shape) -> Value:
        return self.define(shape, "tensor.empty() : $T")

    def filled(self, shape: Shape, number: float = 0.0) -> Value:
        scalar, empty = self.constant(number), self.empty(shape)
        return self.define(shape, f"linalg.fill ins({scalar} : {self.element}) outs({_typed([empty])}) -> $T")

    def named(self, op: str, inputs: Sequence[Value], output: Value, attributes: str = "") -> Value:
        return self.define(
            output.shape, f"linalg.{op} {attributes}ins({_typed(inputs)}) outs({_typed([output])}) -> $T"
        )

    def generic(self, subscripts: str, inputs: Sequence[Value], output: Value, body: Sequence[str]) -> Value:
        """`subscripts` are as in einsum. `body` is ops on `%a`, `%b`, ... and `%out`; each defines `%t0`, `%t1`, ...

        An op without a type gets the element type, and the last one is the result.
        """
        operands, result = subscripts.split("->")
        terms = [*(operands.split(",") if inputs else []), result]
        loops = list(dict.fromkeys(result + operands.replace(",", "")))
        dims = {letter: f"d{number}" for number, letter in enumerate(loops)}
        maps = ", ".join(
            f"affine_map<({', '.join(dims.values())}) -> ({', '.join(map(dims.__getitem__, t))})>" for t in terms
        )
        kinds = ", ".join('"parallel"' if letter in result else '"reduction"' for letter in loops)
        names = [*(f"%{chr(ord('a') + number)}" for number in range(len(inputs))), "%out"]
        typed = [op if " : " in op else f"{op} : {self.element}" for op in body]
        lines = [
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}",
            f"    {f'ins({_typed(inputs)}) ' if inputs else ''}outs({_typed([output])}) {{",
            f"^bb0({', '.join(f'{name}: {self.element}' for name in names)}):",
            *(f"  %t{number} = {op}" for number, op in enumerate(typed)),
            f"  linalg.yield {f'%t{len(body) - 1}' if body else '%a'} : {self.element}",
            "} -> $T",
        ]
        return self.define(output.shape, "\n  ".join(lines))

    def map(self, inputs: Sequence[Value], *body: str) -> Value:
        """An elementwise op on inputs of one shape."""
        axes = letters(len(inputs[0].shape))
        return self.generic(f"{','.join([axes] * len(inputs))}->{axes}", inputs, self.empty(inputs[0].shape), body)


def letters(count: int) -> str:
    return "".join(chr(ord("a") + number) for number in range(count))


def _typed(values: Sequence[Value]) -> str:
    return f"{', '.join(value.name for value in values)} : {', '.join(value.type for value in values)}"
