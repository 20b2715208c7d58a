"""Seeded random linalg programs, each with arguments and the results that NumPy gives for them.

Every value is a small multiple of a power of two, and an op is kept only if its sums and products are exact in its
type. So every order of evaluation gives the same answer, and a kernel must equal NumPy exactly.
"""

import math
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.traced_program import BITS, Array, InexactError, Shape, Traced, TracedProgram, is_float, signless

_ELEMENTS = ("f32", "f32", "f32", "f32", "f64", "f16", "bf16", "i8", "i16", "i32", "i64", "ui8", "ui16", "ui32", "i1")
_SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 32, 33)
_MOST_ELEMENTS = 20_000
_MOST_RANK = 4
_LOOPS = "abcd"

_Function = Callable[..., Any]
_ARITHMETIC: dict[str, _Function] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_BITWISE: dict[str, _Function] = {"andi": np.bitwise_and, "ori": np.bitwise_or, "xori": np.bitwise_xor}
_UNARY: dict[str, _Function] = {"negf": np.negative, "abs": np.abs, "floor": np.floor, "ceil": np.ceil}


class RandomProgram(NamedTuple):
    text: str
    arguments: tuple[Array, ...]
    results: tuple[Array, ...]


def random_program(seed: int) -> RandomProgram:
    return _Generator(seed).generate()


def _combiners(element: str) -> dict[str, _Function]:
    """The associative arith ops of a type, with their NumPy functions."""
    if element == "i1":
        return _BITWISE
    if is_float(element):
        return {"addf": np.add, "maximumf": np.maximum, "minimumf": np.minimum}
    sign = "u" if element.startswith("u") else "s"
    return {"addi": np.add, f"max{sign}i": np.maximum, f"min{sign}i": np.minimum, **_BITWISE}


class _Generator:
    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.program = TracedProgram(np.random.default_rng(seed))
        self.values: list[Traced] = []
        self.initial_values: list[Traced] = []

    def generate(self) -> RandomProgram:
        random, program = self.random, self.program
        self.values.append(program.argument(self._shape(), random.choice(_ELEMENTS)))
        kinds = [self._binary, self._matmul, self._reduction] * 3 + [self._unary, self._cast, self._select] * 2
        kinds += [self._convolution, self._sibling, self._sibling, self._extremes, self._transpose, self._broadcast]
        kinds += [self._pad, self._slice, self._insert, self._concatenation, self._reshape]
        self._latest: tuple[Callable[[Traced], Traced | None], Traced] = (self._binary, self.values[0])
        count = random.randint(3, 10)
        while len(self.values) < count:
            kind, operand = random.choice(kinds), random.choice(self.values[-random.choice((1, 1, 3, 10)) :])
            try:
                value = kind(operand)
            except InexactError:
                continue
            if value is not None and value.array.size <= _MOST_ELEMENTS:
                self.values.append(value)
                self._latest = self._latest if kind == self._sibling else (kind, operand)
        results = [value for value in self.values[1:-1] if not program.is_used(value)][:3] + self.values[-1:]
        results += random.choices(self.values + self.initial_values + results, k=random.choice((0, 0, 1, 2)))
        random.shuffle(results)
        return RandomProgram(program.text(results), program.arguments, tuple(value.array for value in results))

    def _shape(self) -> Shape:
        rank = self.random.choice((1, 2, 2, 2, 3, 4))
        return tuple(self.random.choices(_SIZES[: 8 if rank > 2 else None], k=rank))

    def _operand(self, shape: Shape, element: str) -> Traced:
        """Mostly a value that exists already, which makes diamonds."""
        known = [value for value in self.values if (value.shape, value.element) == (shape, element)]
        if known and self.random.random() < 0.7:
            return self.random.choice(known)
        if math.prod(shape) <= 64 and self.random.random() < 0.3:
            return self.program.constant(shape, element)
        return self.program.argument(shape, element)

    def _initial(self, shape: Shape, element: str) -> Traced:
        """What an op accumulates into: a fill or any other value, which other ops may start from too."""
        known = [value for value in self.initial_values if (value.shape, value.element) == (shape, element)]
        if known and self.random.random() < 0.8:
            return self.random.choice(known)
        if self.random.random() < 0.3:
            self.initial_values.append(self._operand(shape, element))
        else:
            self.initial_values.append(self.program.fill(shape, element, self.random.choice((0, 0, 1))))
        return self.initial_values[-1]

    def _output(self, shape: Shape, element: str) -> Traced:
        """What an op overwrites."""
        return self._initial(shape, element) if self.random.random() < 0.2 else self.program.empty(shape, element)

    def _elementwise(self, inputs: Sequence[Traced], element: str, answer: Array, *body: str) -> Traced:
        loops = _LOOPS[: answer.ndim]
        maps = [loops[answer.ndim - len(value.shape) :] for value in inputs]
        return self.program.generic([*maps, loops], inputs, [self._output(answer.shape, element)], body, [answer])[0]

    def _sibling(self, x: Traced) -> Traced | None:
        """The latest kind of op again, on the same operand, as the heads of a network are."""
        kind, operand = self._latest
        return kind(operand)

    def _binary(self, x: Traced) -> Traced:
        y = self._operand(x.shape[self.random.choice((0, 0, 0, 1)) :], x.element)
        if x.element != "i1" and self.random.random() < 0.7:
            name, function = self.random.choice(list(_ARITHMETIC.items()))
            if y.shape == x.shape:
                return self.program.named(name, [x, y], self._output(x.shape, x.element), function(x.wide, y.wide))
            name += "f" if is_float(x.element) else "i"
        else:
            name, function = self.random.choice(list(_combiners(x.element).items()))
        return self._elementwise([x, y], x.element, function(x.wide, y.wide), f"arith.{name} %x0, %x1 : {x.scalar}")

    def _unary(self, x: Traced) -> Traced | None:
        if is_float(x.element):
            name, function = self.random.choice(list(_UNARY.items()))
            return self.program.named(name, [x], self._output(x.shape, x.element), function(x.wide))
        if x.element == "i1":
            return None
        divisor, op = self.random.choice((2, 3, 7)), "divui" if x.element.startswith("u") else "floordivsi"
        body = f"arith.constant {divisor} : {x.scalar}", f"arith.{op} %x0, %t0 : {x.scalar}"
        return self._elementwise([x], x.element, x.wide // divisor, *body)

    def _select(self, x: Traced) -> Traced | None:
        y = self._operand(x.shape, x.element)
        if x.element == "i1":
            element = self.random.choice(_ELEMENTS)
            a, b = self._operand(x.shape, element), self._operand(x.shape[1:], element)
            select = f"arith.select %x0, %x1, %x2 : {a.scalar}"
            return self._elementwise([x, a, b], element, np.where(x.array, a.wide, b.wide), select)
        less = "cmpf olt" if is_float(x.element) else "cmpi ult" if x.element.startswith("u") else "cmpi slt"
        return self._elementwise([x, y], "i1", x.wide < y.wide, f"arith.{less}, %x0, %x1 : {x.scalar}")

    def _cast(self, x: Traced) -> Traced | None:
        element, answer = self.random.choice(_ELEMENTS[:-1]), x.wide
        source, target = (
            "u" if each.startswith(("u", "i1")) and each != "i16" else "s" for each in (x.element, element)
        )
        if is_float(x.element) != is_float(element):
            op = f"{source}itofp" if is_float(element) else f"fpto{target}i"
            answer = np.trunc(answer.astype(np.float64))
        elif BITS[element] == BITS[x.element]:
            return None
        elif BITS[element] < BITS[x.element]:
            op = "truncf" if is_float(element) else "trunci"
        else:
            op = "extf" if is_float(element) else f"ext{source}i"
        return self._elementwise([x], element, answer, f"arith.{op} %x0 : {x.scalar} to {signless(element)}")

    def _accumulator(self, element: str) -> str:
        return self.random.choice((element, {"f16": "f32", "bf16": "f32", "i8": "i32"}.get(element, element)))

    def _product(self, name: str, x: Traced, y: Traced, product: _Function, attributes: str = "") -> Traced:
        total = product(x.wide, y.wide)
        start = self._initial(total.shape, self._accumulator(x.element))
        self.program.require_exact_sum(start, product(np.abs(x.wide), np.abs(y.wide)), x.step * y.step)
        return self.program.named(name, [x, y], start, start.wide + total, attributes)

    def _matmul(self, x: Traced) -> Traced | None:
        if x.element == "i1" or len(x.shape) not in (2, 3):
            return None
        columns = self.random.choice((x.shape[-1], x.shape[-1], x.shape[-2], self.random.choice(_SIZES)))
        y = self._operand((*x.shape[:-2], x.shape[-1], columns), x.element)
        return self._product("matmul" if len(x.shape) == 2 else "batch_matmul", x, y, np.matmul)

    def _convolution(self, x: Traced) -> Traced | None:
        if x.element == "i1" or len(x.shape) not in (2, 4):
            return None
        if len(x.shape) == 2:
            x = self.program.reshape(x, (1, 1, *x.shape))
        window = tuple(self.random.randint(1, min(3, size)) for size in x.shape[2:])
        stride, filters = self.random.choice((1, 1, 2)), self.random.choice(_SIZES[:9])

        def convolve(image: Array, weights: Array) -> Array:
            windows = sliding_window_view(image, window, (2, 3))[:, :, ::stride, ::stride]
            return np.einsum("nchwij,fcij->nfhw", windows, weights)

        weights = self._operand((filters, x.shape[1], *window), x.element)
        return self._product(
            "conv_2d_nchw_fchw", x, weights, convolve, f"{{strides = dense<{stride}> : tensor<2xi64>}}"
        )

    def _reduction(self, x: Traced, count: int = 1) -> Traced | None:
        if not x.shape:
            return None
        loops = _LOOPS[: len(x.shape)]
        axes = tuple(self.random.sample(range(len(loops)), self.random.choice((1, 1, len(loops)))))
        kept = "".join(loop for axis, loop in enumerate(loops) if axis not in axes)
        starts, body, answers = [], [], []
        for number in range(count):
            combiners = list(_combiners(x.element).items())
            name, function = self.random.choice(combiners + combiners[:1] * 2)
            total = np.asarray(function.reduce(x.wide, axes))  # type: ignore[attr-defined]
            starts.append(self._initial(total.shape, x.element))
            if name == "addf":
                self.program.require_exact_sum(starts[-1], np.abs(x.wide).sum(axes), x.step)
            body.append(f"arith.{name} %x{number + 1}, %x0 : {x.scalar}")
            answers.append(function(starts[-1].wide, total))
        *others, last = self.program.generic([loops, *[kept] * count], [x], starts, body, answers)
        self.values += others
        return last

    def _extremes(self, x: Traced) -> Traced | None:
        """One op with two results."""
        return self._reduction(x, 2)

    def _transpose(self, x: Traced) -> Traced | None:
        if len(x.shape) < 2:
            return None
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        answer = x.wide.transpose(order)
        return self.program.moved(
            "transpose", x, self._output(answer.shape, x.element), answer, f"permutation = {order}"
        )

    def _broadcast(self, x: Traced) -> Traced | None:
        if len(x.shape) == _MOST_RANK:
            return None
        axis = self.random.randint(0, len(x.shape))
        answer = np.repeat(np.expand_dims(x.wide, axis), self.random.choice(_SIZES[:9]), axis)
        return self.program.moved(
            "broadcast", x, self._output(answer.shape, x.element), answer, f"dimensions = [{axis}]"
        )

    def _pad(self, x: Traced) -> Traced | None:
        margins = [(self.random.randint(0, 2), self.random.randint(0, 2)) for _ in x.shape]
        return self.program.pad(x, margins, self.random.randint(0, 1)) if x.shape else None

    def _window(self, shape: Shape) -> tuple[slice, ...]:
        starts = [self.random.randint(0, size // 2) for size in shape]
        steps = self.random.choices((1, 1, 2), k=len(shape))
        stops = [
            self.random.choice((size, self.random.randint(at + 1, size)))
            for at, size in zip(starts, shape, strict=True)
        ]
        return tuple(map(slice, starts, stops, steps))

    def _slice(self, x: Traced) -> Traced | None:
        return self.program.extract(x, self._window(x.shape)) if x.shape else None

    def _insert(self, x: Traced) -> Traced | None:
        if not x.shape:
            return None
        window = self._window(x.shape)
        part = self._operand(x.array[window].shape, x.element)
        if self.random.random() < 0.5:
            part = self._binary(self.program.extract(x, window))
        return self.program.insert(part, x, window)

    def _concatenation(self, x: Traced) -> Traced | None:
        if not x.shape:
            return None
        parts = [x, *(self._operand(x.shape, x.element) for _ in range(self.random.randint(1, 2)))]
        return self.program.concatenate(parts, self.random.randrange(len(x.shape)))

    def _reshape(self, x: Traced) -> Traced | None:
        size = x.array.size
        rows = self.random.choice([divisor for divisor in range(1, min(size, 64) + 1) if size % divisor == 0])
        return self.program.reshape(x, self.random.choice(((size,), (rows, size // rows)))) if x.shape else None
