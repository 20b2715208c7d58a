"""Optimize einsum trees, each from an empty cache, and time them beside PyTorch."""

import argparse
import ctypes
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch._inductor import config as inductor

import mlir_rl
from mlir_rl.baselines.contender import TURN_SECONDS
from mlir_rl.benchmarks.primitives import EINSUM_TREES, einsum_tree
from mlir_rl.cli.output import print_table
from mlir_rl.evaluation.standing import CAP, standing
from mlir_rl.importers.einsum import Tree, parse_einsum
from mlir_rl.measure.leases import own_core
from mlir_rl.measure.timing import least_ns
from mlir_rl.units import duration

ROUNDS = 9
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


class Case(NamedTuple):
    program: mlir_rl.Program
    eager: Callable[..., Tensor]
    inputs: list[Tensor]


def tree_case(expression: str, sizes: tuple[int, ...]) -> Case:
    tree, program = parse_einsum(expression), einsum_tree(expression, sizes)

    def evaluate(node: Tree, leaves: tuple[Tensor, ...]) -> Tensor:
        if not node.children:
            return leaves[node.argument]
        operands = [part for child in node.children for part in (evaluate(child, leaves), list(child.dims))]
        return torch.einsum(*operands, list(node.dims))

    # PyTorch may leave intermediates in any layout that it likes, but the result is row-major, as ours is.
    inputs = [torch.randn(buffer.shape) for buffer in program.signature.arguments]
    return Case(program, lambda *leaves: evaluate(tree, leaves).contiguous(), inputs)


def compare(case: Case, budget: float) -> tuple[float, ...]:
    """The least seconds a call, for our kernel, eager PyTorch and `torch.compile`."""
    with tempfile.TemporaryDirectory() as os.environ["MLIR_RL_CACHE_DIR"]:
        result = mlir_rl.optimize(case.program, budget, progress=False)
    print(result.schedule, file=sys.stderr)
    functions = (result.kernel, case.eager, torch.compile(case.eager, dynamic=False))
    calls, expected = [partial(function, *case.inputs) for function in functions], case.eager(*case.inputs)
    for call in calls:
        torch.testing.assert_close(call(), expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))
    times = [math.inf] * len(calls)
    for _ in range(ROUNDS):
        with own_core():
            turns = [least_ns(call, TURN_SECONDS) / 1e9 for call in calls]
        times = list(map(min, times, turns))
    return tuple(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=600, help="seconds for each program")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the programs' names")
    options = parser.parse_args()
    # PyTorch allocates on each call, and should not pay for fresh pages each time.
    for parameter, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 2**31 - 1)):
        ctypes.CDLL(None).mallopt(parameter, value)
    inductor.compile_threads = 1
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    rows, timed = [], []
    for number, tree in enumerate(EINSUM_TREES):
        if re.search(options.only, name := f"einsum_tree_{number}"):
            torch.manual_seed(0)
            ours, *theirs = compare(tree_case(*tree), options.budget)
            rows.append((name, duration(ours * 1e9), *(f"{each / ours:.2f}" for each in (min(theirs), *theirs))))
            timed.append((ours, theirs))
            print(*rows[-1], file=sys.stderr)
    print_table(("program", "our time", "fastest peer / ours", "eager / ours", "torch.compile / ours"), rows)
    if found := standing(timed):
        print(f"\nAgainst the fastest peer: geometric mean {found.mean:.2f} (cap {CAP:g}), worst {found.worst:.2f}")


if __name__ == "__main__":
    main()
