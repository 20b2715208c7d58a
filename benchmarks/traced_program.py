"""Writing a linalg program of mixed types, while NumPy keeps the value of each of its tensors."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from mlir_rl.runtime.dtypes import DTYPES, dtype_of

Array = NDArray[Any]
Shape = tuple[int, ...]

BITS = {element: int(element.lstrip("bfisu")) for element in DTYPES if element != "index"}


class InexactError(Exception):
    """An op would round, so that its result could depend on the schedule."""


def is_float(element: str) -> bool:
    return "f" in element


def signless(element: str) -> str:
    return element.removeprefix("u")


def _type(shape: Shape, element: str) -> str:
    return f"tensor<{'x'.join([*map(str, shape), element])}>"


class Traced(NamedTuple):
    name: str
    element: str
    """An unsigned type says how ops read the value. In the text it is signless."""
    array: Array

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def scalar(self) -> str:
        return signless(self.element)

    @property
    def type(self) -> str:
        return _type(self.shape, self.scalar)

    @property
    def wide(self) -> Array:
        return self.array.astype(np.float64 if is_float(self.element) else np.int64)

    @property
    def step(self) -> float:
        """The largest power of two, up to 1, that divides every element."""
        step, wide = 1.0, self.wide
        while np.any(wide % step):
            step /= 2
        return step


class TracedProgram:
    def __init__(self, random: np.random.Generator) -> None:
        self._random = random
        self._arguments: list[Traced] = []
        self._lines: list[str] = []
        self._empties: dict[tuple[Shape, str], Traced] = {}

    @property
    def arguments(self) -> tuple[Array, ...]:
        return tuple(value.array for value in self._arguments)

    def text(self, results: Sequence[Traced]) -> str:
        names = [self._bitcast(value, value.scalar, value.element) for value in results]
        arguments = ", ".join(f"{value.name}: {_type(value.shape, value.element)}" for value in self._arguments)
        types = ", ".join(_type(value.shape, value.element) for value in results)
        body = "".join(f"  {line}\n" for line in [*self._lines, f"return {', '.join(names)} : {types}"])
        return f"func.func @main({arguments}) -> ({types}) {{\n{body}}}\n"

    def is_used(self, value: Traced) -> bool:
        return len(re.findall(rf"{value.name}\b", "\n".join(self._lines))) > 1

    def require_exact_sum(self, start: Traced, magnitudes: Array, step: float) -> None:
        """`magnitudes` are the sums of the terms' absolute values, and `step` divides every term."""
        if is_float(start.element):
            steps = np.max(magnitudes + np.abs(start.wide)) / min(step, start.step)
            if steps > 2 ** (ml_dtypes.finfo(start.array.dtype).nmant + 1):  # type: ignore[no-untyped-call]
                raise InexactError

    def argument(self, shape: Shape, element: str) -> Traced:
        value = Traced(f"%arg{len(self._arguments)}", element, self._drawn(shape, element))
        self._arguments.append(value)
        return value._replace(name=self._bitcast(value, element, value.scalar))

    def constant(self, shape: Shape, element: str) -> Traced:
        value = Traced("", element, self._drawn(shape, element))
        return self._define(f"arith.constant dense<{value.wide.tolist()}> : $T", element, value.wide)

    def empty(self, shape: Shape, element: str) -> Traced:
        """One for each type, as after common subexpression elimination."""
        if (shape, element) not in self._empties:
            self._empties[shape, element] = self._define("tensor.empty() : $T", element, np.zeros(shape))
        return self._empties[shape, element]

    def fill(self, shape: Shape, element: str, number: int) -> Traced:
        operands = f"ins({self._scalar(number, element)}) outs({_typed([self.empty(shape, element)])})"
        return self._define(f"linalg.fill {operands} -> $T", element, np.full(shape, number))

    def named(self, op: str, inputs: Sequence[Traced], output: Traced, answer: Array, attributes: str = "") -> Traced:
        line = f"linalg.{op} {attributes} ins({_typed(inputs)}) outs({_typed([output])}) -> $T"
        return self._define(line, output.element, answer)

    def moved(self, op: str, source: Traced, output: Traced, answer: Array, axes: str) -> Traced:
        return self._define(
            f"linalg.{op} ins({_typed([source])}) outs({_typed([output])}) {axes}", output.element, answer
        )

    def generic(
        self,
        subscripts: Sequence[str],
        inputs: Sequence[Traced],
        outputs: Sequence[Traced],
        body: Sequence[str],
        answers: Sequence[Array],
    ) -> list[Traced]:
        """`body` is ops on `%x0`, `%x1`, ..., which define `%t0`, `%t1`, ... The last of them are the results."""
        names = [f"%v{len(self._lines)}_{number}" for number in range(len(outputs))]
        results = [
            Traced(name, output.element, _narrowed(answer, output.element))
            for name, output, answer in zip(names, outputs, answers, strict=True)
        ]
        loops = sorted(set("".join(subscripts)))
        maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(each)})>" for each in subscripts)
        kinds = ", ".join('"parallel"' if loop in subscripts[-1] else '"reduction"' for loop in loops)
        yielded = ", ".join(f"%t{number}" for number in range(len(body) - len(outputs), len(body)))
        lines = [
            f"{', '.join(names)} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}",
            f"    ins({_typed(inputs)}) outs({_typed(outputs)}) {{",
            f"^bb0({', '.join(f'%x{n}: {value.scalar}' for n, value in enumerate([*inputs, *outputs]))}):",
            *(f"  %t{number} = {op}" for number, op in enumerate(body)),
            f"  linalg.yield {yielded} : {', '.join(output.scalar for output in outputs)}",
            f"}} -> ({', '.join(output.type for output in outputs)})",
        ]
        self._lines.append("\n  ".join(lines))
        return results

    def pad(self, value: Traced, margins: Sequence[tuple[int, int]], number: int) -> Traced:
        low, high = map(list, zip(*margins, strict=True))
        indices = ", ".join(f"%i{axis}: index" for axis in range(len(margins)))
        region = f"{{ ^bb0({indices}): tensor.yield {self._scalar(number, value.element)} }}"
        line = f"tensor.pad {value.name} low{low} high{high} {region} : {value.type} to $T"
        return self._define(line, value.element, np.pad(value.wide, margins, constant_values=number))

    def extract(self, value: Traced, window: tuple[slice, ...]) -> Traced:
        line = f"tensor.extract_slice {value.name}{_slice_text(window)} : {value.type} to $T"
        return self._define(line, value.element, value.wide[window])

    def insert(self, part: Traced, whole: Traced, window: tuple[slice, ...]) -> Traced:
        answer = whole.wide
        answer[window] = part.wide
        line = f"tensor.insert_slice {part.name} into {whole.name}{_slice_text(window)} : {part.type} into $T"
        return self._define(line, whole.element, answer)

    def concatenate(self, parts: Sequence[Traced], axis: int) -> Traced:
        names, types = _typed(parts).split(" : ")
        answer = np.concatenate([part.wide for part in parts], axis)
        return self._define(f"tensor.concat dim({axis}) {names} : ({types}) -> $T", parts[0].element, answer)

    def reshape(self, value: Traced, shape: Shape) -> Traced:
        if len(value.shape) > 1:
            line = f"tensor.collapse_shape {value.name} [{list(range(len(value.shape)))}] : {value.type} into $T"
            value = self._define(line, value.element, value.wide.ravel())
        if len(shape) == 1:
            return value
        line = f"tensor.expand_shape {value.name} [{list(range(len(shape)))}] output_shape {list(shape)}"
        return self._define(f"{line} : {value.type} into $T", value.element, value.wide.reshape(shape))

    def _drawn(self, shape: Shape, element: str) -> Array:
        if is_float(element):
            return _narrowed(self._random.integers(-4, 5, shape) / self._random.choice((1, 2)), element)
        # Bytes take every value, so that their top bit is set. Wider integers stay within reach of a float.
        most = 2 if element == "i1" else 128
        return _narrowed(self._random.integers(-most, most, shape), element)

    def _scalar(self, number: int, element: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(
            f"{name} = arith.constant {float(number) if is_float(element) else number} : {signless(element)}"
        )
        return f"{name} : {signless(element)}"

    def _bitcast(self, value: Traced, source: str, target: str) -> str:
        if source == target:
            return value.name
        line = f"tensor.bitcast {value.name} : {_type(value.shape, source)} to {_type(value.shape, target)}"
        return self._define(line, value.element, value.wide).name

    def _define(self, op: str, element: str, answer: Array) -> Traced:
        """`$T` in `op` stands for the type of its result."""
        value = Traced(f"%v{len(self._lines)}", element, _narrowed(answer, element))
        self._lines.append(f"{value.name} = {op.replace('$T', value.type)}")
        return value


def _narrowed(answer: Array, element: str) -> Array:
    """Integers wrap. A float must keep its value."""
    answer = np.asarray(answer)
    with np.errstate(all="ignore"):
        narrow = (answer % 2 if element == "i1" else answer).astype(dtype_of(element), order="C")
    if answer.dtype.kind == "f" and (np.any(narrow.astype(np.float64) != answer) or np.any(np.abs(answer) > 2**24)):
        raise InexactError
    return np.asarray(narrow)


def _typed(values: Sequence[Traced]) -> str:
    return f"{', '.join(value.name for value in values)} : {', '.join(value.type for value in values)}"


def _slice_text(window: tuple[slice, ...]) -> str:
    sizes = [len(range(each.start, each.stop, each.step)) for each in window]
    return f"{[each.start for each in window]} {sizes} {[each.step for each in window]}"
