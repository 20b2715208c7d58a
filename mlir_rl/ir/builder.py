"""Writing linalg programs the way that frameworks export them: on tensors, with a fill before each reduction."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlir_rl.ir.screening import Generated

Shape = tuple[int, ...]
_NEGATIVE_INFINITY = {"f32": "0xFF800000", "f64": "0xFFF0000000000000"}


class TensorValue(NamedTuple):
    name: str
    shape: Shape
    element: str
    kind: str = "tensor"

    @property
    def type(self) -> str:
        return f"{self.kind}<{'x'.join([*map(str, self.shape), self.element])}>"


class Builder:
    def __init__(self, element: str = "f32", kind: str = "tensor", has_weights: bool = False) -> None:
        """`kind` is `tensor` or `memref`. Without `has_weights`, parameters are arguments.

        An unsigned `element` is the type of the arguments and results, and the ops between them are signless.
        """
        self._declared, self.element = element, element.removeprefix("u")
        self._kind, self._has_weights = kind, has_weights
        self._arguments: list[TensorValue] = []
        self._lines: list[str] = []

    @property
    def suffix(self) -> str:
        """The last letter of arith's ops on the element type."""
        return "f" if "f" in self.element else "i"

    def argument(self, *shape: int) -> TensorValue:
        self._arguments.append(TensorValue(f"%arg{len(self._arguments)}", shape, self._declared, self._kind))
        return self._bitcast(self._arguments[-1], self.element)

    def parameter(self, *shape: int) -> TensorValue:
        return self.define(shape, "bufferization.alloc_tensor() : $T") if self._has_weights else self.argument(*shape)

    def text(self, *results: TensorValue) -> str:
        results = tuple(self._bitcast(value, self._declared) for value in results)
        arguments = ", ".join(f"{value.name}: {value.type}" for value in self._arguments)
        lines = [*self._lines, f"return {_typed(results)}" if results else "return"]
        body = "".join(f"  {line}\n" for line in lines)
        return Generated(
            f"func.func @main({arguments}) -> ({', '.join(value.type for value in results)}) {{\n{body}}}\n"
        )

    def define(self, shape: Shape, op: str) -> TensorValue:
        """Append an op with one result. `$T` in it stands for that result's type."""
        value = TensorValue(f"%{len(self._lines)}", shape, self.element)
        self._lines.append(f"{value.name} = {op.replace('$T', value.type)}")
        return value

    def constant(self, number: float) -> str:
        return self.define((), f"arith.constant {self._literal(number)} : {self.element}").name

    def splat(self, shape: Shape, number: float) -> TensorValue:
        return self.define(shape, f"arith.constant dense<{self._literal(number)}> : $T")

    def padded(self, value: TensorValue, margins: Shape, number: float = 0.0) -> TensorValue:
        """With a margin at both ends of each axis."""
        if not any(margins):
            return value
        shape = tuple(size + 2 * margin for size, margin in zip(value.shape, margins, strict=True))
        indices = ", ".join(f"%i{axis}: index" for axis in range(len(shape)))
        region = f"{{ ^bb0({indices}): tensor.yield {self.constant(number)} : {self.element} }}"
        sides = f"low{list(margins)} high{list(margins)}"
        return self.define(shape, f"tensor.pad {value.name} {sides} {region} : {value.type} to $T")

    def reshaped(self, value: TensorValue, *shape: int) -> TensorValue:
        flat = (math.prod(shape),)
        if len(value.shape) > 1:
            value = self.define(
                flat, f"tensor.collapse_shape {value.name} [{_axes(value.shape)}] : {value.type} into $T"
            )
        if shape == flat:
            return value
        sizes = f"output_shape {list(shape)}"
        return self.define(shape, f"tensor.expand_shape {value.name} [{_axes(shape)}] {sizes} : {value.type} into $T")

    def empty(self, shape: Shape) -> TensorValue:
        return self.define(shape, "tensor.empty() : $T")

    def filled(self, shape: Shape, number: float = 0.0) -> TensorValue:
        return self.fill(self.empty(shape), number)

    def fill(self, output: TensorValue, number: float = 0.0) -> TensorValue:
        return self._writing(
            output, f"linalg.fill ins({self.constant(number)} : {self.element}) outs({_typed([output])})"
        )

    def named(self, op: str, inputs: Sequence[TensorValue], output: TensorValue, attributes: str = "") -> TensorValue:
        return self._writing(output, f"linalg.{op} {attributes}ins({_typed(inputs)}) outs({_typed([output])})")

    def generic(
        self, subscripts: str, inputs: Sequence[TensorValue], output: TensorValue, body: Sequence[str]
    ) -> TensorValue:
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
            "}",
        ]
        return self._writing(output, "\n  ".join(lines))

    def product(self, subscripts: str, inputs: Sequence[TensorValue], start: TensorValue) -> TensorValue:
        """The product of `inputs`, summed over the loops that the output lacks, and added to `start`."""
        suffix, body, term = self.suffix, [], "%a"
        for name in letters(len(inputs))[1:]:
            body.append(f"arith.mul{suffix} {term}, %{name}")
            term = f"%t{len(body) - 1}"
        return self.generic(subscripts, inputs, start, [*body, f"arith.add{suffix} %out, {term}"])

    def map(self, inputs: Sequence[TensorValue], *body: str) -> TensorValue:
        """An elementwise op on inputs of one shape."""
        axes = letters(len(inputs[0].shape))
        return self.generic(f"{','.join([axes] * len(inputs))}->{axes}", inputs, self.empty(inputs[0].shape), body)

    def _bitcast(self, value: TensorValue, element: str) -> TensorValue:
        if self._declared == self.element:
            return value
        type_ = value._replace(element=element).type
        return self.define(value.shape, f"tensor.bitcast {value.name} : {value.type} to {type_}")._replace(
            element=element
        )

    def _literal(self, number: float) -> str:
        if number == -math.inf:
            return _NEGATIVE_INFINITY[self.element]
        return f"{number:.17e}" if self.suffix == "f" else str(int(number))

    def _writing(self, output: TensorValue, op: str) -> TensorValue:
        if output.kind == "tensor":
            return self.define(output.shape, f"{op} -> $T")
        self._lines.append(op)
        return output


def letters(count: int) -> str:
    return "".join(chr(ord("a") + number) for number in range(count))


def _axes(shape: Shape) -> list[int]:
    return list(range(len(shape)))


def _typed(values: Sequence[TensorValue]) -> str:
    return f"{', '.join(value.name for value in values)} : {', '.join(value.type for value in values)}"
