"""The statuses of random masked episodes, on every split of the suite and on the hazard programs."""

import argparse
from collections import Counter
from pathlib import Path
from random import Random
from typing import cast

import gymnasium as gym
from tqdm import tqdm

from mlir_rl.benchmarks.sources import from_folder, select
from mlir_rl.benchmarks.splits import SPLITS
from mlir_rl.env.environment import MlirRLEnv
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.schedule import Plan

HAZARDS = Path(__file__).parents[1] / "tests" / "fixtures" / "hazards"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2000)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random, hazards = Random(options.seed), from_folder(HAZARDS)
    suite = [benchmark for split in SPLITS for benchmark in select(split=split)]
    drawn = [random.choice(suite if number % 4 else hazards) for number in range(options.episodes)]
    drawn.sort(key=lambda benchmark: benchmark.name)  # a worker keeps the inputs of its latest programs
    statuses: Counter[str] = Counter()
    with gym.make("mlir_rl:MlirRL-v1", threads=options.threads, cache=False) as wrapped:
        env = cast(MlirRLEnv, wrapped.unwrapped)
        plans = [Cursor(Plan.of(benchmark.program), env.menu).finish_randomly(random) for benchmark in drawn]
        for plan, future in zip(tqdm(plans), [env.meter.submit(plan, options.threads) for plan in plans], strict=True):
            measurement = future.result()
            statuses[measurement.status] += 1
            if measurement.status != "ok":
                tqdm.write(f"{measurement.status}: {measurement.detail}\n  {plan.schedule}")
    print(dict(statuses))


if __name__ == "__main__":
    main()
