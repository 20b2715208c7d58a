"""The loop nests that rules are built from."""

from collections.abc import Callable, Collection, Sequence

import torch

from mlir_rl.importers.pytorch.emit.code import Code, GraphValue, Shape, names, typed, types
from mlir_rl.importers.pytorch.emit.dtypes import Number
from mlir_rl.importers.pytorch.emit.scalars import Scalar, constant, from_index, loop_index

Access = tuple[GraphValue, Sequence[str]]
"""A tensor, and an affine expression of the loops for each of its axes."""


def dims(count: int, start: int = 0) -> list[str]:
    return [f"d{loop}" for loop in range(start, start + count)]


def generic(
    loops: int,
    inputs: Sequence[Access],
    outputs: Sequence[Access],
    body: Callable[..., Scalar | Sequence[Scalar]],
    reductions: Collection[int] = (),
) -> list[GraphValue]:
    """`body` takes an element of each input and then of each output."""
    ins, outs = [value for value, _ in inputs], [value for value, _ in outputs]
    code = outs[0].code
    maps = ", ".join(f"affine_map<({', '.join(dims(loops))}) -> ({', '.join(at)})>" for _, at in (*inputs, *outputs))
    kinds = ", ".join('"reduction"' if loop in reductions else '"parallel"' for loop in range(loops))
    operands = f"ins({typed(ins)}) outs({typed(outs)})" if ins else f"outs({typed(outs)})"
    head = f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} {operands}"
    with code.region(head, outs, f" -> ({types(outs)})") as results:
        elements = [Scalar(code, code.name(), each.dtype) for each in (*ins, *outs)]
        code.lines.append(f"^bb0({', '.join(f'{each.name}: {each.type}' for each in elements)}):")
        yielded = body(*elements)
        scalars = [yielded] if isinstance(yielded, Scalar) else yielded
        converted = [scalar.to(out.dtype) for scalar, out in zip(scalars, outs, strict=True)]
        code.lines.append(f"linalg.yield {typed(converted)}")
    return results


def named(op: str, inputs: Sequence[GraphValue | Scalar], output: GraphValue) -> GraphValue:
    text = f"linalg.{op} ins({typed(inputs)}) outs({typed([output])}) ->"
    return output.code.tensor(text, output.shape, output.dtype)


def full(code: Code, shape: Shape, number: Number, dtype: torch.dtype) -> GraphValue:
    return named("fill", [constant(code, number, dtype)], code.empty(shape, dtype))


def broadcast_access(x: GraphValue, shape: Shape) -> Access:
    skipped = len(shape) - x.rank
    return x, [f"d{axis}" if size == shape[axis] else "0" for axis, size in enumerate(x.shape, skipped)]


def elementwise(
    body: Callable[..., Scalar], inputs: Sequence[GraphValue], dtype: torch.dtype | None = None
) -> GraphValue:
    """The inputs broadcast against each other. The result has the first one's type unless `dtype` is given."""
    shape = broadcast_shape(inputs)
    output = (inputs[0].code.empty(shape, dtype or inputs[0].dtype), dims(len(shape)))
    accesses = [broadcast_access(each, shape) for each in inputs]
    return generic(len(shape), accesses, [output], lambda *elements: body(*elements[:-1]))[0]


def broadcast_shape(values: Sequence[GraphValue]) -> list[int]:
    rank = max(each.rank for each in values)
    columns = zip(*((1,) * (rank - each.rank) + each.shape for each in values), strict=True)
    return [max(sizes) if all(sizes) else 0 for sizes in columns]


def cast(x: GraphValue, dtype: torch.dtype) -> GraphValue:
    return x if x.dtype == dtype else elementwise(lambda element: element, [x], dtype)


def generate(output: GraphValue, body: Callable[..., Scalar], inputs: Sequence[Access] = ()) -> GraphValue:
    """Set each element to `body` of its position, and of an element of each input."""

    def element(*elements: Scalar) -> Scalar:
        return body([loop_index(output.code, loop) for loop in range(output.rank)], *elements[:-1])

    return generic(output.rank, inputs, [(output, dims(output.rank))], element)[0]


def gather(
    x: GraphValue, shape: Shape, source: Callable[..., Sequence[Scalar]], inputs: Sequence[Access] = ()
) -> GraphValue:
    """Like `generate`, but `source` gives the position in `x` to read."""
    return generate(x.code.empty(shape, x.dtype), lambda *given: extract(x, source(*given)), inputs)


def extract(x: GraphValue, position: Sequence[Scalar]) -> Scalar:
    indices = ", ".join(each.as_index() for each in position)
    return Scalar(x.code, x.code.assign(f"tensor.extract {x.name}[{indices}] : {x.type}"), x.dtype)


def repeat(count: int, starts: Sequence[GraphValue], step: Callable[..., Sequence[GraphValue]]) -> list[GraphValue]:
    """A sequential loop. `step` takes the iteration's number and the carried tensors, and gives the next ones."""
    code = starts[0].code
    zero, one, end = (code.assign(f"arith.constant {number} : index") for number in (0, 1, count))
    counter, carried = code.name(), [code.argument(each.shape, each.dtype) for each in starts]
    head = f"scf.for {counter} = {zero} to {end} step {one} iter_args({bindings(carried, starts)}) -> ({types(starts)})"
    with code.region(head, starts) as results:
        code.lines.append(f"scf.yield {names(step(from_index(code, counter), *carried))} : {types(starts)}")
    return results


def bindings(carried: Sequence[GraphValue], starts: Sequence[GraphValue]) -> str:
    return ", ".join(f"{each.name} = {start.name}" for each, start in zip(carried, starts, strict=True))
