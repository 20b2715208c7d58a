"""Measure schedules on this CPU, and add them to its archive.

A program of the train split gets one race among the schedules that the policy and the cost model prefer, so that their
mistakes come to light. One of the validation split gets a search that the cost model has no part in, to judge the model
by. The programs that the archive has least of go first.
"""

import argparse
import re
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from random import Random

import numpy as np
from tqdm import tqdm

from measurements.programs import programs
from mlir_rl.agent.agent import Agent, load_agent
from mlir_rl.agent.checkpoint import SHIPPED
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.cost.model import CYCLES_PER_NS
from mlir_rl.env.actions import default_menu
from mlir_rl.machine import host
from mlir_rl.measure.archive import SUFFIX, Archive, Record, read_archive, write_archive
from mlir_rl.measure.cache import toolchain
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.leases import own_core
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Plan
from mlir_rl.search.driver import Batches, Budget, Search, Waits, run_together
from mlir_rl.search.evolution import Population, evolutionary
from mlir_rl.search.sketches import sketches
from mlir_rl.search.space import Space
from mlir_rl.search.sweep import with_other_register_tiles

FOLDER = Path(__file__).parent
_SAMPLES, _BRED, _FAVOURITES, _CHANGES, _SKETCHES, _REGISTER_TILES = 3, 40, 5, 6, 4, 6
_DOUBT = 0.15
_SLOWEST_OVER_BEST = 2.2
_CHEAP_NS = 2e6
"""A schedule that looks this quick joins a race however far behind it is, since the model must know bad ones too."""
_RACING_SECONDS = 0.3
_SEARCHED = 100

Times = dict[str, int]


def archives() -> Iterator[Archive]:
    return map(read_archive, sorted(FOLDER.glob(f"*{SUFFIX}")))


def own_path() -> Path:
    return FOLDER / (re.sub(r"[^0-9a-z]+", "-", host().key.lower()) + SUFFIX)


class _Doubtful(Space):
    """Its estimates have noise, so its sketches show whether the cost model was right to pass them over."""

    def estimate(self, plan: Plan) -> float:
        return super().estimate(plan) * self.random.lognormvariate(0, _DOUBT)


def preferred(space: Space) -> list[Plan]:
    """The policy's schedules, the model's favourites of different structures, and changes to both."""
    guide, threads, random = space.guide, space.menu.threads, space.random
    assert guide is not None
    population = Population(space)
    plans = [
        guide.likeliest(space.root, threads),
        *guide.samples(space.root, threads, _SAMPLES, random.getrandbits(32)),
    ]
    for plan in plans:
        population.add(plan)
    sketched = population.sketch(few=True)
    for number in range(_BRED):
        population.breed(number)
    favourites = population.leaders()[:_FAVOURITES]
    doubtful = _Doubtful(space.root.state.program, space.menu, random.getrandbits(32), space.target.machine, guide)
    others = chain.from_iterable(sketches(doubtful, few=True) for _ in range(_SKETCHES))
    plans += [*sketched[:2], *islice(others, _SKETCHES), *favourites]
    swept = [each for plan in (plans[0], *sketched[:2]) for each in with_other_register_tiles(space, plan)]
    plans += random.sample(swept, min(len(swept), _REGISTER_TILES))
    parents = [plans[0], *favourites[:3]]
    plans += [*(space.mutated(random.choice(parents)) for _ in range(_CHANGES)), space.uniform(), space.root]
    estimates = {plan: space.estimate(plan) for plan in {plan.schedule: plan for plan in plans}.values()}
    slowest = max(_SLOWEST_OVER_BEST * min(estimates.values()), _CHEAP_NS * CYCLES_PER_NS)
    return [plan for plan, cycles in estimates.items() if cycles < slowest]


def raced(plans: Sequence[Plan], threads: int, meter: Meter) -> Generator[list[Future[Measurement]], None, Times]:
    """A shared host changes speed by more than good schedules differ, so they are timed in turns."""
    if len(plans) < 2:
        return {}
    yield [race := meter.race(plans, threads, _RACING_SECONDS)]
    if race.result().status != "ok":
        tqdm.write(race.result().detail)
    return {str(plan.schedule): ns for plan, ns in zip(plans, race.result().race_ns, strict=False)}


def without_the_model(search: Search) -> Batches:
    batches = evolutionary(search)
    while True:
        with own_core():
            plans = next(batches)
        yield plans


def searched(space: Space, meter: Meter) -> Generator[list[Future[Measurement]], None, tuple[Times, Times]]:
    """The faster schedules race twice, which shows how well anything could predict the first times."""
    search = Search(space, meter, Budget(measurements=_SEARCHED), lambda: None, with_root=False)
    yield from search.running(without_the_model)
    rough = {str(each.plan.schedule): each.time_ns for each in search.ranked()}
    faster = [each.plan for each in search.ranked() if each.time_ns <= _SLOWEST_OVER_BEST * search.best.time_ns]
    first = yield from raced(faster, space.menu.threads, meter)
    second = yield from raced(faster, space.menu.threads, meter)
    if not first or not second:
        return {}, {}
    scale = float(np.median([ns / rough[text] for text, ns in first.items()]))
    others = {text: round(ns * scale) for text, ns in rough.items()}
    return others | first, others | second


def measured(
    benchmark: Benchmark, agent: Agent, meter: Meter, archive: Archive, split: str, threads: int, seed: int
) -> Waits:
    program, held_out = benchmark.program, split == "validation"
    space = Space(program, default_menu(threads), seed, host(), None if held_out else agent)
    if held_out:
        first, second = yield from searched(space, meter)
    else:
        with own_core():
            plans = preferred(space)
        first, second = (yield from raced(plans, threads, meter)), {}
    facts = {"name": benchmark.name, "split": split, "code": program.code, "toolchain": toolchain()}
    if first:
        times = dict(sorted(first.items()))
        archive.records.append(Record(**facts, threads=threads, times_ns=times, second_times_ns=second, in_turns=True))


def collect(agent: Agent, minutes: float, split: str = "train", threads: int = 1, seed: int = 0) -> None:
    path = own_path()
    archive = read_archive(path) if path.exists() else Archive(machine=host())
    known = Counter(each.name for each in archive.records if each.threads == threads)
    benchmarks = programs(split)
    benchmarks = sorted(Random(seed).sample(benchmarks, len(benchmarks)), key=lambda each: known[each.name])
    end = time.monotonic() + 60 * minutes
    with Meter(cache=False) as meter, suppress(KeyboardInterrupt):
        drawn = (each for each in benchmarks if time.monotonic() < end)
        searches = (measured(each, agent, meter, archive, split, threads, seed) for each in drawn)
        try:
            for _ in tqdm(run_together(searches, meter.workers + 1), unit="program", mininterval=10):
                pass
        finally:
            write_archive(path, archive)
    print(f"{path}: {sum(len(each.times_ns) for each in archive.records):,} measurements")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="after this, no new program is started")
    parser.add_argument("--split", choices=("train", "validation"), default="train")
    parser.add_argument("--policy", default=SHIPPED)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    collect(load_agent(options.policy), options.minutes, options.split, options.threads, options.seed)


if __name__ == "__main__":
    main()
