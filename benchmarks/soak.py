"""Play many uncached random episodes on small programs, and watch memory, open files and processes."""

import argparse
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from random import Random
from typing import cast

import gymnasium as gym
import numpy as np
import psutil

from mlir_rl.benchmarks import operators
from mlir_rl.cli.output import count
from mlir_rl.env.environment import MlirRLEnv

_PROGRAMS = 200
"""More than a worker keeps, so that it also loads and drops them."""
_STRETCHES = 10


def write_programs(folder: Path) -> list[Path]:
    random = Random(0)
    for number in range(_PROGRAMS):
        m, n, k = (random.randint(3, 48) for _ in range(3))
        benchmark = operators.matmul(m, n, k) if number % 2 else operators.add(m, n, k)
        benchmark.program.save(folder / f"{number}.mlir")
    return sorted(folder.glob("*.mlir"))


def play(env: MlirRLEnv, random: np.random.Generator) -> str:
    env.reset(seed=int(random.integers(1 << 30)))
    while not (step := env.step(random.choice(np.flatnonzero(env.action_masks()))))[2]:
        pass
    return step[4]["status"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=count, default=20_000)
    episodes = parser.parse_args().episodes
    this, random, statuses, workers = psutil.Process(), np.random.default_rng(0), Counter[str](), set()
    with tempfile.TemporaryDirectory() as folder:
        files = write_programs(Path(folder))
        with closing(gym.make("mlir_rl:MlirRL-v0", files=files, cache=False)) as env:
            for _ in range(_STRETCHES):
                most = np.zeros((2, 2))
                for number in range(episodes // _STRETCHES):
                    statuses[play(cast(MlirRLEnv, env.unwrapped), random)] += 1
                    if number % 20 == 0:
                        workers.update(children := this.children())
                        uses = [(each.memory_info().rss / 2**20, each.num_fds()) for each in (this, *children)]
                        most = np.maximum(most, [uses[0], np.sum([(0, 0), *uses[1:]], 0)])
                own, theirs = (f"{mib:.0f} MiB and {open_files:.0f} open files" for mib, open_files in most)
                print(f"{statuses.total()} episodes: at most {own} here, {theirs} in workers", flush=True)
    print(f"{dict(statuses)}; {len(workers)} workers started, {sum(each.is_running() for each in workers)} left")


if __name__ == "__main__":
    main()
