"""How fast one worker, two workers and Ray measure the same schedules, and how many workers one trainer keeps busy."""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from random import Random
from typing import cast

import gymnasium as gym

from mlir_rl.agent.agent import load_agent
from mlir_rl.agent.checkpoint import SHIPPED
from mlir_rl.agent.ppo import PPOConfig
from mlir_rl.agent.trainer import Trainer
from mlir_rl.benchmarks.roots import record
from mlir_rl.benchmarks.sources import select
from mlir_rl.cli.output import print_table
from mlir_rl.env.environment import MlirRLEnv
from mlir_rl.machine import Machine, host
from mlir_rl.measure.job import Job, Measurement
from mlir_rl.measure.meter import Meter, measurer_for
from mlir_rl.schedule.schedule import Plan

_POOLS = {"one local worker": ("local", 1), "two local workers": ("local", 2), "two Ray workers": ("ray", 2)}
_PROGRAMS, _SAMPLES, _ROUNDS = 24, 4, 3
_SIMULATED_EPISODES = 640


def measurements_per_second() -> dict[str, float]:
    """The pools take turns, and each counts with its median round."""
    benchmarks, agent = Random(0).sample(select(split="validation"), _PROGRAMS), load_agent(SHIPPED)
    sampled = (plan for each in benchmarks for plan in agent.samples(Plan.of(each.program), 1, _SAMPLES, 0))
    plans = list({(plan.state.program, plan.schedule): plan for plan in sampled}.values())
    meters = {name: Meter(False, workers, None, measurer_for(kind, None)) for name, (kind, workers) in _POOLS.items()}
    rates: dict[str, list[float]] = {name: [] for name in meters}
    for meter in meters.values():
        record(benchmarks, meter)
    for _ in range(_ROUNDS):
        for name, meter in meters.items():
            start = time.perf_counter()
            checked = sum(future.result().status == "ok" for future in [meter.submit(plan) for plan in plans])
            rates[name].append(checked / (time.perf_counter() - start))
    for meter in meters.values():
        meter.close()
    return {name: statistics.median(each) for name, each in rates.items()}


class Simulated:
    """A `Measurer` whose workers sleep for as long as a real one takes on average, and use no core."""

    def __init__(self, seconds: float, workers: int | None, *_: object) -> None:
        self.workers, self._seconds, self._random = workers or 1, seconds, Random(0)
        self._threads = ThreadPoolExecutor(workers)

    def machines(self) -> list[Machine]:
        return [host()]

    def warm_up(self, jobs: int) -> None:
        pass

    def submit(self, job: Job) -> Future[Measurement]:
        return self._threads.submit(self._measure, self._seconds if job.schedule else 0)

    def close(self) -> None:
        self._threads.shutdown()

    def _measure(self, seconds: float) -> Measurement:
        time.sleep(seconds * self._random.uniform(0.5, 1.5))
        return Measurement("ok", self._random.randint(1000, 2000))


def busy_workers(seconds: float, workers: int, batches_ahead: int) -> float:
    """How many are measuring, on average, while the default trainer runs."""
    with closing(gym.make("mlir_rl:MlirRL-v1")) as wrapped, tempfile.TemporaryDirectory() as folder:
        env = cast(MlirRLEnv, wrapped.unwrapped)
        env.meter = Meter(False, workers, None, partial(Simulated, seconds))
        record(env.benchmarks, env.meter)
        trainer = Trainer(env, PPOConfig(batches_ahead=batches_ahead), 0, Path(folder))
        episodes, start = min(_SIMULATED_EPISODES, 64 * workers), time.perf_counter()
        trainer.train(episodes)
        return episodes * seconds / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", type=int, nargs="*", default=[4, 8, 16, 32], metavar="WORKERS")
    options = parser.parse_args()
    rates = measurements_per_second()
    print_table(("pool", "measurements a second"), ((name, f"{rate:.1f}") for name, rate in rates.items()))
    seconds = 1 / rates["one local worker"]
    rows = [(n, *(f"{busy_workers(seconds, n, ahead):.1f}" for ahead in (0, 1))) for n in options.simulated]
    print_table(("simulated workers", "busy", "busy with agent.batches_ahead=1"), rows)


if __name__ == "__main__":
    main()
