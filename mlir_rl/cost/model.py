"""The learned cost model, which corrects the rough estimate op by op. Its times are never reported as results."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlir_rl.cost.features import TERMS, rows_of
from mlir_rl.machine import Target
from mlir_rl.schedule.state import State

CALL_CYCLES = 1000
CYCLES_PER_NS = 3
MOST_CORRECTION = 4.0
"""The logarithm of the largest factor by which the model changes a term of the estimate."""
SHIPPED_PATH = Path(__file__).with_name("model.npz")


class CostModel(NamedTuple):
    """It runs on NumPy, since the environment never imports torch, and is asked for one schedule at a time."""

    parameters: Sequence[NDArray[np.float32]]
    """The weights and the bias of each of three layers."""

    def cycles(self, state: State, target: Target) -> float:
        return float(self.cycles_of(rows_of(state, target)).sum()) + CALL_CYCLES

    def cycles_of(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """For each nest."""
        first, first_bias, second, second_bias, last, last_bias = self.parameters
        hidden = np.maximum(np.maximum(rows[:, TERMS:] @ first.T + first_bias, 0) @ second.T + second_bias, 0)
        terms = rows[:, :2] * np.exp(MOST_CORRECTION * np.tanh((hidden @ last.T + last_bias) / MOST_CORRECTION))
        return np.asarray(np.hypot(terms[:, 0], terms[:, 1]) * rows[:, 2] + rows[:, 3])


def read_model(path: Path) -> CostModel:
    with np.load(path) as arrays:
        return CostModel(list(arrays.values()))


@cache
def shipped_model() -> CostModel:
    return read_model(SHIPPED_PATH)
