"""Conveniences for writing StableHLO, linalg and scf ops at the current insertion point."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, scf
from jaxlib.mlir.dialects import stablehlo as hlo

from mlir_rl.importers.stablehlo.reading import ops_of
from mlir_rl.importers.stablehlo.rewriting import copy_op

Values = Sequence[Any]


def create(name: str, operands: Values = (), results: Sequence[Any] = (), **attributes: Any) -> Any:
    return ir.Operation.create(name, list(results), list(operands), attributes).operation


def producer(value: Any) -> Any:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def is_used(value: Any) -> bool:
    return next(iter(value.uses), None) is not None


def is_unsigned(type_: Any) -> bool:
    return isinstance(type_, ir.IntegerType) and type_.is_unsigned


def integer_type(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def tensor_type(shape: Sequence[int], element: Any) -> Any:
    return ir.RankedTensorType.get(list(shape), element)


def integers(op: Any, name: str, default: Any) -> Any:
    """An optional attribute that lists integers, or pairs of them."""
    if name not in op.attributes:
        return default
    attribute = op.attributes[name]
    return np.array(attribute).tolist() if isinstance(attribute, ir.DenseElementsAttr) else list(attribute)


def known_integer(value: Any) -> int | None:
    op = producer(value)
    if op is None or op.name != "stablehlo.constant" or not isinstance(op.attributes["value"], ir.DenseIntElementsAttr):
        return None
    return int(np.array(op.attributes["value"]).item())


def scalar(number: float, type_: Any) -> Any:
    """A constant that is no tensor."""
    return create("arith.constant", results=[type_], value=_literal(number, type_)).result


def index(number: int) -> Any:
    return scalar(number, ir.IndexType.get())


def full(shape: Sequence[int], number: float, element: Any) -> Any:
    return hlo.constant(ir.DenseElementsAttr.get_splat(tensor_type(shape, element), _literal(number, element)))


def _literal(number: float, type_: Any) -> Any:
    return ir.FloatAttr.get(type_, number) if isinstance(type_, ir.FloatType) else ir.IntegerAttr.get(type_, number)


def empty(shape: Sequence[int], element: Any) -> Any:
    return create("tensor.empty", results=[tensor_type(shape, element)]).result


def converted(value: Any, element: Any) -> Any:
    return value if value.type.element_type == element else hlo.convert(tensor_type(value.type.shape, element), value)


def broadcast(value: Any, shape: Sequence[int], axes: Sequence[int] = ()) -> Any:
    return hlo.broadcast_in_dim(tensor_type(shape, value.type.element_type), value, list(axes))


def extract(tensor: Any, indices: Values = ()) -> Any:
    return create("tensor.extract", [tensor, *indices], [tensor.type.element_type]).result


def from_scalar(value: Any) -> Any:
    return create("tensor.from_elements", [value], [tensor_type((), value.type)]).result


def compare(predicate: str, left: Any, right: Any) -> Any:
    return arith.cmpi(getattr(arith.CmpIPredicate, predicate), left, right)


def loop_index(loop: int) -> Any:
    return create("linalg.index", results=[ir.IndexType.get()], dim=ir.IntegerAttr.get(integer_type(64), loop)).result


def inline(block: Any, arguments: Values) -> list[Any]:
    """Copy the block's ops here, and give what it returns."""
    values = dict(zip(block.arguments, arguments, strict=True))
    *ops, terminator = ops_of(block)
    for op in ops:
        copy_op(op, values, ir.InsertionPoint.current)
    return [values.get(value, value) for value in terminator.operands]


def on_scalars(block: Any, arguments: Values) -> list[Any]:
    """Apply a block on tensors of rank 0 within a linalg op's body, where upstream lowers it to scalar ops."""
    return [extract(result) for result in inline(block, [from_scalar(argument) for argument in arguments])]


def generic(
    inputs: Values,
    outputs: Values,
    body: Callable[..., Values],
    indices: Sequence[Sequence[str]] | None = None,
    reductions: int = 0,
) -> list[Any]:
    """A `linalg.generic` with a loop for each axis of the outputs, and then `reductions` more.

    `indices` are the inputs' subscripts in terms of the loops `d0`, `d1` and so on. By default it is elementwise.
    """
    rank = outputs[0].type.rank
    loops = [f"d{number}" for number in range(rank + reductions)]
    subscripts = [*(indices or [loops] * len(inputs)), *[loops[:rank]] * len(outputs)]
    maps = (f"affine_map<({', '.join(loops)}) -> ({', '.join(each)})>" for each in subscripts)
    kinds = (f"#linalg.iterator_type<{kind}>" for kind in ["parallel"] * rank + ["reduction"] * reductions)
    attributes = {
        "indexing_maps": ir.Attribute.parse(f"[{', '.join(maps)}]"),
        "iterator_types": ir.Attribute.parse(f"[{', '.join(kinds)}]"),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(inputs), len(outputs)]),
    }
    operands = [*inputs, *outputs]
    op: Any = ir.Operation.create("linalg.generic", [each.type for each in outputs], operands, attributes, regions=1)
    block = op.regions[0].blocks.append(*(each.type.element_type for each in operands))
    with ir.InsertionPoint(block):
        create("linalg.yield", body(*block.arguments))
    return list(op.results)


def for_loop(start: int, stop: int, initial: Values, body: Callable[[Any, list[Any]], Values]) -> list[Any]:
    """`body` takes the counter and the carried values, and gives the next of those."""
    loop = scf.ForOp(index(start), index(stop), index(1), list(initial))
    with ir.InsertionPoint(loop.body):
        create("scf.yield", body(loop.induction_variable, list(loop.inner_iter_args)))
    return list(loop.results)
