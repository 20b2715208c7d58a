"""Cut StableHLO into blocks, and make a benchmark folder of those that compute."""

import argparse
from pathlib import Path

from mlir_rl.cli.output import count, print_json, print_table
from mlir_rl.errors import ProgramError
from mlir_rl.importers.stablehlo import individual_split, linear_split, parse_and_split_mlir
from mlir_rl.importers.stablehlo.module import COMPUTE, MLIRModule
from mlir_rl.importers.stablehlo.programs import read_stablehlo
from mlir_rl.importers.stablehlo.splitting import clear_blocks
from mlir_rl.ir.program import Program

_BLOCKS = "stablehlo"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="StableHLO, as text")
    parser.add_argument("-o", "--out", type=Path, metavar="DIR", help="by default, NAME_blocks beside the input")
    parser.add_argument("--individual", action="store_true", help="one block for each op")
    parser.add_argument("--limit", type=count, default=1024, metavar="N", help="the most ops in a block")
    parser.add_argument("--at", metavar="OP", help="also cut at this op, such as convolution or dot")


def execute(options: argparse.Namespace) -> None:
    folder: Path = options.out or options.file.parent / f"{options.file.stem}_blocks"
    if options.individual:
        modules = parse_and_split_mlir(options.file, folder / _BLOCKS, individual_split)
    else:
        modules = parse_and_split_mlir(
            options.file, folder / _BLOCKS, linear_split, block_lim=options.limit, separator=options.at
        )
    clear_blocks(folder)
    facts = [module.metadata | {"benchmark": None} for module in modules]
    for module in (module for module in modules if module.block_type == COMPUTE):
        try:
            program = _benchmark(module, str(folder / _BLOCKS / module.module_file))
        except ProgramError as error:
            facts[module.id]["no_benchmark_because"] = str(error)
        else:
            program.save(folder / module.module_file)
            facts[module.id]["benchmark"] = program.name
    if options.json:
        print_json({"folder": str(folder), "blocks": facts})
        return
    rows = [(f["id"], f.get("collective", f["block_type"]), f["op_count"], f["benchmark"] or "-") for f in facts]
    print_table(("block", "kind", "ops", "benchmark"), rows)
    for cause in filter(None, (each.get("no_benchmark_because") for each in facts)):
        print(f"no benchmark: {cause}")
    print(f"The benchmarks are in {folder}, and the blocks, their metadata and their graph in {folder / _BLOCKS}")


def _benchmark(module: MLIRModule, origin: str) -> Program:
    program = read_stablehlo(module.mlir_string, Path(module.module_file).stem, origin)
    # Loading gives copies to a program that has no op of its own.
    if all(operation.operation_name == "linalg.copy" for operation in program.operations.values()):
        raise ProgramError(f"{origin}: there is no linalg op to schedule")
    return program
