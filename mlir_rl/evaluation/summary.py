"""What a training run ends with: the greedy policy beside random episodes, on programs kept from training."""

import json
import random
from collections.abc import Sequence
from itertools import compress, cycle
from pathlib import Path
from typing import Any

from mlir_rl.agent.agent import Agent
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.errors import MlirRLError
from mlir_rl.evaluation.scores import geomean, geomean_spread, score
from mlir_rl.files import read_json, write_text
from mlir_rl.measure.cache import toolchain
from mlir_rl.measure.leases import own_core
from mlir_rl.measure.meter import BRIEF_SECONDS, Meter
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.schedule import Plan

FORMAT_VERSION = 1
FILE_NAME = "summary.json"
_RANDOM_EPISODES = 2
_ROW_KEYS = ("status", "speedup", "schedule")
_TIMING_KEYS = ("speedup_spread", "time_ns", "root_time_ns", "detail")


def summarize(
    agent: Agent, meter: Meter, evaluation: Sequence[Benchmark], validation: Sequence[Benchmark], seed: int
) -> dict[str, Any]:
    threads, chooser = agent.menu.threads, random.Random(seed)
    greedy = score(_likeliest(agent, meter, evaluation), meter, threads, "Evaluating")
    drawn = [
        Cursor(Plan.of(each.program), agent.menu).finish_randomly(chooser) for each in [*evaluation] * _RANDOM_EPISODES
    ]
    blind = score(drawn, meter, threads, "Random episodes", BRIEF_SECONDS)
    validated = score(_likeliest(agent, meter, validation), meter, threads, "Validating", BRIEF_SECONDS)
    families, rows = [each.program.family for each in evaluation], list(zip(evaluation, greedy, strict=True))
    return {
        "format": FORMAT_VERSION,
        "machine": "; ".join(sorted({meter.machine_for(each.program).key for each in evaluation})),
        "toolchain": toolchain(),
        "threads": threads,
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
            family: {
                key: geomean(compress(outcomes, cycle(each == family for each in families)))
                for key, outcomes in (("geomean_speedup", greedy), ("random_geomean_speedup", blind))
            }
            for family in families
        },
        "benchmarks": [
            {"name": each.name, "family": each.program.family, **{key: getattr(own, key) for key in _ROW_KEYS}}
            for each, own in rows
        ],
        "timings": {each.name: {key: getattr(own, key) for key in _TIMING_KEYS} for each, own in rows},
    }


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    write_text(folder / FILE_NAME, json.dumps(summary, indent=2) + "\n")


def read_summary(folder: Path) -> dict[str, Any]:
    path = folder / FILE_NAME
    summary = read_json(path)
    if not isinstance(summary, dict) or summary.get("format") != FORMAT_VERSION:
        raise MlirRLError(f"{path}: it is no summary in format {FORMAT_VERSION}; a later release may have written it")
    return summary


def _likeliest(agent: Agent, meter: Meter, benchmarks: Sequence[Benchmark]) -> list[Plan]:
    placed = [(agent.on(meter.machine_for(each.program)), each.program) for each in benchmarks]
    with own_core():
        return [own.likeliest(Plan.of(program), agent.menu.threads) for own, program in placed]
