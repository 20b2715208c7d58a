"""Root times: the supplied ones that drive rewards, and those measured here."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.times_file import record_command
from mlir_rl.errors import ProgramError
from mlir_rl.machine import host
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.meter import Meter

_TRUSTED_RATIO = 2


class RootTimes:
    def __init__(self) -> None:
        self._warned = False

    def of(self, benchmark: Benchmark, measurement: Measurement) -> float | None:
        """The time that its reward is taken against. A supplied one stands for this machine's kind of CPU alone."""
        measured = measurement.root_ns
        if benchmark.supplied is None or measurement.simulated or measurement.machine != host():
            return measured
        supplied, json_file = benchmark.supplied.time_ns, benchmark.supplied.json_file
        if measured and not self._warned and max(supplied / measured, measured / supplied) > _TRUSTED_RATIO:
            self._warned = True
            warnings.warn(
                f"{json_file}: {benchmark.name} is listed at {supplied:,.0f} ns, and this machine measures "
                f"{measured:,} ns. Rewards use the listed times; to replace them, run: "
                f"{record_command(Path(benchmark.program.origin).parent, json_file)}",
                stacklevel=2,
            )
        return supplied


def record(benchmarks: Sequence[Benchmark], meter: Meter, afresh: bool = False) -> dict[str, int]:
    """Each root's time on this machine. Every program is read before any runs, so that a bad file shows at once."""
    programs = [benchmark.program for benchmark in benchmarks]
    futures = [meter.root(program, afresh) for program in programs]
    times = {}
    for benchmark, future in zip(tqdm(benchmarks, "Timing roots", delay=1), futures, strict=True):
        root = future.result()
        if root.time_ns is None:
            raise ProgramError(root.detail)
        times[benchmark.name] = root.time_ns
    return times
