"""The steps that run kernels: correcting the simulator, and reinforcement learning on measured rewards."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from measurements.collect import FOLDER
from measurements.fit import fitted
from measurements.programs import programs
from mlir_rl.agent import checkpoint
from mlir_rl.agent.agent import Agent
from mlir_rl.agent.trainer import Trainer
from mlir_rl.env.environment import MlirRLEnv
from mlir_rl.machine import ISA_VARIABLE, core_count, host
from mlir_rl.registry import DEFAULT_ID, presets
from recipe.simulating import CONFIG
from recipe.stretch import Stretch
from recipe.tasks import Task, measured_tasks

_MEASURED = replace(
    CONFIG, lr=3e-5, benchmarks_per_update=16, episodes_per_benchmark=4, ent_coef=0, self_imitation=0, batches_ahead=1
)
_EPISODES_PER_CORE_SECOND = 8
_MOST_FLOPS = 2e8
"""A reward needs the root's time, and a larger program's root takes longer than many episodes."""


def correct(agent: Agent, tasks: list[Task], stretch: Stretch) -> list[Task]:
    """Race what the policy prefers, add that to this CPU's archives, and fit the cost model anew."""
    known = measured_tasks()
    shares = {("native", 1): 3, ("native", 2): int(core_count() > 1), ("avx2", 1): int(host().vector_bytes > 32)}
    with _saved(agent) as path:
        for (isa, threads), share in filter(lambda pair: pair[1], shares.items()):
            minutes = stretch.seconds / 60 * share / sum(shares.values())
            options = (f"--policy={path}", f"--minutes={minutes}", f"--threads={threads}", f"--seed={stretch.seed}")
            command = [sys.executable, "-m", "measurements.collect", *options]
            subprocess.run(command, check=True, cwd=FOLDER.parent, env=os.environ | {ISA_VARIABLE: isa})
    agent.cost_model.take(fitted().parameters)
    return tasks + [each for each in measured_tasks() if each not in known]


def reinforce(agent: Agent, tasks: list[Task], stretch: Stretch) -> list[Task]:
    """With the public trainer, on this CPU and one thread. Its rate is low, since these rewards are few and noisy."""
    small = [each for each in programs() if each.program.flops < _MOST_FLOPS]
    with _saved(agent) as path, closing(MlirRLEnv(**presets()[DEFAULT_ID])) as env:
        trainer = Trainer(env.variant(small, None), _MEASURED, stretch.seed, path.parent, init=str(path))
        trainer.train(math.ceil(_EPISODES_PER_CORE_SECOND * core_count() * stretch.seconds))
    agent.load(trainer.agent.contents())
    return tasks


@contextmanager
def _saved(agent: Agent) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save(path := Path(folder, "start.pt"), agent.contents())
        yield path
