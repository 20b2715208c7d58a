"""How fast the environment steps, measures and starts, on one core."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch

from mlir_rl.agent.agent import load_agent
from mlir_rl.agent.rollout import walk
from mlir_rl.benchmarks.roots import record
from mlir_rl.cli.output import print_table
from mlir_rl.env.environment import MlirRLEnv
from mlir_rl.machine import usable_cores
from mlir_rl.measure.job import Measurement

ID = "mlir_rl:MlirRL-v0"
START = f"""
import time
start = time.perf_counter()
import gymnasium
gymnasium.make("{ID}").reset(seed=0)
print(time.perf_counter() - start)
"""


def steps_per_second(seconds: float = 5) -> float:
    """Random masked steps through `gym.make`'s wrappers, resets included, with measuring left out."""
    unmeasured: Future[Measurement] = Future()
    unmeasured.set_result(Measurement("ok", 1, root_ns=1))
    with closing(gym.make(ID)) as wrapped:
        env: Any = wrapped.unwrapped
        env.meter.submit = lambda *_: unmeasured
        for benchmark in env.benchmarks:
            wrapped.reset(options={"benchmark": benchmark.name})
        random, steps, start = np.random.default_rng(0), 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            legal = env.action_masks().nonzero()[0]
            if wrapped.step(legal[int(random.random() * len(legal))])[2]:
                wrapped.reset()
            steps += 1
        return steps / (time.perf_counter() - start)


def policy_episodes_per_second(path: Path, episodes: int = 200) -> float:
    with closing(gym.make(ID, split="validation", cache=False)) as wrapped:
        env, policy = cast(MlirRLEnv, wrapped.unwrapped), load_agent(path).policy
        record(env.benchmarks, env.meter)
        random, checked, start = torch.Generator().manual_seed(0), 0, time.perf_counter()
        for number in range(episodes):
            (episode,) = walk(policy, [env.start(env.benchmarks[number % len(env.benchmarks)])], random)
            checked += env.measure(episode.cursor.plan).result().status == "ok"
        return checked / (time.perf_counter() - start)


def cache_hit_seconds() -> float:
    """The whole last step of an episode whose schedule has been measured before."""
    with closing(gym.make(ID)) as wrapped:
        env, times = cast(MlirRLEnv, wrapped.unwrapped), []
        for _ in range(200):
            env.reset(options={"benchmark": env.benchmarks[1].name})
            env.apply("fuse(operation_0)")
            start = time.perf_counter()
            if env.apply("vectorize(d1=16, d0=4)")[4]["cached"]:
                times.append(time.perf_counter() - start)
        return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="checkpoint.pt of a finished `python train.py`")
    options = parser.parse_args()
    os.sched_setaffinity(0, usable_cores()[:1])
    torch.set_num_threads(1)
    starts = [float(subprocess.check_output([sys.executable, "-c", START])) for _ in range(5)]
    rows = [
        ("steps a second, unmeasured", f"{steps_per_second():,.0f}"),
        ("uncached, checked episodes a second", f"{policy_episodes_per_second(options.checkpoint):.1f}"),
        ("last step on a cache hit (ms)", f"{cache_hit_seconds() * 1e3:.2f}"),
        ("import, gym.make and reset (s)", f"{statistics.median(starts):.2f}"),
    ]
    print_table(("one core", ""), rows)


if __name__ == "__main__":
    main()
