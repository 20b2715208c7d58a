"""Cutting a StableHLO module into blocks of compute and of communication."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlir_rl.errors import MlirRLError
from mlir_rl.files import AnyPath, make_folder, read_text, write_text
from mlir_rl.importers.stablehlo.module import COMMUNICATION, COMPUTE, NAME_PREFIX, MLIRModule
from mlir_rl.importers.stablehlo.outline import Function, Operation, ask_jaxlib, count, expansions_of
from mlir_rl.importers.stablehlo.policies import linear_split

GRAPH_FILE = "dependency_graph.dot"
SplitFunction = Callable[..., Sequence[Sequence[Operation]]]


def parse_and_split_mlir(
    file_path: AnyPath, output_path: AnyPath, split_fn: SplitFunction = linear_split, **options: Any
) -> list[MLIRModule]:
    """Split by `split_fn(operations, **options)`, and write each block and their graph to the folder `output_path`."""
    origin, folder = str(file_path), Path(output_path)
    text, functions, reshards = ask_jaxlib("flattened", origin, read_text(file_path))
    main: Function = functions["main"]
    blocks = _checked(split_fn(list(main.operations), **options), main, origin)
    interfaces = _interfaces(blocks, main)
    positions = {op: number for number, op in enumerate(main.operations)}
    cuts = [([positions[op] for op in block], *interface) for block, interface in zip(blocks, interfaces, strict=True)]
    expansions = expansions_of(functions, origin, by_types=False)
    results = main.returned[: len(main.returned) - len(reshards)]
    modules = []
    for number, (code, input_types, output_types) in enumerate(ask_jaxlib("extracted", origin, text, cuts)):
        block, (inputs, outputs) = blocks[number], interfaces[number]
        collective = next((op.collective for outer in block for op in outer.walk() if op.collective), None)
        modules.append(
            MLIRModule(
                number,
                code,
                COMMUNICATION if collective else COMPUTE,
                count(block, {}, by_types=False).total(),
                count(block, expansions, by_types=False).total(),
                input_types,
                output_types,
                inputs,
                outputs,
                {out: [n for n, each in enumerate(results) if each == out] for out in outputs if out in results},
                origin,
                *((collective.name, collective.replica_groups, collective.comm_bytes) if collective else ()),
            )
        )
    clear_blocks(folder)
    for module in modules:
        module.save_to_files(folder)
    write_text(folder / GRAPH_FILE, _graph(modules, reshards))
    return modules


def clear_blocks(folder: Path) -> None:
    """Those of an earlier split would pass for part of this one."""
    make_folder(folder)
    for path in folder.iterdir():
        if re.fullmatch(rf"{NAME_PREFIX}[0-9]+\.(mlir|json|weights\.npz)", path.name):
            path.unlink()


def _checked(blocks: Sequence[Sequence[Operation]], main: Function, origin: str) -> list[list[Operation]]:
    listed = [list(block) for block in blocks if block]
    if Counter(op for block in listed for op in block) != Counter(main.operations):
        raise MlirRLError(f"{origin}: the split function must give lists of ops, with each op in exactly one")
    unmade = {result for op in main.operations for result in op.results}
    for op in (op for block in listed for op in block):
        if not unmade.isdisjoint(op.operands):
            raise MlirRLError(f"{origin}: the split function put {op.name} before an op whose result it needs")
        unmade.difference_update(op.results)
    return listed


def _interfaces(blocks: list[list[Operation]], main: Function) -> list[tuple[list[str], list[str]]]:
    """Each block's inputs, in the order of first use, and outputs: whatever is used after it, even if inside it too."""
    interfaces, wanted = [], set(main.returned)
    for block in reversed(blocks):
        made = dict.fromkeys(result for op in block for result in op.results)
        inputs = list(dict.fromkeys(operand for op in block for operand in op.operands if operand not in made))
        interfaces.append((inputs, [result for result in made if result in wanted]))
        wanted.update(inputs)
    return interfaces[::-1]


def _graph(modules: Sequence[MLIRModule], reshards: Mapping[str, str]) -> str:
    makers = {value: module.id for module in modules for value in module.output_values}
    for value, source in reshards.items():
        if source in makers:
            makers[value] = makers[source]
    lines = []
    for module in modules:
        lines.append(f'{module.id} [label="{module.id}: {module.collective or module.block_type}"];')
        sources = sorted({makers[value] for value in module.input_values if value in makers} - {module.id})
        lines += [f"{source} -> {module.id};" for source in sources]
    return "digraph blocks {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
