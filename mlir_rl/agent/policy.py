"""A network that reads loops as a set of rows, so that one set of weights serves any op."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mlir_rl.env.observation import ASKED_COLUMN, Observation

Shapes = Mapping[str, Sequence[int]]
_VECTORS = ("op", "decision", "machine")
_ILLEGAL_LOGIT = -1e9


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


class _Pointer(nn.Module):
    """Scores each of a set of rows, given the context."""

    def __init__(self, columns: int, hidden: int) -> None:
        super().__init__()
        self.row, self.context = nn.Linear(columns, hidden), nn.Linear(hidden, 2 * hidden)
        self.score = nn.Sequential(nn.SiLU(), nn.Linear(hidden, 1))

    def forward(self, rows: Tensor, context: Tensor) -> Tensor:
        gain, shift = self.context(context).unsqueeze(1).chunk(2, -1)
        return self.score(self.row(rows) * (1 + gain) + shift).squeeze(-1)


class Policy(nn.Module):
    """Gives logits in the order of the environment's actions, and the value of the state."""

    def __init__(self, shapes: Shapes, actions: int, hidden: int) -> None:
        super().__init__()
        self.shapes = {key: list(shape) for key, shape in shapes.items()}
        self.actions, self.hidden = actions, hidden
        transformations = actions - sum(shapes[key][0] for key in ("sizes", "loops", "operands"))
        vector_columns = sum(shapes[key][0] for key in _VECTORS)
        self.loop_rows = _mlp(shapes["loops"][1], hidden, hidden)
        self.operand_rows = _mlp(shapes["operands"][1], hidden, hidden)
        self.size_rows = nn.Sequential(nn.Linear(shapes["sizes"][1], hidden // 2), nn.SiLU())
        self.vectors = nn.Linear(vector_columns, hidden)
        self.context = nn.Sequential(
            nn.LayerNorm(5 * hidden), _mlp(5 * hidden, 2 * hidden, hidden), nn.LayerNorm(hidden)
        )
        self.transformation = _mlp(hidden, hidden, transformations)
        self.size = _Pointer(hidden // 2 + shapes["sizes"][1], hidden)
        self.loop = _Pointer(hidden + shapes["loops"][1], hidden)
        self.operand = _Pointer(hidden + shapes["operands"][1], hidden)
        self.value = _mlp(hidden, hidden, 1)

    def forward(self, observation: Mapping[str, Tensor], mask: Tensor) -> tuple[Tensor, Tensor]:
        raw_loops, raw_operands, raw_sizes = observation["loops"], observation["operands"], observation["sizes"]
        loops, operands = self.loop_rows(raw_loops), self.operand_rows(raw_operands)
        present, is_operand = raw_loops[..., :1], raw_operands[..., :1]
        summaries = [
            (loops * present).sum(1) / present.sum(1).clamp(min=1),
            (loops * present).amax(1),
            (loops * raw_loops[..., ASKED_COLUMN, None]).sum(1),
            (operands * is_operand).amax(1),
            self.vectors(torch.cat([observation[key] for key in _VECTORS], -1)),
        ]
        context = self.context(torch.cat(summaries, -1))
        logits = [
            self.transformation(context),
            self.size(torch.cat([self.size_rows(raw_sizes), raw_sizes], -1), context),
            self.loop(torch.cat([loops, raw_loops], -1), context),
            self.operand(torch.cat([operands, raw_operands], -1), context),
        ]
        return torch.cat(logits, -1).masked_fill(~mask, _ILLEGAL_LOGIT), self.value(context).squeeze(-1)


def stacked(observations: Sequence[Observation]) -> dict[str, Tensor]:
    return {key: torch.from_numpy(np.stack([each[key] for each in observations])) for key in observations[0]}
