"""What a training run ends with: the greedy policy beside random episodes, on programs kept from training."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlir_rl.agent.policy import Policy
from mlir_rl.agent.rollout import walk
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.env.environment import MlirRLEnv
from mlir_rl.errors import MlirRLError
from mlir_rl.evaluation.scores import Score, by_family, geomean, geomean_spread, score
from mlir_rl.files import read_json, write_text
from mlir_rl.measure.cache import toolchain
from mlir_rl.measure.leases import own_core

FORMAT_VERSION = 1
FILE_NAME = "summary.json"
_RANDOM_EPISODES = 2
_ROW_KEYS = ("name", "family", "status", "speedup", "schedule")
_TIMING_KEYS = ("speedup_spread", "time_ns", "root_time_ns", "detail")


def summarize(
    env: MlirRLEnv, policy: Policy, evaluation: Sequence[Benchmark], validation: Sequence[Benchmark], seed: int
) -> dict[str, Any]:
    greedy = _greedy(env, policy, evaluation, "Evaluating", careful=True)
    chooser = random.Random(seed)
    drawn = [(each, env.start(each).finish_randomly(chooser)) for each in evaluation for _ in range(_RANDOM_EPISODES)]
    blind = score(drawn, env.meter, env.menu.threads, "Random episodes", careful=False)
    validated = _greedy(env, policy, validation, "Validating", careful=False)
    blind_families = by_family(blind)
    return {
        "format": FORMAT_VERSION,
        "machine": "; ".join(sorted({env.meter.machine_for(each.program).key for each in evaluation})),
        "toolchain": toolchain(),
        "threads": env.menu.threads,
        "seed": seed,
        "geomean_speedup": geomean(greedy),
        "geomean_speedup_spread": geomean_spread(greedy),
        "worst_speedup": min((each.speedup for each in greedy if each.speedup), default=None),
        "random_geomean_speedup": geomean(blind),
        "random_geomean_speedup_spread": geomean_spread(blind),
        "validation_geomean_speedup": geomean(validated),
        "validation_geomean_speedup_spread": geomean_spread(validated),
        "failures": sum(each.status != "ok" for each in greedy),
        "random_failures": sum(each.status != "ok" for each in blind),
        "families": {
            family: {"geomean_speedup": geomean(scores), "random_geomean_speedup": geomean(blind_families[family])}
            for family, scores in by_family(greedy).items()
        },
        "benchmarks": [{key: getattr(each, key) for key in _ROW_KEYS} for each in greedy],
        "timings": {each.name: {key: getattr(each, key) for key in _TIMING_KEYS} for each in greedy},
    }


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    write_text(folder / FILE_NAME, json.dumps(summary, indent=2) + "\n")


def read_summary(folder: Path) -> dict[str, Any]:
    path = folder / FILE_NAME
    summary = read_json(path)
    if not isinstance(summary, dict) or summary.get("format") != FORMAT_VERSION:
        raise MlirRLError(f"{path}: it is no summary in format {FORMAT_VERSION}; a later release may have written it")
    return summary


def _greedy(env: MlirRLEnv, policy: Policy, benchmarks: Sequence[Benchmark], title: str, careful: bool) -> list[Score]:
    machines = [env.meter.machine_for(benchmark.program) for benchmark in benchmarks]
    with own_core():
        episodes = walk(policy, [env.start(benchmark) for benchmark in benchmarks], None, machines)
    planned = [(benchmark, episode.cursor.plan) for benchmark, episode in zip(benchmarks, episodes, strict=True)]
    return score(planned, env.meter, env.menu.threads, title, careful)
