"""What the importer's process does with StableHLO. Each function takes the text's origin, and then the text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager

from mlir_rl.errors import ProgramError
from mlir_rl.importers.lowered import Lowered, is_lowered
from mlir_rl.importers.stablehlo.outline import Function, callees_first
from mlir_rl.importers.stablehlo.reading import (
    SHARDED_REGION,
    block_of,
    is_collective,
    ops_of,
    outline_of,
    parse,
    place,
    refusal,
    value_names,
    walk,
)
from mlir_rl.importers.stablehlo.rewriting import drop_hints, extract, flatten

_TO_LINALG = (
    "builtin.module(func.func(stablehlo-legalize-composite-to-call,chlo-legalize-to-stablehlo),symbol-dce,"
    "stablehlo-legalize-to-linalg,canonicalize)"
)

stablehlo.register_stablehlo_passes()


@contextmanager
def _parsed(origin: str, text: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    with make_ir_context(), ir.Location.unknown():
        yield parse(text, origin)


def outline(origin: str, text: str) -> dict[str, Function]:
    with _parsed(origin, text) as (_, functions):
        return _outlines(functions)


def flattened(origin: str, text: str) -> tuple[str, dict[str, Function], dict[str, str]]:
    with _parsed(origin, text) as (module, functions):
        drop_hints(module)
        reshards = flatten(functions, [each.name for each in callees_first(_outlines(functions), origin)])
        return str(module), _outlines(functions), reshards


def extracted(
    origin: str, text: str, cuts: Sequence[tuple[list[int], list[str], list[str]]]
) -> list[tuple[str, list[str], list[str]]]:
    """A cut is the positions of some ops in `@main`, and the names of its inputs and of its outputs."""
    with _parsed(origin, text) as (_, functions):
        ops = ops_of(block_of(functions["main"]))
        values = {name: value for value, name in value_names(functions["main"]).items()}
        return [
            extract([ops[n] for n in positions], [values[n] for n in inputs], [values[n] for n in outputs], functions)
            for positions, inputs, outputs in cuts
        ]


def lowered(origin: str, text: str) -> Lowered:
    with _parsed(origin, text) as (module, _):
        drop_hints(module)
        for op in sorted(walk(module), key=lambda op: not is_collective(op)):
            if is_collective(op) or op.name == SHARDED_REGION:
                cause = "needs several devices; mlir-rl split keeps the compute of each"
                raise ProgramError(f"{place(op.location, origin)}: {op.name} {cause}")
        for op in ops_of(module.body):
            if op.name == "sdy.mesh":
                op.erase()
        for op in walk(module):
            for name in {"arg_attrs", "res_attrs", "sdy.sharding"}.intersection(op.attributes):
                del op.attributes[name]
        try:
            PassManager.parse(_TO_LINALG).run(module.operation)
        except ir.MLIRError as error:
            raise refusal(error, origin) from None
        for op in sorted(walk(module), key=lambda op: op.name.startswith("builtin.")):
            if not is_lowered(op.name):
                raise ProgramError(f"{place(op.location, origin)}: {op.name} cannot be lowered to linalg")
        return Lowered(str(module), {})


def each_lowered(_: str, __: str, texts: Sequence[str], origins: Sequence[str]) -> list[Lowered | ProgramError]:
    answers: list[Lowered | ProgramError] = []
    for text, origin in zip(texts, origins, strict=True):
        try:
            answers.append(lowered(origin, text))
        except ProgramError as error:
            answers.append(error)
    return answers


def _outlines(functions: dict[str, Any]) -> dict[str, Function]:
    return {name: outline_of(function) for name, function in functions.items()}
