"""Cut StableHLO into blocks, and make a benchmark folder of those that compute."""

import argparse
from pathlib import Path

from mlir_rl.cli.output import count, print_json, print_table
from mlir_rl.errors import ProgramError
from mlir_rl.importers.stablehlo import individual_split, linear_split, parse_and_split_mlir
from mlir_rl.importers.stablehlo.module import COMPUTE
from mlir_rl.importers.stablehlo.programs import read_each
from mlir_rl.importers.stablehlo.splitting import clear_blocks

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
    computing = [module for module in modules if module.block_type == COMPUTE]
    origins = [str(folder / _BLOCKS / module.module_file) for module in computing]
    programs = read_each([module.mlir_string for module in computing], origins)
    clear_blocks(folder)
    facts = [module.metadata | {"benchmark": None} for module in modules]
    for module, program in zip(computing, programs, strict=True):
        if isinstance(program, ProgramError):
            facts[module.id]["no_benchmark_because"] = str(program)
        else:
            program.save(folder / module.module_file)
            facts[module.id]["benchmark"] = Path(module.module_file).stem
    if options.json:
        print_json({"folder": str(folder), "blocks": facts})
        return
    rows = [(f["id"], f.get("collective", f["block_type"]), f["op_count"], f["benchmark"] or "-") for f in facts]
    print_table(("block", "kind", "ops", "benchmark"), rows)
    for cause in filter(None, (each.get("no_benchmark_because") for each in facts)):
        print(f"no benchmark: {cause}")
    print(f"The benchmarks are in {folder}, and the blocks, their metadata and their graph in {folder / _BLOCKS}")
