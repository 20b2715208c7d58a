"""The programs to learn from: the mixed suite, blocks that are cut from imported networks, and thin products.

Run this to draw the blocks anew. They are kept in a file, since importing their networks takes minutes.
"""

import argparse
import json
import lzma
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random

import torch
from tqdm import tqdm

import mlir_rl
from measurements.networks import random_network
from mlir_rl.benchmarks import operators
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.kernel_list import kernel_list
from mlir_rl.benchmarks.mixed_suite import shape_of
from mlir_rl.benchmarks.sources import select
from mlir_rl.env.simulator import MACHINES
from mlir_rl.ir.screening import Generated
from mlir_rl.machine import core_count
from mlir_rl.search.structure import structured
from mlir_rl.tuning.blocks import cut

PATH = Path(__file__).with_name("blocks.xz")
_VALIDATION_EVERY = 16
_THIN_PRODUCTS = 250
_WITHOUT_CONSTANTS, _COLD = 0.15, 0.6
"""The shares of networks whose weights are arguments, and whose weights come from memory as a large network's do."""
_LEAST_ITERATIONS, _MOST_ITERATIONS = 2e3, 6e8


@cache
def programs(split: str = "train") -> list[Benchmark]:
    blocks = json.loads(lzma.decompress(PATH.read_bytes())).get(split, {})
    found = [*select("mixed", split), *(Benchmark(name, Generated(code)) for name, code in blocks.items())]
    return found + (_thin_products() if split == "train" else [])


def _thin_products() -> list[Benchmark]:
    """A few rows times a large matrix, as when a language model writes. Memory bounds them, and the suite has few."""
    random, found = Random(0), dict[tuple[int, ...], Benchmark]()
    taken = {*map(shape_of, (*kernel_list(), *select("mixed", "eval"), *programs("validation")))}
    names = {each.name for each in select("mixed", "train")}
    while len(found) < _THIN_PRODUCTS:
        unit = random.choice((1, 8, 64, 256))
        depth, columns = (round(2 ** random.uniform(9, 12.5) / unit) * unit for _ in range(2))
        benchmark = operators.matmul(random.choice((1, 1, 1, 1, 2, 3, 4, 6, 8)), depth, columns)
        if (shape := shape_of(benchmark)) not in taken and benchmark.name not in names:
            found[shape] = benchmark
    return list(found.values())


def blocks_of(seed: int) -> list[tuple[str, str, tuple[int, ...]]]:
    """The name, the text and the shape of each block of one random network."""
    torch.set_num_threads(1)
    module, shape = random_network(random := Random(seed))
    weights = dict(module.eval().named_parameters()) if random.random() < _WITHOUT_CONSTANTS else {}

    def network(x: torch.Tensor, given: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.func.functional_call(module, given, x)

    program = mlir_rl.from_torch(
        *((network, (torch.randn(shape), weights)) if weights else (module.eval(), torch.randn(shape)))
    )
    machine = replace(MACHINES["zen3"], caches=(0, 0, 0)) if random.random() < _COLD else MACHINES["zen3"]
    found = []
    for number, block in enumerate(cut(structured(program), machine)):
        iterations = max(each.iterations for each in block.program.operations.values())
        if _LEAST_ITERATIONS <= iterations <= _MOST_ITERATIONS:
            name = f"block_{seed}_{number}"
            found.append((name, block.program.code, shape_of(Benchmark(name, block.program))))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", type=int, default=192)
    count = parser.parse_args().networks
    with ProcessPoolExecutor(core_count()) as pool:
        drawn = list(tqdm(pool.map(blocks_of, range(count)), total=count, unit="network", mininterval=10))
    validation = [block for blocks in drawn[::_VALIDATION_EVERY] for block in blocks]
    held_out = {*map(shape_of, (*kernel_list(), *select("mixed", "eval"), *select("mixed", "validation")))}
    splits = {"validation": [block for block in validation if block[2] not in held_out]}
    held_out |= {shape for _, _, shape in validation}
    splits["train"] = [block for blocks in drawn for block in blocks if block[2] not in held_out]
    named = {split: {name: code for name, code, _ in blocks} for split, blocks in splits.items()}
    PATH.write_bytes(lzma.compress(json.dumps({"format": 1, **named}).encode()))
    print(f"{PATH}: {', '.join(f'{len(blocks)} for {split}' for split, blocks in splits.items())}")


if __name__ == "__main__":
    main()
