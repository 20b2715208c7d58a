"""How long a network takes to load, and how loading, an episode and compiling grow with its length."""

import argparse
import os
import resource
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from random import Random

import mlir_rl
from mlir_rl.benchmarks import layers
from mlir_rl.benchmarks.sources import select
from mlir_rl.cli.output import print_table
from mlir_rl.compiler.kernel import compile
from mlir_rl.env.actions import default_menu
from mlir_rl.env.observation import Observer
from mlir_rl.ir.builder import Builder
from mlir_rl.ir.program import Program
from mlir_rl.machine import host
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.schedule import Plan


def chain(length: int) -> str:
    build = Builder(has_weights=True)
    value = build.argument(64, 256)
    for _ in range(length):
        value = layers.relu(build, layers.linear(build, value, 256))
    return build.text(value)


def elementwise_chain(length: int) -> str:
    """Every op reads the argument. The ops are drawn at random, so that no stretch of them repeats."""
    build, random = Builder(), Random(0)
    value = first = build.argument(8, 8)
    for _ in range(length):
        value = build.named(random.choice(["add", "sub", "mul", "max"]), [value, first], build.empty((8, 8)))
    return build.text(value)


def matmul_chain(length: int) -> str:
    """A fill and a matmul for each layer, of random widths."""
    build, random = Builder(has_weights=True), Random(0)
    value = build.argument(32, 32)
    for _ in range(length // 2):
        width = random.choice([32, 48, 64, 96])
        value = build.named("matmul", [value, build.parameter(value.shape[1], width)], build.filled((32, width)))
    return build.text(value)


def compile_seconds(text: str, step: str) -> float:
    """CPU time, with `step` as the schedule of every op."""
    program = Program.from_text(text)
    schedule = "; ".join(f"{tag}: {step}" for tag in reversed(list(program.operations))) if step else None
    start = time.process_time()
    compile(program, schedule)
    return time.process_time() - start


def print_compile_times() -> None:
    compile_seconds(elementwise_chain(2), "")  # the first one pays for starting LLVM
    rows = []
    for name, write in (("elementwise", elementwise_chain), ("matmuls with fills", matmul_chain)):
        for step in ("", "vectorize(d1=8)"):
            short, long = (compile_seconds(write(length), step) for length in (100, 1000))
            rows.append((name, step or "none", f"{short:.2f}", f"{long:.2f}", f"{long / short:.1f}"))
    print_table(("compiling a chain", "schedule", "100 ops (CPU s)", "1,000 ops (CPU s)", "ratio"), rows)


def first_answer_cost(layer_count: int) -> tuple[float, float]:
    """Seconds from `from_torch` on, and the megabytes that it adds to this process's peak. No two layers are alike."""
    import torch

    widths = pairwise(range(64, 65 + layer_count))
    parts = (each for pair in widths for each in (torch.nn.Conv2d(*pair, 3, padding=1), torch.nn.GELU()))
    module, example = torch.nn.Sequential(*parts), torch.randn(1, 64, 14, 14)
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with tempfile.TemporaryDirectory() as os.environ["MLIR_RL_CACHE_DIR"]:
        mlir_rl.optimize(mlir_rl.from_torch(module, example), 0, progress=False).kernel(example)
    return time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3


def print_first_answer_costs() -> None:
    # A spawned process would start with this one's peak memory as its own, and so hide what it adds.
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as pool:
        pairs = zip(("seconds", "MB"), *pool.map(first_answer_cost, (8, 80)), strict=True)
        rows = [(title, f"{short:.1f}", f"{long:.1f}", f"{long / short:.1f}") for title, short, long in pairs]
    print_table(("a first answer", "8 convolutions", "80 convolutions", "ratio"), rows)


def episodes(program: Program, count: int) -> None:
    """Random, with every observation, and unmeasured."""
    menu, random = default_menu(), Random(0)
    for _ in range(count):
        observer, cursor = Observer(menu, host()), Cursor(Plan.of(program), menu)
        while not cursor.done:
            observer.observe(cursor)
            cursor.choose(random.choice(cursor.choice.options))


def seconds(*works: Callable[[], object]) -> list[float]:
    """The least time of each. They take turns, so that a change of the host's speed does not pass for growth."""
    turns = [[timeit.timeit(work, "import gc; gc.enable()", number=1) for work in works] for _ in range(5)]
    return [min(times) for times in zip(*turns, strict=True)]


def peak_megabytes(load: Callable[[], Program]) -> float:
    """Of loading a program and playing one episode on it."""
    tracemalloc.start()
    episodes(load(), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="more programs to time the loading of")
    parser.add_argument("--layers", type=int, default=50, help="of the shorter program, with four ops each")
    options = parser.parse_args()
    loads = {b.name: partial(Program.from_text, str(b.source)) for b in select("models", "eval")}
    loads |= {file.name: partial(Program.from_file, file) for file in options.files}
    times = zip(loads, seconds(*loads.values()), strict=True)
    print_table(("program", "loads in (s)"), [(name, f"{each:.2f}") for name, each in times])
    short, long = (partial(Program.from_text, chain(length)) for length in (options.layers, 10 * options.layers))
    ten_short, one_long = seconds(partial(episodes, short(), 10), partial(episodes, long(), 1))
    figures = {
        "loading (s)": seconds(short, long),
        "an episode (s)": [ten_short / 10, one_long],
        "Python's peak memory (MB)": [peak_megabytes(short), peak_megabytes(long)],
    }
    rows = [(title, f"{a:.3g}", f"{b:.3g}", f"{b / a:.1f}") for title, (a, b) in figures.items()]
    print_table(("", f"{4 * options.layers} ops", f"{40 * options.layers} ops", "ratio"), rows)
    print_compile_times()
    print_first_answer_costs()


if __name__ == "__main__":
    main()
