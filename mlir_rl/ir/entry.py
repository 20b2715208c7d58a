"""Reducing a module to its entry function, with calls inlined and linalg ops tagged."""

from collections import defaultdict

from mlir import ir

from mlir_rl.errors import ProgramError
from mlir_rl.ir.bindings import (
    ANY_OP,
    TAG,
    body_of,
    create,
    is_linalg,
    linalg_ops,
    place,
    run_passes,
    run_transform,
    segments,
    walk,
)
from mlir_rl.ir.size import check_inlined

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


def isolate_entry(module: ir.Module, entry: str | None, origin: str) -> ir.Operation:
    """Leave the entry as the module's only function with a body, and return it."""
    functions = _functions(module)
    if entry is None:
        entry = _default_entry(functions, origin)
    elif entry not in functions:
        raise ProgramError(f"{origin}: there is no function @{entry}; the choices are {_listed(functions)}")
    for name, function in functions.items():
        function.attributes["sym_visibility"] = ir.StringAttr.get("public" if name == entry else "private")
    function = functions[entry]
    del function.attributes["sym_visibility"]
    run_passes(module, "symbol-dce")
    kept = _functions(module)
    sizes = {name: len(walk(each)) for name, each in kept.items()}
    check_inlined(sizes, {name: _callees(each) for name, each in kept.items()}, entry, origin)
    run_passes(module, "inline{default-pipeline=},symbol-dce")
    _check_static(function, origin)
    _decompose(function, origin)
    if not linalg_ops(function):
        _add_copies(function)
    tag_ops(function)
    return function


def tag_ops(function: ir.Operation) -> None:
    for number, op in enumerate(linalg_ops(function)):
        op.attributes[TAG] = ir.StringAttr.get(f"operation_{number}", function.context)


def _add_copies(function: ir.Operation) -> None:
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


def _functions(module: ir.Module) -> dict[str, ir.Operation]:
    return {
        op.attributes["sym_name"].value: op.operation
        for op in module.body.operations
        if op.operation.name == "func.func" and len(op.regions[0].blocks)
    }


def _default_entry(functions: dict[str, ir.Operation], origin: str) -> str:
    holders = [name for name, function in functions.items() if linalg_ops(function)]
    holders = holders or [name for name, function in functions.items() if _takes_or_returns(function)]
    if not holders:
        raise ProgramError(f"{origin}: there is no linalg op to schedule")
    # A function with no arguments and no results is a driver: it fills an input and prints times.
    useful = {name: function for name, function in functions.items() if _takes_or_returns(function)} or functions
    callers = defaultdict(list)
    for name, function in useful.items():
        for callee in _callees(function):
            callers[callee].append(name)
    outermost: set[str] = set()
    reached = [name for name in holders if name in useful]
    seen = set(reached)
    for name in reached:
        if _is_private(useful[name]) and callers[name]:
            reached += set(callers[name]) - seen
            seen.update(callers[name])
        else:
            outermost.add(name)
    if len(outermost) == 1:
        return outermost.pop()
    if "main" in functions:
        return "main"
    raise ProgramError(f"{origin}: choose an entry function among {_listed(functions)}")


def _listed(functions: dict[str, ir.Operation]) -> str:
    return ", ".join(f"@{name}" for name in functions)


def _takes_or_returns(function: ir.Operation) -> bool:
    type_ = function.attributes["function_type"].value
    return bool(type_.inputs or type_.results)


def _is_private(function: ir.Operation) -> bool:
    return "sym_visibility" in function.attributes and function.attributes["sym_visibility"].value == "private"


def _callees(function: ir.Operation) -> list[str]:
    return [op.attributes["callee"].value for op in walk(function) if op.name == "func.call"]


def _check_static(function: ir.Operation, origin: str) -> None:
    type_ = function.attributes["function_type"].value
    typed = [(function, [*type_.inputs, *type_.results])]
    typed += [(op, [value.type for value in op.operands]) for op in walk(function) if is_linalg(op)]
    for op, types in typed:
        for shaped in types:
            if isinstance(shaped, ir.ShapedType) and not shaped.has_static_shape:
                raise ProgramError(f"{place(op.location, origin)}: {shaped} has a dynamic shape; give every size")
    if len(function.regions[0].blocks) > 1 or body_of(function).operations[-1].operation.name != "func.return":
        raise ProgramError(f"{place(function.location, origin)}: branches between blocks are not supported; use scf")


def _decompose(function: ir.Operation, origin: str) -> None:
    for name in sorted({op.name for op in linalg_ops(function)} & _DECOMPOSITIONS.keys()):
        script = (
            f'%all = transform.structured.match ops{{["{name}"]}} in %root : ({ANY_OP}) -> {ANY_OP}\n'
            f"transform.foreach %all : {ANY_OP} {{\n^bb0(%op: {ANY_OP}):\n{_DECOMPOSITIONS[name]}\n}}"
        )
        try:
            run_transform(function, script)
        except ValueError as error:
            raise ProgramError(f"{origin}: {name} cannot be broken into loop nests: {error}") from None
