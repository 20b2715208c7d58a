"""Reducing a module to its entry function, with calls inlined and linalg ops tagged."""

from collections import defaultdict

from mlir import ir

from mlir_rl.errors import ProgramError
from mlir_rl.ir.bindings import (
    TAG,
    body_of,
    linalg_ops,
    place,
    run_passes,
    walk,
)
from mlir_rl.ir.bounds import check_divisors
from mlir_rl.ir.harness import return_printed
from mlir_rl.ir.rewrites import add_copies, decompose
from mlir_rl.ir.shapes import is_dynamic, make_static
from mlir_rl.ir.size import check_inlined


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
    for each in kept.values():
        check_divisors(each, origin)
    run_passes(module, "inline{default-pipeline=},symbol-dce")
    _lift_branches(function, origin)
    return_printed(function)
    make_static(function, origin)
    decompose(function, origin)
    if not linalg_ops(function):
        add_copies(function)
    tag_ops(function)
    return function


def tag_ops(function: ir.Operation) -> None:
    for number, op in enumerate(linalg_ops(function)):
        op.attributes[TAG] = ir.StringAttr.get(f"operation_{number}", function.context)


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
    static = {name for name in outermost if _has_static_arguments(functions[name])}
    if "main" in functions and (len(outermost) != 1 or not static):
        return "main"
    # A function of `?` sizes gets them from its caller.
    called = {callee for function in functions.values() for callee in _callees(function)}
    drivers = {name for name, each in functions.items() if _callees(each) and _has_static_arguments(each)} - called
    for choices in (static or drivers, outermost):
        if len(choices) == 1:
            return choices.pop()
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


def _has_static_arguments(function: ir.Operation) -> bool:
    return not any(map(is_dynamic, function.attributes["function_type"].value.inputs))


def _lift_branches(function: ir.Operation, origin: str) -> None:
    if len(function.regions[0].blocks) > 1:
        run_passes(function, "lift-cf-to-scf")
    if len(function.regions[0].blocks) > 1 or body_of(function).operations[-1].operation.name != "func.return":
        raise ProgramError(f"{place(function.location, origin)}: branches between blocks are not supported; use scf")
