"""The environment ids. Each is one YAML file of keyword arguments."""

from functools import cache
from typing import Any

import gymnasium
import yaml

from mlir_rl.files import packaged

DEFAULT_ID = "MlirRL-v0"


@cache
def presets() -> dict[str, dict[str, Any]]:
    files = sorted(packaged("envs").glob("*.yaml"))
    return {file.stem: yaml.safe_load(file.read_text(encoding="utf-8")) for file in files}


def register() -> None:
    for id_, kwargs in presets().items():
        # Rewards are measured, so equal seeds give equal observations but not equal rewards.
        gymnasium.register(id_, "mlir_rl.env.environment:MlirRLEnv", nondeterministic=True, kwargs=kwargs)
