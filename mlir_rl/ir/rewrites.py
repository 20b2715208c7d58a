"""Turning the ops that the compiler has no lowering for into ones that it has."""

from collections.abc import Callable, Sequence

from mlir import ir

from mlir_rl.errors import ProgramError
from mlir_rl.ir.bindings import ANY_OP, body_of, create, integer, linalg_ops, place, run_transform, segments, walk
from mlir_rl.ir.shapes import is_dynamic
from mlir_rl.ir.support import check_types

# These ops are no single loop nest: tiling softmax along its axis, for one, changes its result.
_DECOMPOSITIONS = {
    "linalg.softmax": f"transform.structured.decompose_interface %op : ({ANY_OP}) -> {ANY_OP}",
    "linalg.pack": f'%typed = transform.cast %op : {ANY_OP} to !transform.op<"linalg.pack">\n'
    'transform.structured.lower_pack %typed : (!transform.op<"linalg.pack">) -> (!transform.op<"tensor.pad">, '
    '!transform.op<"tensor.expand_shape">, !transform.op<"linalg.transpose">)',
    "linalg.unpack": f'%typed = transform.cast %op : {ANY_OP} to !transform.op<"linalg.unpack">\n'
    'transform.structured.lower_unpack %typed : (!transform.op<"linalg.unpack">) -> (!transform.op<"tensor.empty">, '
    '!transform.op<"linalg.transpose">, !transform.op<"tensor.collapse_shape">, !transform.op<"tensor.extract_slice">)',
}


def decompose(function: ir.Operation, origin: str) -> None:
    ops = [op for op in walk(function) if op.name in _DECOMPOSITIONS or op.name in _INDEXED]
    for op in ops:
        types = [value.type for value in (*op.operands, *op.results)]
        check_types(op, types, origin)
        if cause := _refusal(op, types):
            raise ProgramError(f"{place(op.location, origin)}: {op.name}: {cause}")
    names = {op.name for op in ops}
    for op in [op for op in ops if op.name in _INDEXED]:
        with ir.InsertionPoint(op), op.location:
            op.result.replace_all_uses_with(_INDEXED[op.name](op))
        op.erase()
    for name in sorted(names & _DECOMPOSITIONS.keys()):
        script = (
            f'%all = transform.structured.match ops{{["{name}"]}} in %root : ({ANY_OP}) -> {ANY_OP}\n'
            f"transform.foreach %all : {ANY_OP} {{\n^bb0(%op: {ANY_OP}):\n{_DECOMPOSITIONS[name]}\n}}"
        )
        try:
            run_transform(function, script)
        except ValueError as error:
            raise ProgramError(f"{origin}: {name} cannot be broken into loop nests: {error}") from None


def add_copies(function: ir.Operation) -> None:
    """Every program has an op to schedule. One that only moves data gets a copy into each result."""
    terminator = body_of(function).operations[-1].operation
    with ir.InsertionPoint(terminator), terminator.location:
        for position, value in enumerate(list(terminator.operands)):
            if isinstance(value.type, ir.RankedTensorType):
                terminator.operands[position] = _copy(value)
        if not linalg_ops(function):
            # It gives only scalars and memrefs, so its op is a copy that nothing reads.
            zero = ir.Attribute.parse("dense<0.0> : tensor<f32>")
            _copy(create("arith.constant", result=zero.type, value=zero))


def _copy(tensor: ir.Value) -> ir.Value:
    empty, element = create("tensor.empty", result=tensor.type), tensor.type.element_type
    op = ir.Operation.create("linalg.copy", [tensor.type], [tensor, empty], segments(1, 1), regions=1)
    block = op.regions[0].blocks.append(element, element)
    with ir.InsertionPoint(block):
        create("linalg.yield", [block.arguments[0]])
    return op.result


def _refusal(op: ir.Operation, types: list[ir.Type]) -> str | None:
    if any(isinstance(type_, ir.MemRefType) for type_ in types):
        return "it is supported on tensors, and not on memrefs"
    if op.name == "linalg.softmax":
        is_float = all(isinstance(type_.element_type, ir.FloatType) for type_ in types)
        return None if is_float and len({type_.element_type for type_ in types}) == 1 else "it needs one float type"
    return next((f"{type_} has a dynamic shape; give every size" for type_ in types if is_dynamic(type_)), None)


def _gather(op: ir.Operation) -> ir.Value:
    source, indices = op.operands
    type_, dims = op.result.type, list(op.attributes["gather_dims"])
    generate = ir.Operation.create("tensor.generate", [type_], regions=1)
    block = generate.regions[0].blocks.append(*[ir.IndexType.get()] * type_.rank)
    with ir.InsertionPoint(block):
        place_ = _indexed_place(list(block.arguments), indices, dims, source.type.rank)
        create("tensor.yield", [create("tensor.extract", [source, *place_], type_.element_type)])
    return generate.result


def _scatter(op: ir.Operation) -> ir.Value:
    source, destination, indices = op.operands
    dims = list(op.attributes["scatter_dims"])

    def loops(point: list[ir.Value], tensor: ir.Value) -> ir.Value:
        if len(point) == source.type.rank:
            element = create("tensor.extract", [source, *point], source.type.element_type)
            place_ = _indexed_place(point, indices, dims, tensor.type.rank)
            return create("tensor.insert", [element, tensor, *place_], tensor.type)
        bounds = [integer(number, ir.IndexType.get()) for number in (0, source.type.shape[len(point)], 1)]
        loop = ir.Operation.create("scf.for", [tensor.type], [*bounds, tensor], regions=1)
        block = loop.regions[0].blocks.append(ir.IndexType.get(), tensor.type)
        with ir.InsertionPoint(block):
            create("scf.yield", [loops([*point, block.arguments[0]], block.arguments[1])])
        return loop.result

    return loops([], destination)


def _indexed_place(point: Sequence[ir.Value], indices: ir.Value, dims: list[int], rank: int) -> list[ir.Value]:
    """Where in the indexed tensor a point of the slices lies. Those may keep each of `dims` with size 1, or drop it."""
    index, batch_rank = ir.IndexType.get(), indices.type.rank - 1
    batch, rest = point[:batch_rank], list(point[batch_rank:])
    if len(rest) == rank:
        rest = [value for dim, value in enumerate(rest) if dim not in dims]
    for number, dim in enumerate(dims):
        value = create("tensor.extract", [indices, *batch, integer(number, index)], indices.type.element_type)
        rest.insert(dim, value if value.type == index else create("arith.index_cast", [value], index))
    return rest


_INDEXED: dict[str, Callable[[ir.Operation], ir.Value]] = {"tensor.gather": _gather, "tensor.scatter": _scatter}
