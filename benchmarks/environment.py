"""How fast the environment steps, measures and starts, on one core."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import closing
from typing import cast

import gymnasium as gym
import numpy as np
import torch

from mlir_rl.agent.agent import load_agent
from mlir_rl.agent.checkpoint import SHIPPED
from mlir_rl.agent.rollout import finished, playing
from mlir_rl.cli.output import print_table
from mlir_rl.env.environment import MlirRLEnv
from mlir_rl.env.vector import MlirRLVectorEnv
from mlir_rl.machine import usable_cores

ID = "mlir_rl:MlirRL-v1"
MACHINES = ("host", "random")
START = f"""
import time
start = time.perf_counter()
import gymnasium
gymnasium.make("{ID}").reset(seed=0)
print(time.perf_counter() - start)
"""


def simulated_per_second(machine: str, stretches: int = 12, episodes: int = 300) -> str:
    """Random masked episodes through `gym.make`'s wrappers. A shared host changes speed, so they go in stretches."""
    with closing(gym.make(ID, measure="simulated", machine=machine)) as env:
        for benchmark in cast(MlirRLEnv, env.unwrapped).benchmarks:
            env.reset(seed=0, options={"benchmark": benchmark.name})
        random, steps, rates = np.random.default_rng(0), 0, []
        for _ in range(stretches):
            start = time.perf_counter()
            for _ in range(episodes):
                (_, info), ended = env.reset(), False
                while not ended:
                    legal = info["action_mask"].nonzero()[0]
                    *_, ended, _, info = env.step(legal[int(random.random() * len(legal))])
                    steps += 1
            rates.append(episodes / (time.perf_counter() - start))
    length = steps / stretches / episodes
    return f"{statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f}), of {length:.0f} steps each"


def policy_episodes_per_second(measure: str, rounds: int) -> float:
    """The shipped policy's samples, in a vector environment, with the policy's own time included."""
    with closing(
        cast(MlirRLVectorEnv, gym.make_vec(ID, 44, lockstep=True, split="validation", cache=False, measure=measure))
    ) as envs:
        env, policy, random = envs.envs[0], load_agent(SHIPPED).policy, torch.Generator().manual_seed(0)
        names = [benchmark.name for benchmark in env.benchmarks]
        finished(playing(policy, envs, names, random))  # it times the roots
        start = time.perf_counter()
        endings = [each for _ in range(rounds) for each in finished(playing(policy, envs, names, random)).endings]
        return sum(each["status"] == "ok" for each in endings) / (time.perf_counter() - start)


def cache_hit_seconds() -> float:
    """The whole last step of an episode whose schedule has been measured before."""
    with closing(gym.make(ID)) as wrapped:
        env, times = cast(MlirRLEnv, wrapped.unwrapped), []
        for _ in range(200):
            env.reset(options={"benchmark": env.benchmarks[1].name})
            env.apply("fuse(operation_0)")
            env.apply("vectorize(d1=16, d0=4)")
            start = time.perf_counter()
            if env.apply("stop")[4]["cached"]:
                times.append(time.perf_counter() - start)
        return statistics.median(times)


def main() -> None:
    os.sched_setaffinity(0, usable_cores()[:1])
    torch.set_num_threads(1)
    starts = [float(subprocess.check_output([sys.executable, "-c", START])) for _ in range(5)]
    rows = [
        *((f"simulated random episodes a second, machine={name}", simulated_per_second(name)) for name in MACHINES),
        ("simulated episodes of the policy a second", f"{policy_episodes_per_second('simulated', 40):.0f}"),
        ("uncached, checked episodes of the policy a second", f"{policy_episodes_per_second('local', 5):.1f}"),
        ("last step on a cache hit (ms)", f"{cache_hit_seconds() * 1e3:.2f}"),
        ("import, gym.make and reset (s)", f"{statistics.median(starts):.2f}"),
    ]
    print_table(("one core", ""), rows)


if __name__ == "__main__":
    main()
