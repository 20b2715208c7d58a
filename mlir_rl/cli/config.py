"""Hydra's structured configs."""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from mlir_rl.agent.ppo import PPOConfig
from mlir_rl.agent.teacher import TeacherConfig
from mlir_rl.env.environment import SIMULATED
from mlir_rl.limits import Limits
from mlir_rl.measure.meter import MEASURES
from mlir_rl.registry import ENTRY_POINT, presets


@dataclass
class EnvConfig:
    """The environment's keyword arguments, less those at the top level. The `env` group is the files in `envs/`."""

    suite: str = MISSING
    reward: str = MISSING
    actions: list[str] = MISSING
    sizes: list[int] = MISSING
    max_loops: int = MISSING
    max_operands: int = MISSING
    feature_version: int = MISSING
    order: list[Any] | None = None
    files: list[str] | None = None
    cache: bool = True


@dataclass
class MeasureConfig:
    kind: str = MISSING
    address: str | None = None
    machine: str | None = None


@dataclass
class TrainConfig:
    env: EnvConfig = MISSING
    measure: MeasureConfig = MISSING
    agent: PPOConfig = field(default_factory=PPOConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    init: str | None = None
    limits: Limits = field(default_factory=Limits.in_force)
    seed: int = MISSING
    episodes: float = MISSING  # a float, so that 1e4 is accepted
    warmup: float | None = None
    threads: int = MISSING
    workers: int | None = None
    resume: bool = MISSING
    benchmarks_folder_path: str | None = None
    json_file: str | None = None
    eval_json_file: str | None = None


def register_configs() -> None:
    store = ConfigStore.instance()
    store.store("train_schema", TrainConfig)
    for kind in (*MEASURES, SIMULATED):
        store.store(kind, MeasureConfig(kind), group="measure")
    for id_, kwargs in presets().items():
        # The trainer makes one decision at a time, whatever form an id's steps have.
        store.store(id_, EnvConfig(**{key: kwargs[key] for key in kwargs.keys() - {ENTRY_POINT}}), group="env")
