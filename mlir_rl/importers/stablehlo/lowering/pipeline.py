"""The order of the steps."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager

from mlir_rl.errors import ProgramError
from mlir_rl.importers.stablehlo.lowering import control_flow, corrections, refusals, scalars, structure
from mlir_rl.importers.stablehlo.lowering.building import Values, create
from mlir_rl.importers.stablehlo.lowering.normalization import lower_batch_norm
from mlir_rl.importers.stablehlo.lowering.quantization import declare_unsigned_storage
from mlir_rl.importers.stablehlo.lowering.scatter import lower_scatter
from mlir_rl.importers.stablehlo.lowering.sorting import lower_sort, lower_top_k_call
from mlir_rl.importers.stablehlo.lowering.windows import lower_scan, lower_select_and_scatter
from mlir_rl.importers.stablehlo.outline import callees_first
from mlir_rl.importers.stablehlo.reading import block_of, ops_of, outline_of, walk
from mlir_rl.importers.stablehlo.rewriting import drop_hints, set_results

Rewrite = Callable[[Any], Values | None]
"""It writes before an op, and gives what replaces that op's results, or None if the op stays."""

_REWRITES: list[tuple[Collection[str], Rewrite]] = [
    (["dot", "dot_general", "convolution", "einsum"], corrections.convert_factors),
    (["convolution"], corrections.reverse_filter),
    (["reduce", "reduce_window", "scatter", "select_and_scatter"], corrections.promote_operands),
    (["reduce"], corrections.reduce_nothing),
    (["iota"], corrections.count_widely),
    (["gather"], corrections.move_index_vector),
    (["dynamic_slice"], corrections.slice_scalar),
    (["batch_norm_inference", "batch_norm_training", "batch_norm_grad"], lower_batch_norm),
    (["reduce_window"], lower_scan),
    (["select_and_scatter"], lower_select_and_scatter),
    (["scatter"], lower_scatter),
    (["sort"], lower_sort),
    (["while"], control_flow.lower_while),
    (["case"], control_flow.lower_case),
    (["if"], control_flow.lower_if),
]
_SCALAR_REWRITES: list[tuple[Collection[str], Rewrite]] = [
    (["fptosi", "fptoui"], scalars.saturate),
    (["addi"], scalars.add_booleans),
    (["index_castui"], scalars.limit_index),
]
_NEED_REFINING = tuple(
    f"stablehlo.{name}"
    for name in ("dynamic_reshape", "dynamic_pad", "dynamic_gather", "dynamic_conv", "get_dimension_size")
)
_DEQUANTIZE = "func.func(stablehlo-legalize-quantized-op-to-qdq,stablehlo-legalize-quant-to-math)"

stablehlo.register_stablehlo_passes()


def load_dialects() -> None:
    """JAX's contexts lack linalg and quant, until a pass that depends on them has run."""
    _run(ir.Module.create(), "vhlo-legalize-to-stablehlo,stablehlo-legalize-to-linalg", "stablehlo")


def lower(module: Any, origin: str) -> None:
    """Turn the module into linalg on signless integers. Only the arguments and results of `@main` keep their signs."""
    refusals.mark_sources(module)
    drop_hints(module)
    refusals.check_one_device(module, origin)
    _simplify(module, origin)
    refusals.check_supported(module, origin)
    entry_type = _functions(module)["main"].attributes["function_type"].value

    _rewrite(module, "stablehlo", ["custom_call"], lower_top_k_call)
    _run(module, "symbol-dce,func.func(chlo-legalize-to-stablehlo)", origin)
    _rewrite(module, "stablehlo", None, corrections.skip_empty)
    for names, rewrite in _REWRITES:
        _rewrite(module, "stablehlo", names, rewrite)
    _run(module, "stablehlo-legalize-to-linalg", origin)
    _run(module, "stablehlo-convert-to-signless", origin)
    for names, rewrite in _SCALAR_REWRITES:
        _rewrite(module, "arith", names, rewrite)
    _run(module, "canonicalize", origin)
    refusals.check_lowered(module, origin)
    _restore_signs(_functions(module)["main"], entry_type)


def _simplify(module: Any, origin: str) -> None:
    """Leave `@main` and what it calls, on tensors of known sizes."""
    for op in ops_of(module.body):
        if op.name == "sdy.mesh":
            op.erase()
    for op in walk(module):
        for name in {"arg_attrs", "res_attrs", "sdy.sharding"}.intersection(op.attributes):
            del op.attributes[name]
    for name, function in _functions(module).items():
        function.attributes["sym_visibility"] = ir.StringAttr.get("public" if name == "main" else "private")
    structure.drop_dead_code(module)
    _run(module, "func.func(stablehlo-legalize-composite-to-call),symbol-dce", origin)
    functions = _functions(module)
    callees_first({name: outline_of(function) for name, function in functions.items()}, origin)
    while _rewrite(module, "func", ["call"], partial(structure.inline_call, functions=functions)):
        pass
    structure.flatten_signature(functions["main"])
    while _rewrite(module, "stablehlo", None, structure.pass_through):
        pass
    structure.drop_dead_code(module)
    _run(module, "symbol-dce", origin)
    ops = walk(module)
    types = {type_ for op in ops for type_ in refusals.types_of(op)}
    if any(map(refusals.is_dynamic, types)) or any(op.name in _NEED_REFINING for op in ops):
        refusals.check_static([functions["main"]], origin)
        dynamism = "func.func(stablehlo-canonicalize-dynamism,stablehlo-check-shape-assertions)"
        _run(module, f"func.func(chlo-legalize-to-stablehlo),stablehlo-refine-shapes,{dynamism}", origin)
    if any("!quant." in str(type_) for type_ in types):
        declare_unsigned_storage(module)
        _run(module, _DEQUANTIZE, origin)


def _functions(module: Any) -> dict[str, Any]:
    defined = (op for op in ops_of(module.body) if op.name == "func.func" and len(op.regions[0].blocks))
    return {op.attributes["sym_name"].value: op for op in defined}


def _rewrite(module: Any, dialect: str, names: Collection[str] | None, rewrite: Rewrite) -> bool:
    """Visit the ops of those names, or all of the dialect, inner ones first. Gives whether any was replaced."""
    replaced = False
    for op in reversed(walk(module)):
        prefix, _, name = op.name.partition(".")
        if prefix == dialect and (names is None or name in names):
            with op.location, ir.InsertionPoint(op):
                values = rewrite(op)
            if values is not None:
                for result, value in zip(op.results, values, strict=True):
                    result.replace_all_uses_with(value)
                op.erase()
                replaced = True
    return replaced


def _run(module: Any, passes: str, origin: str) -> None:
    try:
        PassManager.parse(f"builtin.module({passes})").run(module.operation)
    except ir.MLIRError as error:
        # The diagnostic's own words may be about an op that a pass made, which the user has never seen.
        for diagnostic in error.error_diagnostics:
            raise refusals.refused(diagnostic.location, origin, "cannot be lowered to linalg in this form") from error
        raise ProgramError(f"{origin}: {error.message}") from None


def _restore_signs(function: Any, type_: Any) -> None:
    if function.attributes["function_type"].value == type_:
        return
    block = block_of(function)
    with ir.InsertionPoint.at_block_begin(block):
        for argument, wanted in zip(block.arguments, type_.inputs, strict=True):
            if argument.type != wanted:
                cast = create("tensor.bitcast", [argument], [argument.type])
                argument.replace_all_uses_except(cast.result, cast)
                argument.set_type(wanted)
    terminator = ops_of(block)[-1]
    with ir.InsertionPoint(terminator):
        results = [
            value if value.type == wanted else create("tensor.bitcast", [value], [wanted]).result
            for value, wanted in zip(terminator.operands, type_.results, strict=True)
        ]
    terminator.erase()
    set_results(function, results)
