"""mini_jit's description of a tensor operation by its loops and their strides."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mlir_rl.benchmarks.primitives.kernels import check_whole
from mlir_rl.benchmarks.primitives.unary import BODIES
from mlir_rl.errors import ProgramError
from mlir_rl.ir.builder import Builder, Shape, TensorValue
from mlir_rl.ir.compute import MAX_LOOPS
from mlir_rl.ir.program import Program
from mlir_rl.schedule.schedule import Plan, Schedule

_ORIGIN = "tensor operation"
_CONTRACTIONS = ("gemm", "brgemm")
_BINARY = {"add": "addf", "sub": "subf", "mul": "mulf", "div": "divf", "min": "minimumf", "max": "maximumf"}
_TOUCHES = ("none", "zero", *BODIES)
_REGISTER_TILE = (32, 4)


class Dimension(NamedTuple):
    kind: str
    """`c`, `m`, `n` or `k`"""
    execution: str
    """`seq`, `shared` or `prim`"""
    size: int
    stride_in0: int
    stride_in1: int
    stride_out: int


class _Layout(NamedTuple):
    """An operand as an array, and the part of that which the loops reach."""

    loops: list[int]
    shape: Shape
    used: Shape

    @property
    def subscripts(self) -> str:
        return "".join(chr(ord("a") + loop) for loop in self.loops)

    @property
    def window(self) -> str:
        sizes = [*self.used, *[1] * (len(self.shape) - len(self.used))]
        return f"{[0] * len(sizes)} {sizes} {[1] * len(sizes)}"


@dataclass(frozen=True)
class TensorOperation:
    """`out = last_touch(main(in0, in1, first_touch(out)))`, over loops that are listed from the outermost in.

    The kernel takes `in0`, then `in1` unless `main` is `identity`, then `out` if its old values matter. Each is an
    array with an axis for each loop that indexes it, by falling stride; gaps that the strides leave are part of it.
    """

    dimensions: Sequence[Dimension]
    main: str = "gemm"
    first_touch: str = "none"
    last_touch: str = "none"

    def __post_init__(self) -> None:
        _check_choice("main", self.main, (*_CONTRACTIONS, "identity", *_BINARY))
        _check_choice("first_touch", self.first_touch, _TOUCHES)
        _check_choice("last_touch", self.last_touch, _TOUCHES)
        if not 0 < len(self.dimensions) <= MAX_LOOPS:
            raise ProgramError(f"{_ORIGIN}: it needs 1 to {MAX_LOOPS} dimensions, not {len(self.dimensions)}")
        for number, (kind, execution, size, in0, in1, out) in enumerate(self.dimensions):
            where = f"{_ORIGIN}, dimension {number}"
            _check_choice(f"dimension {number}'s kind", kind, "cmnk" if self.main in _CONTRACTIONS else "cmn")
            _check_choice(f"dimension {number}'s execution", execution, ("seq", "shared", "prim"))
            check_whole(where, 1, size=size)
            check_whole(where, 0, stride_in0=in0, stride_in1=in1, stride_out=out)
            if size > 1 and ((kind == "k") == bool(out) or not (out or in0 or in1)):
                raise ProgramError(f"{where}: a k loop must index an input and not out, and any other must index out")
            if kind == "k" and execution == "shared":
                raise ProgramError(f"{where}: threads would race on a shared k loop")

    @cached_property
    def program(self) -> Program:
        build, (*layouts, layout) = Builder(), map(self._layout, ("in0", "in1", "out"))
        layouts = layouts[: 1 if self.main == "identity" else 2]
        inputs = [_used_part(build, build.argument(*each.shape), each) for each in layouts]
        subscripts = f"{','.join(each.subscripts for each in layouts)}->{layout.subscripts}"
        accumulates = self.main in _CONTRACTIONS and self.first_touch != "zero"
        old = build.argument(*layout.shape) if accumulates or layout.shape != layout.used else None
        if self.main in _CONTRACTIONS:
            start = _used_part(build, old, layout) if old else build.empty(layout.used)
            result = build.product(subscripts, inputs, _touched(build, start, self.first_touch))
        else:
            body = [f"arith.{_BINARY[self.main]} %a, %b"] if self.main in _BINARY else []
            result = build.generic(subscripts, inputs, build.empty(layout.used), body)
        result = _touched(build, result, self.last_touch)
        if old and layout.shape != layout.used:
            insertion = f"tensor.insert_slice {result.name} into {old.name}{layout.window} : {result.type} into $T"
            result = build.define(layout.shape, insertion)
        return Program.from_text(build.text(result), name=self.main)

    @cached_property
    def schedule(self) -> Schedule:
        """Touches are fused, `shared` loops run in parallel around the `seq` ones, and `prim` ones are vectorized."""
        if self.last_touch == "zero":  # nothing else is left to compute
            return Schedule()
        *producers, tag = self.program.operations
        outputs = self._layout("out").loops
        loops = dict.fromkeys([*outputs, *self._layout("in0").loops, *self._layout("in1").loops])
        names = {loop: f"d{number}" for number, loop in enumerate(loops)}
        by_type = {
            execution: [loop for loop in sorted(loops) if self.dimensions[loop][1] == execution]
            for execution in ("shared", "seq", "prim")
        }
        steps = [f"fuse({producer})" for producer in reversed(producers)]
        if by_type["shared"]:
            steps.append(f"parallelize({', '.join(f'{names[loop]}=1' for loop in by_type['shared'])})")
        steps += [f"tile({names[loop]}=1)" for loop in by_type["seq"]]
        if inner := [names[loop] for loop in reversed(outputs) if loop in by_type["prim"]]:
            steps.append(f"vectorize({', '.join(map('{}={}'.format, inner, _REGISTER_TILE))})")
        return Plan.of(self.program, Schedule.parse(f"{tag}: {' '.join(steps)}")).schedule

    def _layout(self, operand: str) -> _Layout:
        dimensions = [Dimension(*each) for each in self.dimensions]
        strides = {n: getattr(each, f"stride_{operand}") for n, each in enumerate(dimensions) if each.size > 1}
        loops = sorted(filter(strides.__getitem__, strides), key=strides.__getitem__, reverse=True)
        used = tuple(int(dimensions[loop].size) for loop in loops)
        steps = [int(strides[loop]) for loop in loops]
        shape = list(used[:1])
        for number in range(1, len(loops)):
            room, rest = divmod(steps[number - 1], steps[number])
            if rest or room < used[number]:
                pair = f"dimensions {loops[number - 1]} and {loops[number]}"
                raise ProgramError(f"{_ORIGIN}: in {operand}, {pair} overlap, or one stride does not divide the other")
            shape.append(room)
        return _Layout(loops, (*shape, *(step for step in steps[-1:] if step > 1)), used)


def _check_choice(what: str, value: str, choices: Sequence[str]) -> None:
    if value not in tuple(choices):
        raise ProgramError(f"{_ORIGIN}: {what} must be one of {', '.join(choices)}, not {value!r}")


def _used_part(build: Builder, value: TensorValue, layout: _Layout) -> TensorValue:
    if layout.shape == layout.used:
        return value
    return build.define(layout.used, f"tensor.extract_slice {value.name}{layout.window} : {value.type} to $T")


def _touched(build: Builder, value: TensorValue, touch: str) -> TensorValue:
    if touch == "none":
        return value
    return build.filled(value.shape) if touch == "zero" else build.map([value], *BODIES[touch](build))
