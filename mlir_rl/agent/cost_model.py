"""Training the cost model."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mlir_rl.cost.features import COLUMNS, TERMS, rows_of
from mlir_rl.cost.model import CALL_CYCLES, MOST_CORRECTION, CostModel
from mlir_rl.machine import Target
from mlir_rl.schedule.state import State

_HIDDEN = 192
_PROGRAMS_PER_STEP = 24
_ABSENT = 100.0
"""The logarithm of a time so long that it counts for nothing. It pads the programs of a batch to one length."""
_PICK_TEMPERATURE, _PICK_WEIGHT = 0.05, 0.5
_GAIN_EXPONENT, _RANKING_MARGIN, _RANKING_WEIGHT = 6, 0.04, 4


class Timings(NamedTuple):
    """Measured schedules of one program, on one machine and number of threads."""

    rows: Tensor
    owners: Tensor
    """The schedule that each row is a nest of."""
    log_times: Tensor

    @classmethod
    def of(cls, timed: Sequence[tuple[State, int]], target: Target) -> "Timings":
        rows = [rows_of(state, target) for state, _ in timed]
        owners = torch.repeat_interleave(torch.tensor([len(each) for each in rows]))
        return cls(torch.from_numpy(np.concatenate(rows)), owners, torch.tensor([float(ns) for _, ns in timed]).log())


class CostNetwork(nn.Module):
    """Before any training, it gives the rough estimate."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(COLUMNS, _HIDDEN), nn.Linear(_HIDDEN, _HIDDEN)
        self.last = nn.Linear(_HIDDEN, 2)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)
        self.float()  # as the rows are, whatever the caller's default type
        self.model = CostModel([each.detach().numpy() for each in self.parameters()])  # views, which follow training

    def take(self, parameters: Sequence[NDArray[np.float32]]) -> None:
        """A model of an earlier release has fewer columns and units. Zeros for the others keep its times."""
        for own, given in zip(self.model.parameters, parameters, strict=True):
            own[...] = np.pad(given, [(0, size - known) for size, known in zip(own.shape, given.shape, strict=True)])

    def forward(self, rows: Tensor) -> Tensor:
        """The cycles of each nest."""
        hidden = self.second(self.first(rows[:, TERMS:]).relu()).relu()
        terms = rows[:, :2] * (MOST_CORRECTION * (self.last(hidden) / MOST_CORRECTION).tanh()).exp()
        return torch.hypot(terms[:, 0], terms[:, 1]) * rows[:, 2] + rows[:, 3]

    def loss(self, programs: Sequence[Timings]) -> Tensor:
        """Only ratios within a program count, since clock speeds differ. Those among its fast schedules count most."""
        counts = torch.tensor([len(each.log_times) for each in programs])
        width = int(counts.max())
        present = torch.arange(width) < counts[:, None]
        places = torch.cat([each.owners + number * width for number, each in enumerate(programs)])
        cycles = self(torch.cat([each.rows for each in programs]))
        totals = cycles.new_full([present.numel()], CALL_CYCLES).index_add(0, places, cycles).log().view_as(present)
        log_times = nn.utils.rnn.pad_sequence([each.log_times for each in programs], True, _ABSENT)
        slowness = log_times - log_times.amin(1, keepdim=True)
        guesses = totals.masked_fill(~present, _ABSENT)
        return (
            _ratio_loss(guesses, slowness) + _ranking_loss(guesses, slowness) + _pick_loss(guesses, slowness)
        ).mean()


class Fitting:
    """Weights decay towards where they started, so that what the new measurements do not cover is kept."""

    def __init__(self, network: CostNetwork, weight_decay: float, seed: int = 0) -> None:
        self._network, self._weight_decay, self._random = network, weight_decay, Random(seed)
        self._optimizer = torch.optim.Adam(network.parameters(), fused=True)
        self._starts = [each.detach().clone() for each in network.parameters()]

    def step(self, programs: Sequence[Timings], lr: float) -> float:
        """On some of the programs. Gives the loss."""
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.zero_grad()
        loss = self._network.loss(self._random.sample(programs, min(_PROGRAMS_PER_STEP, len(programs))))
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(self._network.parameters(), 1.0)
        self._optimizer.step()
        for parameter, start in zip(self._network.parameters(), self._starts, strict=True):
            parameter.detach().lerp_(start, lr * self._weight_decay)
        return loss.item()


def _ratio_loss(guesses: Tensor, slowness: Tensor) -> Tensor:
    """It keeps simulated rewards to the scale of measured ones. Each loss takes a row of logarithms for a program."""
    errors, weights = guesses - slowness, (-0.7 * slowness).softmax(1)
    centered = errors - (errors * weights).sum(1, keepdim=True)
    return (((centered**2 + 0.05**2).sqrt() - 0.05) * weights).sum(1)


def _ranking_loss(guesses: Tensor, slowness: Tensor) -> Tensor:
    """Logistic, on each pair. As in LambdaRank, a pair counts by how much it matters to the top of the list."""
    gains = (-_GAIN_EXPONENT * slowness.clamp(max=10)).exp()
    weights = (gains[:, :, None] - gains[:, None]).relu() * (guesses < _ABSENT)[:, None]
    gaps = (guesses[:, :, None] - guesses[:, None]).clamp(min=-1)  # further down, the penalty is a slow subnormal
    penalties = nn.functional.softplus(gaps, beta=1 / _RANKING_MARGIN)
    return _RANKING_WEIGHT * (weights * penalties).sum((1, 2)) / (weights.sum((1, 2)) + 1e-6)


def _pick_loss(guesses: Tensor, slowness: Tensor) -> Tensor:
    """What a soft first pick loses. Unlike a pair, it tells a pick that is twice as slow from one that is a bit so."""
    return _PICK_WEIGHT * ((-guesses / _PICK_TEMPERATURE).softmax(1) * slowness.clamp(max=1)).sum(1)
