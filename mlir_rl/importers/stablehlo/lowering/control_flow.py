"""Loops and branches, as scf."""

from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, scf

from mlir_rl.importers.stablehlo.lowering.building import (
    Values,
    compare,
    create,
    extract,
    for_loop,
    from_scalar,
    inline,
    is_unsigned,
    known_integer,
    producer,
    scalar,
)
from mlir_rl.importers.stablehlo.reading import block_of, ops_of


def lower_while(op: Any) -> Values:
    if counted := _counter(op):
        return _counted_loop(op, *counted)
    types = [value.type for value in op.operands]
    loop = scf.WhileOp(types, list(op.operands))
    before, after = (region.blocks.append(*types) for region in loop.regions)
    with ir.InsertionPoint(before):
        (proceeds,) = inline(block_of(op), list(before.arguments))
        create("scf.condition", [extract(proceeds), *before.arguments])
    with ir.InsertionPoint(after):
        create("scf.yield", inline(op.regions[1].blocks[0], list(after.arguments)))
    return list(loop.results)


def _counter(op: Any) -> tuple[int, int, int] | None:
    """The position, start and stop of a value that counts up by one between constants, as in `lax.scan`."""
    condition, body = block_of(op), op.regions[1].blocks[0]
    test = producer(ops_of(condition)[-1].operands[0])
    if test is None or test.name != "stablehlo.compare" or test.operands[0] not in list(condition.arguments):
        return None
    position = list(condition.arguments).index(test.operands[0])
    start, stop = known_integer(op.operands[position]), known_integer(test.operands[1])
    step = producer(ops_of(body)[-1].operands[position])
    if start is None or stop is None or step is None or step.name != "stablehlo.add":
        return None
    element = op.operands[position].type.element_type
    counts_up = step.operands[0] == body.arguments[position] and known_integer(step.operands[1]) == 1
    is_below = str(test.attributes["comparison_direction"]) == "#stablehlo<comparison_direction LT>"
    is_signed = element.width > 1 and not is_unsigned(element)
    return (position, start, stop) if counts_up and is_below and is_signed else None


def _counted_loop(op: Any, position: int, start: int, stop: int) -> Values:
    element = op.operands[position].type.element_type

    def with_counter(values: Values, counter: Any) -> list[Any]:
        return [*values[:position], from_scalar(counter), *values[position:]]

    def without_counter(values: Values) -> list[Any]:
        return [*values[:position], *values[position + 1 :]]

    def step(counter: Any, carried: Values) -> Values:
        arguments = with_counter(carried, arith.index_cast(element, counter))
        return without_counter(inline(op.regions[1].blocks[0], arguments))

    results = for_loop(start, stop, without_counter(list(op.operands)), step)
    return with_counter(results, scalar(max(start, stop), element))


def lower_if(op: Any) -> Values:
    return _branch(extract(op.operands[0]), op, None, [0], [1])


def lower_case(op: Any) -> Values:
    return _choose(op, extract(op.operands[0]), range(len(op.regions)))


def _choose(op: Any, choice: Any, branches: Sequence[int]) -> Values:
    """A binary search. It compares without sign, since any choice out of range takes the last branch."""
    if len(branches) == 1:
        return inline(op.regions[branches[0]].blocks[0], [])
    half = len(branches) // 2
    is_early = compare("ult", choice, scalar(branches[half], choice.type))
    return _branch(is_early, op, choice, branches[:half], branches[half:])


def _branch(condition: Any, op: Any, choice: Any, *sides: Sequence[int]) -> Values:
    branch: Any = ir.Operation.create("scf.if", [result.type for result in op.results], [condition], regions=2)
    for region, branches in zip(branch.regions, sides, strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            create("scf.yield", _choose(op, choice, branches))
    return list(branch.results)
