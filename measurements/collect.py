"""Measure schedules on this CPU, and add them to its archive.

Programs of the train split get the policy's schedules, sketches, random schedules, and changes to the fastest. Those
of the validation split get a search that the cost model has no part in, to judge the model by. The programs that the
archive has least of go first.
"""

import argparse
import re
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from random import Random

from tqdm import tqdm

from mlir_rl.agent.agent import Agent, load_agent
from mlir_rl.agent.checkpoint import SHIPPED
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.sources import select
from mlir_rl.env.actions import default_menu
from mlir_rl.machine import host
from mlir_rl.measure.archive import SUFFIX, Archive, Record, read_archive, write_archive
from mlir_rl.measure.cache import toolchain
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.leases import own_core
from mlir_rl.measure.meter import Meter
from mlir_rl.search.driver import Batches, Budget, Search, run_together
from mlir_rl.search.evolution import evolutionary
from mlir_rl.search.sketches import sketches
from mlir_rl.search.space import Space

FOLDER = Path(__file__).parent
_BATCH, _CHILDREN = 8, 24
_MOST_FLOPS_OF_A_ROOT = 1e8
"""The root of a larger program would cost more than all of its schedules."""


def archives() -> Iterator[Archive]:
    return map(read_archive, sorted(FOLDER.glob(f"*{SUFFIX}")))


def own_path() -> Path:
    return FOLDER / (re.sub(r"[^0-9a-z]+", "-", host().key.lower()) + SUFFIX)


def around_the_policy(search: Search) -> Batches:
    """Half of the changes are those that the cost model likes best, so that its mistakes come to light."""
    space, guide, threads = search.space, search.space.guide, search.space.menu.threads
    assert guide is not None
    with own_core():
        sampled = search.untried(guide.samples(space.root, threads, 2 * _BATCH, space.random.getrandbits(32)))
        sketched = sorted(sketches(space), key=space.estimate)
        plans = [*sketched[:2], guide.likeliest(space.root, threads), *sampled[:_BATCH], space.uniform(), space.fused()]
        plans += space.random.sample(sketched, min(3, len(sketched)))
    while True:
        yield plans
        with own_core():
            parents = [each.plan for each in search.ranked()[:4]]
            children = search.untried([space.mutated(space.random.choice(parents)) for _ in range(_CHILDREN)])
            plans = children[: _BATCH // 2] + sorted(children[_BATCH // 2 :], key=space.estimate)[: _BATCH // 2]


def without_the_model(search: Search) -> Batches:
    batches = evolutionary(search)
    while True:
        with own_core():
            plans = next(batches)
        yield plans


def measured(
    benchmark: Benchmark, agent: Agent, meter: Meter, options: argparse.Namespace, records: list[Record]
) -> Iterator[list[Future[Measurement]]]:
    program, threads, held_out = benchmark.program, options.threads, options.split == "validation"
    if with_root := program.flops < _MOST_FLOPS_OF_A_ROOT:
        yield [root := meter.root(program)]
        if root.result().status != "ok":
            return
    space = Space(program, default_menu(threads), options.seed, host(), None if held_out else agent)
    search = Search(space, meter, Budget(measurements=options.measurements), lambda: None, with_root)
    yield from search.running(without_the_model if held_out else around_the_policy)
    plans = {str(each.plan.schedule): each for each in search.ranked()}
    record = Record(
        name=benchmark.name,
        split=options.split,
        code=program.code,
        threads=threads,
        toolchain=toolchain(),
        times_ns={text: int(each.time_ns) for text, each in sorted(plans.items())},
    )
    records += [record] * (len(plans) > 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="after this, no new program is started")
    parser.add_argument("--split", choices=("train", "validation"), default="train")
    parser.add_argument("--suite", default="mixed")
    parser.add_argument("--measurements", type=int, default=36, help="for each program")
    parser.add_argument("--policy", default=SHIPPED)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    path = own_path()
    archive = read_archive(path) if path.exists() else Archive(machine=host())
    known = Counter(each.name for each in archive.records if each.threads == options.threads)
    benchmarks = select(options.suite, options.split)
    benchmarks = sorted(Random(options.seed).sample(benchmarks, len(benchmarks)), key=lambda each: known[each.name])
    agent, end = load_agent(options.policy), time.monotonic() + 60 * options.minutes
    with Meter(cache=False) as meter:
        drawn = (each for each in benchmarks if time.monotonic() < end)
        searches = (measured(each, agent, meter, options, archive.records) for each in drawn)
        try:
            for _ in tqdm(run_together(searches, meter.workers + 1), unit="program"):
                pass
        finally:
            write_archive(path, archive)
    print(f"{path}: {sum(len(each.times_ns) for each in archive.records):,} measurements")


if __name__ == "__main__":
    main()
