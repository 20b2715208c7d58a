"""Time the faster schedules of this CPU's new records at one thread again, in turns.

A search measures one schedule after another, and a shared host changes speed between them by more than good schedules
differ. Held-out records are timed twice over, which shows how well anything could predict the first.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from timeit import timeit

import numpy as np
from tqdm import tqdm

from measurements.collect import own_path
from mlir_rl.compiler.buffers import aligned_empty
from mlir_rl.compiler.executable import Executable
from mlir_rl.ir.program import Program
from mlir_rl.ir.screening import Generated
from mlir_rl.machine import Target, core_count, host
from mlir_rl.measure.archive import Record, read_archive, write_archive
from mlir_rl.measure.leases import own_core
from mlir_rl.measure.timing import race
from mlir_rl.search.driver import known_plans

_SLOWEST_OVER_BEST = 2.2
_SECONDS = 0.4


def _ns(run: Callable[[], None]) -> int:
    return round(1e9 * timeit(run, number=1))


def retimed(record: Record) -> Record:
    program, slowest = Program.from_text(Generated(record.code)), _SLOWEST_OVER_BEST * min(record.times_ns.values())
    known = known_plans(program, [pair for pair in record.times_ns.items() if pair[1] <= slowest])
    texts, rough_ns = [str(plan.schedule) for plan, _ in known], [ns for _, ns in known]
    buffers = [
        aligned_empty(each.shape, each.dtype) for each in (*program.signature.inputs, *program.signature.results)
    ]
    for buffer in buffers:
        buffer[...] = np.random.default_rng(0).uniform(0.5, 1, buffer.shape)
    runs = []
    with own_core():
        for plan, _ in known:
            executable = Executable(plan, Target(host()))
            workspace = aligned_empty([executable.workspace_bytes])
            runs.append(partial(_ns, executable.bind([*buffers, workspace]).run))
        first, *second = (race(runs, rough_ns, _SECONDS) for _ in range(1 + (record.split != "train")))
    scale = np.median(np.divide(first, rough_ns))
    others = {text: round(ns * scale) for text, ns in record.times_ns.items()}
    first_ns, *second_ns = (others | dict(zip(texts, each, strict=True)) for each in (first, *second))
    return record.model_copy(update={"times_ns": first_ns, "second_times_ns": dict(*second_ns), "in_turns": True})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="the rest is left for the next call")
    end, archive = time.monotonic() + 60 * parser.parse_args().minutes, read_archive(own_path())
    records = archive.records
    places = [place for place, each in enumerate(records) if each.times_ns and each.threads == 1 and not each.in_turns]
    places.sort(key=lambda place: (records[place].split == "train", -place))
    pool = ProcessPoolExecutor(core_count(), get_context("spawn"))
    try:
        results = pool.map(retimed, [records[place] for place in places])
        for place, record in zip(tqdm(places, unit="program"), results, strict=True):
            records[place] = record
            if time.monotonic() > end:
                break
    finally:
        pool.shutdown(cancel_futures=True)
        write_archive(own_path(), archive)


if __name__ == "__main__":
    main()
