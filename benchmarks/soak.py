"""Play many uncached random episodes on small programs, and watch memory, open files and processes."""

import argparse
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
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


def play(shared: MlirRLEnv, seed: int) -> str:
    env = shared.fork()
    env.reset(seed=seed)
    while not (step := env.step(env.np_random.choice(np.flatnonzero(env.action_masks()))))[2]:
        pass
    return step[4]["status"]


def held_by(processes: list[psutil.Process]) -> tuple[float, int]:
    """MiB and open files. A worker may be replaced while it is looked at."""
    mib, open_files = 0.0, 0
    for process in processes:
        with suppress(psutil.Error):
            mib, open_files = mib + process.memory_info().rss / 2**20, open_files + process.num_fds()
    return mib, open_files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=count, default=20_000)
    episodes = parser.parse_args().episodes
    this, statuses, workers, stretch = psutil.Process(), Counter[str](), set(), max(1, episodes // _STRETCHES)
    with tempfile.TemporaryDirectory() as folder:
        files = write_programs(Path(folder))
        env = cast(MlirRLEnv, gym.make("mlir_rl:MlirRL-v1", files=files, cache=False).unwrapped)
        with closing(env), ThreadPoolExecutor(env.meter.workers) as players:
            for first in range(0, episodes, stretch):
                most = np.zeros((2, 2))
                for number, status in enumerate(players.map(partial(play, env), range(first, first + stretch))):
                    statuses[status] += 1
                    if number % 20 == 0:
                        workers.update(children := this.children())
                        most = np.maximum(most, [held_by([this]), held_by(children)])
                own, theirs = (f"{mib:.0f} MiB and {open_files:.0f} open files" for mib, open_files in most)
                print(f"{statuses.total()} episodes: at most {own} here, {theirs} in workers", flush=True)
    print(f"{dict(statuses)}; {len(workers)} workers started, {sum(each.is_running() for each in workers)} left")


if __name__ == "__main__":
    main()
