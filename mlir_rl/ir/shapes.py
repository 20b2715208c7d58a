"""Making `?` sizes static where they follow from constants."""

from mlir import ir

from mlir_rl.errors import ProgramError
from mlir_rl.ir.bindings import body_of, create, defined_by, is_linalg, place, run_passes, walk
from mlir_rl.ir.screening import screen

CASTS = ("tensor.cast", "memref.cast")
_FOLD = (
    "convert-elementwise-to-linalg,canonicalize,resolve-shaped-type-result-dims,scf-for-loop-canonicalization,"
    "canonicalize"
)


def is_dynamic(type_: ir.Type) -> bool:
    return isinstance(type_, ir.ShapedType) and not type_.has_static_shape


def make_static(function: ir.Operation, origin: str) -> None:
    """Give the results and the operands of linalg ops static shapes. A program that has them stays as written."""
    for type_ in filter(is_dynamic, function.attributes["function_type"].value.inputs):
        raise ProgramError(f"{place(function.location, origin)}: {type_} has a dynamic shape; give every size")
    if not _dynamic_operands(function):
        return
    progress = True
    while progress and _dynamic_operands(function):
        screen(str(function.parent), origin, _FOLD)  # folding aborts on some sizes that contradict each other
        run_passes(function, _FOLD)
        progress = any([_refine(op) for op in walk(function)])  # noqa: C419
    _check_loops_keep_shapes(function, origin)
    for op, type_ in _dynamic_operands(function):
        cause = f"{type_} has a dynamic shape, whose sizes do not follow from constants; give every size"
        raise ProgramError(f"{place(op.location, origin)}: {op.name}: {cause}")


def update_function_type(function: ir.Operation) -> None:
    """After the function has been made to return other values."""
    block = body_of(function)
    types = ([value.type for value in values] for values in (block.arguments, block.operations[-1].operands))
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
    if "res_attrs" in function.attributes:
        del function.attributes["res_attrs"]


def _check_loops_keep_shapes(function: ir.Operation, origin: str) -> None:
    """Upstream assumes that a loop keeps the shape that it starts with. Where that is unproven, a cast is left."""
    for loop in [op for op in walk(function) if op.name == "scf.for" and len(op.results)]:
        for op in walk(loop):
            if op.name == "tensor.cast" and is_dynamic(op.operands[0].type) and not is_dynamic(op.result.type):
                cause = "the shape of a tensor in it may change from one iteration to the next; give every size"
                raise ProgramError(f"{place(loop.location, origin)}: scf.for: {cause}")


def _dynamic_operands(function: ir.Operation) -> list[tuple[ir.Operation, ir.Type]]:
    ops = [op for op in walk(function) if is_linalg(op) or op.name == "func.return"]
    return [(op, value.type) for op in ops for value in op.operands if is_dynamic(value.type)]


def _refine(op: ir.Operation) -> bool:
    """Move casts out of the ops that upstream does not fold them into. Gives whether any has moved."""
    if op.name == "func.return":
        sources = {number: _static_source(value) for number, value in enumerate(op.operands)}
        found = {number: source for number, source in sources.items() if source is not None}
        for number, source in found.items():
            op.operands[number] = source
        update_function_type(op.parent.operation)
        return bool(found)
    if op.name in ("scf.if", "scf.index_switch"):
        yields = [region.blocks[0].operations[-1].operation for region in op.regions if len(op.results)]
        return any(_retype([(each, number) for each in yields], [result]) for number, result in enumerate(op.results))
    if op.name == "tensor.reshape" and is_dynamic(op.result.type) and defined_by(op.operands[1], "arith.constant"):
        shape = [int(size) for size in op.operands[1].owner.attributes["value"]]
        if min(shape, default=0) >= 0:
            _set_type(op.result, ir.RankedTensorType.get(shape, op.result.type.element_type))
            return True
    if op.name == "scf.while":
        return _refine_while(op)
    return op.name == "arith.select" and _retype([(op, 1), (op, 2)], [op.result])


def _refine_while(op: ir.Operation) -> bool:
    """For each value that the condition passes on as it is, and whose shape the body keeps."""
    before, after = (region.blocks[0] for region in op.regions)
    condition, end = before.operations[-1].operation, after.operations[-1].operation
    for number, argument in enumerate(before.arguments):
        for position, passed in enumerate(list(condition.operands)[1:]):
            start, inner = _static_source(op.operands[number]), after.arguments[position]
            if passed == argument and start is not None and _destination(end.operands[number]) == inner:
                with ir.InsertionPoint(end):
                    end.operands[number] = _cast(_cast(end.operands[number], start.type), argument.type)
                _retype([(op, number), (end, number)], [argument, inner, op.results[position]])
                condition.operands[position + 1] = argument
                return True
    return False


def _destination(value: ir.Value) -> ir.Value:
    """The first of the tensors that `value` is an update of, all of which have its shape."""
    while isinstance(value.type, ir.RankedTensorType) and not isinstance(value.owner, ir.Block):
        op = value.owner.operation
        if is_linalg(op) and op.name not in ("linalg.pack", "linalg.unpack"):
            value = op.operands[len(op.operands) - len(op.results) + ir.OpResult(value).result_number]
        elif op.name in ("tensor.insert", "tensor.insert_slice"):
            value = op.operands[1]
        else:
            break
    return value


def _retype(uses: list[tuple[ir.Operation, int]], values: list[ir.Value]) -> bool:
    """If the operands that flow into `values` are all cast from one static type, let `values` have that type."""
    found = [_static_source(op.operands[number]) for op, number in uses]
    sources = [source for source in found if source is not None]
    if len(sources) < len(uses) or len({source.type for source in sources}) > 1:
        return False
    for (op, number), source in zip(uses, sources, strict=True):
        op.operands[number] = source
    for value in values:
        _set_type(value, sources[0].type)
    return True


def _set_type(value: ir.Value, static: ir.Type) -> None:
    """Its users get a cast to the type that it had."""
    dynamic = value.type
    value.set_type(static)
    is_argument = isinstance(value.owner, ir.Block)
    with ir.InsertionPoint.at_block_begin(value.owner) if is_argument else ir.InsertionPoint.after(value.owner):
        cast = _cast(value, dynamic)
    value.replace_all_uses_except(cast, cast.owner.operation)


def _static_source(value: ir.Value) -> ir.Value | None:
    if is_dynamic(value.type) and defined_by(value, *CASTS) and not is_dynamic(value.owner.operands[0].type):
        return value.owner.operands[0]
    return None


def _cast(value: ir.Value, type_: ir.Type) -> ir.Value:
    return create(
        "memref.cast" if isinstance(type_, ir.MemRefType | ir.UnrankedMemRefType) else "tensor.cast", [value], type_
    )
