"""What the importer's process does with StableHLO. Each function takes the text's origin, and then the text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir

from mlir_rl.importers.lowered import Lowered
from mlir_rl.importers.stablehlo.booleans import respelled
from mlir_rl.importers.stablehlo.lowering.pipeline import load_dialects, lower
from mlir_rl.importers.stablehlo.outline import Function, callees_first
from mlir_rl.importers.stablehlo.reading import (
    block_of,
    ops_of,
    outline_of,
    parse,
    value_names,
)
from mlir_rl.importers.stablehlo.rewriting import drop_hints, extract, flatten


@contextmanager
def _parsed(origin: str, text: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    with make_ir_context(), ir.Location.unknown():
        load_dialects()
        yield parse(respelled(text, packed=False), origin)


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
        lower(module, origin)
        return Lowered(respelled(str(module), packed=True), {})


def _outlines(functions: dict[str, Any]) -> dict[str, Function]:
    return {name: outline_of(function) for name, function in functions.items()}
