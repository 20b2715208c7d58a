"""Loops and branches. In the body of a linalg op, a condition may differ from one point to the next."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np

from mlir_rl.reference import integers
from mlir_rl.reference.frame import Frame, Rule, UndecidedError
from mlir_rl.reference.interval import Interval, select
from mlir_rl.reference.nodes import Node
from mlir_rl.reference.tensors import DYNAMIC

_EQUAL, _LESS = 0, 2
Values = list[Interval]


def _branch(frame: Frame, condition: Interval, then: Callable[[], Values], otherwise: Callable[[], Values]) -> Values:
    unsure = condition.spread > 0
    taken, not_taken = condition.value | unsure, ~condition.value | unsure
    if not frame.is_reached(not_taken):
        return then()
    if not frame.is_reached(taken):
        return otherwise()
    with frame.restricted(taken & ~unsure):
        first = then()
    with frame.restricted(not_taken & ~unsure):
        second = otherwise()
    return [select(condition, *pair) for pair in zip(first, second, strict=True)]


def _if(frame: Frame, node: Node, condition: Interval) -> Values:
    then, *otherwise = node.blocks
    return _branch(
        frame, condition, lambda: frame.run(then, []), lambda: frame.run(otherwise[0], []) if otherwise else []
    )


def _switch(frame: Frame, node: Node, index: Interval, case: int = 0) -> Values:
    default, *blocks = node.blocks
    if case == len(blocks):
        return frame.run(default, [])
    matches = integers.compare(_EQUAL, index, Interval(np.array(node.attributes["cases"][case])))
    return _branch(frame, matches, lambda: frame.run(blocks[case], []), lambda: _switch(frame, node, index, case + 1))


def _repeat(
    frame: Frame,
    node: Node,
    state: Values,
    test: Callable[[Values], Values],
    body: Callable[[Values], Values],
) -> Values:
    """`test` gives a condition, and then the values that either go to `body` or are the results."""
    unsure = np.array(False)
    goes_on, *passed = test(state)
    while True:
        unsure = unsure | (goes_on.spread > 0)
        if not frame.is_reached(running := goes_on.value):
            break
        if running.all():
            goes_on, *passed = test(body(passed))
        else:
            with frame.restricted(running):
                after = test(body(passed))
            goes_on, *passed = (
                select(Interval(running), *pair) for pair in zip(after, [goes_on, *passed], strict=True)
            )
    if unsure.any() and node.writes_memory:
        raise UndecidedError
    return [each.doubted(unsure) for each in passed]


def _while(frame: Frame, node: Node, *state: Interval) -> Values:
    before, after = node.blocks
    return _repeat(frame, node, list(state), lambda each: frame.run(before, each), lambda each: frame.run(after, each))


def _for(frame: Frame, node: Node, start: Interval, end: Interval, step: Interval, *state: Interval) -> Values:
    def test(values: Values) -> Values:
        return [integers.compare(_LESS, values[0], end), *values]

    def body(values: Values) -> Values:
        return [integers.RULES["arith.addi"](values[0], step), *frame.run(node.blocks[0], values)]

    (block,), carried = node.blocks, list(state)
    frame.foresee(int(np.max((end.wide - start.wide) / step.wide)) * len(block.nodes))
    for position, chain in block.updates_in_place.items():
        carried[position] = carried[position].writable()
        frame.in_place.update(chain)
    return [each.tidied() for each in _repeat(frame, node, [start, *carried], test, body)[1:]]


def _points(bounds: Sequence[Sequence[int]]) -> Iterator[Values]:
    return ([Interval(np.array(index)) for index in point] for point in product(*map(range, *bounds)))


def _forall(frame: Frame, node: Node, *operands: Interval) -> Values:
    given = (each.value.item() for each in operands)
    static = (node.attributes[f"static{name}"] for name in ("LowerBound", "UpperBound", "Step"))
    bounds = [[next(given) if number == DYNAMIC else number for number in each] for each in static]
    (block,), shared = node.blocks, [each.writable() for each in operands[node.groups()[3]]]
    for point in _points(bounds):
        frame.run(block, [*point, *shared])
        frame.run(block.terminator.blocks[0], [])
    return [each.tidied() for each in shared]


def _parallel(frame: Frame, node: Node, *operands: Interval) -> Values:
    *bounds, totals = (list(operands[group]) for group in node.groups())
    (block,) = node.blocks
    for point in _points([[each.value.item() for each in group] for group in bounds]):
        terms = zip(block.terminator.blocks, totals, frame.run(block, point), strict=True)
        totals = [frame.run(combine, [total, term])[0] for combine, total, term in terms]
    return totals


RULES: dict[str, Rule] = {
    "scf.if": _if,
    "scf.index_switch": _switch,
    "scf.while": _while,
    "scf.for": _for,
    "scf.forall": _forall,
    "scf.parallel": _parallel,
    **dict.fromkeys(("scf.execute_region", "memref.alloca_scope"), lambda frame, node: frame.run(node.blocks[0], [])),
}
