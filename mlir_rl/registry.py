"""The environment ids. Each is one YAML file of keyword arguments."""

from functools import cache
from typing import Any

import gymnasium
import yaml

from mlir_rl.files import packaged

DEFAULT_ID = "MlirRL-v1"
ENTRY_POINT = "entry_point"
"""The one key that is no keyword argument. It names the class of an id that has other spaces."""


@cache
def presets() -> dict[str, dict[str, Any]]:
    files = sorted(packaged("envs").glob("*.yaml"))
    return {file.stem: yaml.safe_load(file.read_text(encoding="utf-8")) for file in files}


def register() -> None:
    for id_, preset in presets().items():
        kwargs = dict(preset)
        entry_point = kwargs.pop(ENTRY_POINT, "mlir_rl.env.environment:MlirRLEnv")
        # For a v0 id, `gym.make_vec` has always given Gymnasium's own vector environment.
        vector = None if id_.endswith("-v0") or ENTRY_POINT in preset else "mlir_rl.env.vector:MlirRLVectorEnv"
        # Rewards are measured, so equal seeds give equal observations but not equal rewards.
        gymnasium.register(id_, entry_point, nondeterministic=True, vector_entry_point=vector, kwargs=kwargs)
