"""Train a policy as the shipped one was trained. Run the same command again to go on after an interruption."""

import argparse
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, count, repeat
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter

from mlir_rl.agent import checkpoint
from mlir_rl.agent.agent import Agent
from mlir_rl.cli.output import exit_on_bad_input
from mlir_rl.cost.model import SHIPPED_PATH
from mlir_rl.env.actions import default_menu
from mlir_rl.errors import MlirRLError
from mlir_rl.machine import core_count
from mlir_rl.process import seldom_collecting
from recipe.imitating import imitate, search
from recipe.measuring import correct, reinforce
from recipe.simulating import simulate, simulate_from_scratch, validation_speedup
from recipe.stretch import Stretch, Work, on_every_core
from recipe.tasks import Task, measured_tasks, read_programs

VARIANTS: dict[str, list[tuple[Work, float]]] = {
    "whole": [
        *((search, 0.05), (imitate, 0.035), (simulate, 0.04), (correct, 0.23)),
        *((search, 0.115), (imitate, 0.07), (simulate, 0.18), (correct, 0.09)),
        *((simulate, 0.16), (reinforce, 0.03)),
    ],
    "imitation": [(search, 0.55), (imitate, 0.45)],
    "simulator": [(simulate_from_scratch, 1)],
}
"""Each step of the first round, with its share of the time."""
LATER_ROUND: list[tuple[Work, float]] = [(correct, 0.36), (search, 0.14), (simulate, 0.47), (reinforce, 0.03)]
_MEASURING = (correct, reinforce)
_HIDDEN = 160
_LONGEST_SECONDS = 900
_TASKS = TypeAdapter(list[Task])


def stretches(steps: list[tuple[Work, float]], seconds: float, seeds: Iterator[int]) -> Iterator[tuple[Work, Stretch]]:
    done = defaultdict[Work, float](float)
    for work, share in steps:
        total = sum(part for other, part in steps if other is work)
        parts = 1 if work in _MEASURING else math.ceil(share * seconds / _LONGEST_SECONDS)
        for _ in range(parts):
            start = done[work]
            done[work] += share / parts / total
            yield work, Stretch(share * seconds / parts, start, min(1, done[work]), next(seeds))


def run(path: Path, variant: str, hours: list[float]) -> Agent:
    """A round for each of `hours`. `path` holds the networks and the tasks, and is replaced after each stretch."""
    torch.manual_seed(0)
    settings = {"variant": variant, "hours": hours, "cores": core_count()}
    agent, tasks, done = Agent.untrained(default_menu(), _HIDDEN), list[Task](), 0
    if path.exists():
        saved = checkpoint.load(path)
        started = saved.get("recipe", {})
        if started != settings | {"hours": hours[: len(started.get("hours", ()))]}:
            raise MlirRLError(f"{path}: it was started with {started}, not {settings}")
        agent, tasks = Agent.restored(path, saved, agent.menu), _TASKS.validate_json(saved["tasks"])
        done = saved["stretches"]
    seeds = count(1)
    plan = [
        (work, stretch, not place and steps != VARIANTS["simulator"])
        for steps, each in zip(chain([VARIANTS[variant]], repeat(LATER_ROUND)), hours, strict=False)
        for place, (work, stretch) in enumerate(stretches(steps, 3600 * each / core_count(), seeds))
    ]
    for number, (work, stretch, renews_tasks) in enumerate(plan[done:], done + 1):
        start = time.monotonic()
        read_programs()
        tasks = measured_tasks() if renews_tasks else tasks
        tasks = work(agent, tasks, stretch) if work in _MEASURING else on_every_core(work, agent, tasks, stretch)
        state = {"recipe": settings, "stretches": number, "tasks": _TASKS.dump_json(tasks).decode()}
        checkpoint.save(path, agent.contents() | state)
        facts = f"{len(tasks):,} tasks, simulated speedup {validation_speedup(agent):.2f}"
        print(f"{number} of {len(plan)}, {work.__name__}: {facts}, {time.monotonic() - start:.0f} s", flush=True)
    return agent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it then serves as a policy, like a run's folder")
    parser.add_argument(
        "--hours", type=float, nargs="+", default=[2.3], help="core-hours of each round; a finished run can get more"
    )
    parser.add_argument("--variant", choices=VARIANTS, default="whole")
    parser.add_argument("--ship", action="store_true", help="write the policy and its cost model into the package")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with exit_on_bad_input(), seldom_collecting():
        if not all(0 < each < math.inf for each in options.hours):
            raise MlirRLError(f"--hours takes numbers above 0, not {options.hours}")
        options.folder.mkdir(parents=True, exist_ok=True)
        agent = run(options.folder / checkpoint.FILE_NAME, options.variant, options.hours)
    if options.ship:
        policy = {key: value for key, value in agent.contents().items() if key != "cost_model"}
        checkpoint.save(checkpoint.locate(checkpoint.SHIPPED), policy)
        np.savez(SHIPPED_PATH, *agent.cost_model.model.parameters)


if __name__ == "__main__":
    main()
