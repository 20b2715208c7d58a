"""A saved kernel in a process that holds nothing else, as it would be deployed."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import mlir_rl
from mlir_rl.baselines.contender import Runner

SAVED = "saved"


@dataclass(frozen=True)
class SavedCase:
    path: Path
    inputs: list[NDArray[Any]]
    expected: NDArray[Any]
    element: str = "f32"


def prepare(case: SavedCase) -> dict[str, Runner]:
    start = time.perf_counter()
    (call := partial(mlir_rl.load(case.path), *case.inputs))()
    return {SAVED: Runner(call, first_output_seconds=time.perf_counter() - start)}
