"""Accumulating sums in a wider type, where their own would lose the later terms.

A plain sum adds a term to an accumulator that nothing else reads. If the term is a product, that last multiplication
is wide too, as in an FMA. The total is rounded once, to its own type.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlir import ir

from mlir_rl.compiler.placeholders import create_generic
from mlir_rl.ir.aliasing import input_count, may_alias
from mlir_rl.ir.bindings import body_of, create, defined_by, defining_op, segments, users
from mlir_rl.ir.compute import Compute
from mlir_rl.ir.expr import Access, Apply, Carried, Expr, Tensor, postorder, rewrite
from mlir_rl.ir.operation import Operation
from mlir_rl.schedule.nest import Nest

MOST_F32_TERMS = 1 << 16
_ACCUMULATOR_POSITIONS = {"arith.addf": (0, 1), "arith.subf": (0,)}


def accumulator_type(element: str, terms: int) -> str:
    if element not in ("bf16", "f16", "f32") or terms < 2:
        return element
    return "f64" if terms > MOST_F32_TERMS else "f32"


def widen_group(group: Sequence[Nest]) -> tuple[dict[str, Compute], dict[Tensor, Tensor]]:
    """What each nest computes, with wide sums, and the wide tensors that replace the chunks of split sums."""
    computes, chunks = {}, {}
    terms = {nest.tag: math.prod(loop.extent for loop in nest.compute.loops if loop.reduction) for nest in group}
    for nest in group:
        whole = nest.source if nest.helper == "partial" else nest.tag
        count = terms[whole] * terms.get(f"{whole}.partial", 1)
        compute = computes[nest.tag] = _widened(nest.compute, count)
        if whole != nest.tag:
            computes[nest.tag] = replace(compute, results=compute.carried)
            for output, carried in zip(compute.outputs, compute.carried, strict=True):
                if carried.type != output.type:
                    chunks[output.tensor] = output.tensor._replace(element=carried.type)
    return {tag: _reading(compute, chunks) for tag, compute in computes.items()} if chunks else computes, chunks


def retyped(access: Access, tensors: Mapping[Tensor, Tensor]) -> Access:
    return replace(access, tensor=tensors.get(access.tensor, access.tensor))


def _reading(compute: Compute, chunks: Mapping[Tensor, Tensor]) -> Compute:
    def change(node: Expr) -> Expr:
        if isinstance(node, Apply) and node.name == "arith.extf" and node.operands[0].type == node.type:
            return node.operands[0]
        return retyped(node, chunks) if isinstance(node, Access) else node

    return replace(compute.rewritten(change), outputs=tuple(retyped(each, chunks) for each in compute.outputs))


def _widened(compute: Compute, terms: int) -> Compute:
    starts, updates, totals = list(compute.starts), list(compute.updates), dict[Expr, Expr]()
    applied = (node for node in postorder(updates) if isinstance(node, Apply))
    uses = Counter([*updates, *(operand for node in applied for operand in node.operands)])
    for carried, update in zip(compute.carried, compute.updates, strict=True):
        wide = accumulator_type(carried.type, terms)
        if wide == carried.type or not isinstance(update, Apply) or (uses[carried], uses[update]) != (1, 1):
            continue
        if any(update.operands[at] == carried for at in _ACCUMULATOR_POSITIONS.get(update.name, ())):
            total = Carried(carried.slot, wide)
            operands = tuple(total if each == carried else _wide_term(each, wide) for each in update.operands)
            starts[carried.slot] = Apply("arith.extf", (starts[carried.slot],), wide)
            updates[carried.slot] = replace(update, operands=operands, type=wide)
            totals[carried] = Apply("arith.truncf", (total,), carried.type)
    if not totals:
        return compute
    results = rewrite(compute.results, lambda node: totals.get(node, node))
    return replace(compute, starts=tuple(starts), updates=tuple(updates), results=results)


def _wide_term(term: Expr, wide: str) -> Expr:
    if isinstance(term, Apply) and term.name == "arith.mulf":
        return replace(term, operands=tuple(Apply("arith.extf", (each,), wide) for each in term.operands), type=wide)
    return Apply("arith.extf", (term,), wide)


def widen_generic(op: ir.Operation, operation: Operation) -> None:
    """Make an unscheduled op sum into wide copies of its outputs, which are then rounded."""
    for number, store in enumerate(operation.stores):
        terms = -(-operation.iterations // max(1, math.prod(store.tensor.shape)))
        wide, position = accumulator_type(store.type, terms), input_count(op) + number
        if wide != store.type and _is_plain_sum(op, number) and not _overlaps(op, position):
            _widen_body(op, number, ir.Type.parse(wide))
            _widen_output(op, number, ir.Type.parse(wide))


def _is_plain_sum(op: ir.Operation, number: int) -> bool:
    block = body_of(op)
    carried, update = block.arguments[input_count(op) + number], block.operations[-1].operands[number]
    if not defined_by(update, *_ACCUMULATOR_POSITIONS) or len(users(carried)) != 1 or len(users(update)) != 1:
        return False
    addition = update.owner.operation
    return any(addition.operands[at] == carried for at in _ACCUMULATOR_POSITIONS[addition.name])


def _overlaps(op: ir.Operation, position: int) -> bool:
    """Whether the op may read its unfinished sums through another operand."""
    output, others = op.operands[position], (value for at, value in enumerate(op.operands) if at != position)
    return not len(op.results) and any(isinstance(v.type, ir.MemRefType) and may_alias(v, output) for v in others)


def _widen_body(op: ir.Operation, number: int, wide: ir.Type) -> None:
    block = body_of(op)
    carried, update = block.arguments[input_count(op) + number], block.operations[-1].operands[number]
    addition = update.owner.operation
    at = int(addition.operands[0] == carried)
    term = addition.operands[at]
    with ir.InsertionPoint(addition):
        if (product := defining_op(term)) is not None and product.name == "arith.mulf":
            factors = [create("arith.extf", [factor], wide) for factor in product.operands]
            addition.operands[at] = create("arith.mulf", factors, wide)
        else:
            addition.operands[at] = create("arith.extf", [term], wide)
    carried.set_type(wide)
    update.set_type(wide)


def _widen_output(op: ir.Operation, number: int, wide: ir.Type) -> None:
    position = input_count(op) + number
    output = op.operands[position]
    shape, element = output.type.shape, output.type.element_type

    def convert(name: str, source: ir.Value, target: ir.Value) -> ir.Operation:
        maps = [ir.AffineMap.get_identity(len(shape))] * 2
        return create_generic([source], [target], maps, lambda values: [create(name, values[:1], values[1].type)])

    def empty(element: ir.Type) -> ir.Value:
        return create("tensor.empty", result=ir.RankedTensorType.get(shape, element))

    if not len(op.results):
        with ir.InsertionPoint(op):
            sums = op.operands[position] = create(
                "memref.alloc", result=ir.MemRefType.get(shape, wide), **segments(0, 0)
            )
            convert("arith.extf", output, sums)
        with ir.InsertionPoint.after(op):
            convert("arith.truncf", sums, output)
        return
    with ir.InsertionPoint(op):
        op.operands[position] = convert("arith.extf", output, empty(wide)).result
    result = op.results[number]
    result.set_type(op.operands[position].type)
    with ir.InsertionPoint.after(op):
        rounding = convert("arith.truncf", result, empty(element))
    result.replace_all_uses_except(rounding.result, rounding)
