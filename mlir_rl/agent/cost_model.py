"""A cost model that corrects the rough estimate, nest by nest. It only ranks candidates, and is never reported."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mlir_rl.machine import Machine
from mlir_rl.schedule.state import State
from mlir_rl.search import cost_features
from mlir_rl.search.estimate import nest_costs

_HIDDEN = 96
_TERMS = 4
"""A nest's row starts with its cycles of arithmetic and of memory, its share of them, and its fixed cycles."""
_CALL_CYCLES = 1000
_MOST_CORRECTION = 4.0


class Timings(NamedTuple):
    """Measured schedules of one program, on one machine and number of threads."""

    rows: Tensor
    owners: Tensor
    """The schedule that each row is a nest of."""
    log_times: Tensor

    @classmethod
    def of(cls, timed: Sequence[tuple[State, int]], machine: Machine, threads: int) -> "Timings":
        rows = [_rows(state, machine, threads) for state, _ in timed]
        owners = torch.repeat_interleave(torch.tensor([len(each) for each in rows]))
        return cls(torch.from_numpy(np.concatenate(rows)), owners, torch.tensor([float(ns) for _, ns in timed]).log())


class CostModel(nn.Module):
    """Before any training, it gives the rough estimate."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(cost_features.COLUMNS, _HIDDEN), nn.Linear(_HIDDEN, _HIDDEN)
        self.last = nn.Linear(_HIDDEN, 2)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)
        self.float()  # as the rows are, whatever the caller's default type
        self._arrays = [each.detach().numpy() for each in self.parameters()]  # views, which follow training

    def forward(self, rows: Tensor) -> Tensor:
        """The cycles of each nest."""
        hidden = self.second(self.first(rows[:, _TERMS:]).relu()).relu()
        terms = rows[:, :2] * (_MOST_CORRECTION * (self.last(hidden) / _MOST_CORRECTION).tanh()).exp()
        return torch.hypot(terms[:, 0], terms[:, 1]) * rows[:, 2] + rows[:, 3]

    def cycles(self, state: State, machine: Machine, threads: int) -> float:
        """`forward` for one schedule. Search asks thousands of times a second, and NumPy has far less overhead."""
        rows = _rows(state, machine, threads)
        first, first_bias, second, second_bias, last, last_bias = self._arrays
        hidden = np.maximum(np.maximum(rows[:, _TERMS:] @ first.T + first_bias, 0) @ second.T + second_bias, 0)
        terms = rows[:, :2] * np.exp(_MOST_CORRECTION * np.tanh((hidden @ last.T + last_bias) / _MOST_CORRECTION))
        return float((np.hypot(terms[:, 0], terms[:, 1]) * rows[:, 2] + rows[:, 3]).sum()) + _CALL_CYCLES

    def loss(self, programs: Sequence[Timings]) -> Tensor:
        """Only ratios within a program count, since clock speeds differ. Those among its fast schedules count most."""
        cycles = self(torch.cat([each.rows for each in programs])).split([len(each.rows) for each in programs])
        losses = []
        for timings, nests in zip(programs, cycles, strict=True):
            totals = torch.full_like(timings.log_times, _CALL_CYCLES).index_add(0, timings.owners, nests)
            errors, weights = totals.log() - timings.log_times, (-0.7 * timings.log_times).softmax(0)
            centered = errors - errors @ weights
            losses.append(((centered**2 + 0.05**2).sqrt() - 0.05) @ weights)
        return torch.stack(losses).mean()


def _rows(state: State, machine: Machine, threads: int) -> NDArray[np.float32]:
    size = state.program.signature.bytes
    rows = [
        [cost.core + 1, cost.memory + 1, cost.share, cost.fixed, *cost_features.describe(cost, size, machine)]
        for cost in nest_costs(state, machine, threads)
    ]
    return np.array(rows, np.float32).reshape(-1, _TERMS + cost_features.COLUMNS)
