"""Running a whole program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlir_rl.ir.program import Program
from mlir_rl.reference import control, floats, generic, integers, tensors
from mlir_rl.reference.frame import Frame, Rule
from mlir_rl.reference.interval import Array, Interval
from mlir_rl.reference.nodes import Function, Node, NoRuleError, read_function
from mlir_rl.reference.probes import Influence, Probes
from mlir_rl.runtime.signature import Buffer

_MOST_STEPS, _LEAST_WORK_IN_A_STEP = 500_000, 1000
"""A step of the interpreter takes some microseconds, however few elements it works on."""


def _on_operands(rule: Callable[..., Any]) -> Rule:
    return lambda _, __, *operands: rule(*operands)


def _with_type(rule: Callable[..., Any]) -> Rule:
    return lambda _, node, operand: rule(node.types[0].dtype, operand)


def _with_predicate(rule: Callable[..., Any]) -> Rule:
    return lambda _, node, *operands: rule(_predicate(node), *operands)


def _predicate(node: Node) -> int:
    """The index dialect spells out what `arith` numbers."""
    if "predicate" in node.attributes:
        return node.attributes["predicate"]
    names = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
    return names.index(node.attributes["pred"].split()[-1].rstrip(">"))


RULES: dict[str, Rule] = {
    **{name: _on_operands(rule) for name, rule in (floats.RULES | integers.RULES).items()},
    **{name: _with_type(rule) for name, rule in integers.CONVERSIONS.items()},
    "arith.cmpf": _with_predicate(floats.compare),
    "arith.cmpi": _with_predicate(integers.compare),
    "func.call": lambda _, node, *__: [Interval(np.zeros((), each.dtype)) for each in node.types],  # a timer
    **tensors.RULES,
    **control.RULES,
    **generic.RULES,
}


@dataclass(frozen=True)
class Answer:
    results: list[Interval]
    """In the order, shapes and types of the program's signature."""
    influence: Influence
    overrun: int | None
    """The least size of a dimension that an index was out of the range of."""


class Interpreter:
    def __init__(self, program: Program) -> None:
        self._signature, self._function = program.signature, read_function(program)
        work = sum(max(op.flops, op.iterations) for op in program.operations.values())
        self._most_steps = _MOST_STEPS + work / _LEAST_WORK_IN_A_STEP
        for node in (each for outer in self._function.body.nodes for each in outer.walk()):
            if node.name not in RULES or any(type_.dtype.hasobject for type_ in node.types):
                raise NoRuleError(node.name + " on that type" * (node.name in RULES))

    def run(self, inputs: Sequence[Array | Interval], probed: bool = False) -> Answer:
        """On the arguments and then the weights. With `probed`, it also finds out which ops affect the results."""
        body, count = self._function.body, len(self._signature.arguments)
        given = [_signless(each if isinstance(each, Interval) else Interval(each)) for each in inputs]
        frame = Frame(self._function, RULES, given[count:], steps_left=self._most_steps)
        for number, argument in zip(body.arguments, given, strict=False):
            frame.values[number] = argument.writable() if number in self._function.memrefs else argument
        outputs = self._outputs()
        with np.errstate(all="ignore"):
            probes = Probes(frame, outputs, enabled=probed)
            for node in body.nodes:
                frame.step(node)
                dead = [value for value in body.last_uses[node] if value not in outputs]
                probes.follow(node, dead)
                frame.forget(dead)
            influence = probes.influence()
        results = [
            _as_buffer(frame.values[value], buffer)
            for value, buffer in zip(outputs, self._signature.results, strict=True)
        ]
        return Answer(results, influence, frame.overrun)

    def _outputs(self) -> list[int]:
        """What the function returns, less its timer, and then the memref arguments that it writes."""
        body = self._function.body
        returned = [value for value in body.terminator.operands if not _is_elapsed_time(self._function, value)]
        return returned + [body.arguments[buffer.seed or 0] for buffer in self._signature.results[len(returned) :]]


def _as_buffer(result: Interval, buffer: Buffer) -> Interval:
    dense = result.tidied().moved(lambda array: np.ascontiguousarray(array).reshape(buffer.shape))
    return dense._replace(value=dense.value.view(buffer.dtype))


def _signless(given: Interval) -> Interval:
    dtype = given.value.dtype
    return given._replace(value=given.value.view(f"i{dtype.itemsize}")) if dtype.kind == "u" else given


def _is_elapsed_time(function: Function, value: int) -> bool:
    times = {result for node in function.body.nodes if node.name == "func.call" for result in node.results}
    return bool(times) and any(
        value in node.results
        and node.operands
        and times.issuperset(node.operands)
        and node.name.startswith("arith.sub")
        for node in function.body.nodes
    )
