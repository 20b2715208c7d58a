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
    """Scores the legal ones among a set of rows, given the context."""

    def __init__(self, row: nn.Module, hidden: int) -> None:
        super().__init__()
        self.row, self.context = row, nn.Linear(hidden, 2 * hidden)
        self.score = nn.Sequential(nn.SiLU(), nn.Linear(hidden, 1))

    def forward(self, rows: Tensor, context: Tensor, legal: Tensor) -> Tensor:
        owners, places = legal.nonzero(as_tuple=True)
        gain, shift = self.context(context).index_select(0, owners).chunk(2, -1)
        scores = self.score(self.row(rows[owners, places]) * (1 + gain) + shift).squeeze(-1)
        return scores.new_full(legal.shape, _ILLEGAL_LOGIT).index_put((owners, places), scores)


class Policy(nn.Module):
    """Gives logits in the order of the environment's actions, and the value of the state."""

    def __init__(self, shapes: Shapes, actions: int, hidden: int) -> None:
        super().__init__()
        self.shapes = {key: list(shape) for key, shape in shapes.items()}
        self.actions, self.hidden = actions, hidden
        pointed = [shapes[key][0] for key in ("sizes", "loops", "operands")]
        self._kinds = [actions - sum(pointed), *pointed]
        vector_columns = sum(shapes[key][0] for key in _VECTORS)
        self.loop_rows = _mlp(shapes["loops"][1], hidden, hidden)
        self.operand_rows = _mlp(shapes["operands"][1], hidden, hidden)
        self.vectors = nn.Linear(vector_columns, hidden)
        self.context = nn.Sequential(
            nn.LayerNorm(5 * hidden), _mlp(5 * hidden, 2 * hidden, hidden), nn.LayerNorm(hidden)
        )
        self.transformation = _mlp(hidden, hidden, self._kinds[0])
        self.size = _Pointer(_mlp(sum(shapes["sizes"]), hidden, hidden), hidden)
        self.loop = _Pointer(nn.Linear(hidden + shapes["loops"][1], hidden), hidden)
        self.operand = _Pointer(nn.Linear(hidden + shapes["operands"][1], hidden), hidden)
        self.value = _mlp(hidden, hidden, 1)
        self.float()  # as the observations are, whatever the caller's default type

    def forward(self, observation: Mapping[str, Tensor], mask: Tensor) -> tuple[Tensor, Tensor]:
        legal, raw_sizes = torch.split(mask, self._kinds, -1), observation["sizes"]
        raw_loops, raw_operands = _trimmed(observation["loops"], legal[2]), _trimmed(observation["operands"], legal[3])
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
        # Neighbouring sizes have nearly the same features, so each also says which it is.
        identities = torch.eye(raw_sizes.shape[1], dtype=raw_sizes.dtype).expand(len(mask), -1, -1)
        logits = [
            self.transformation(context).masked_fill(~legal[0], _ILLEGAL_LOGIT),
            self.size(torch.cat([raw_sizes, identities], -1), context, legal[1]),
            self.loop(torch.cat([loops, raw_loops], -1), context, legal[2]),
            self.operand(torch.cat([operands, raw_operands], -1), context, legal[3]),
        ]
        return torch.cat(logits, -1), self.value(context).squeeze(-1)


def _trimmed(rows: Tensor, legal: Tensor) -> Tensor:
    """Most rows are empty in the whole batch. One of those stays, since it takes part in the maximum."""
    used = ((rows[..., 0] > 0) | legal).any(0).nonzero()
    return rows[:, : int(used[-1]) + 2 if len(used) else 1]


def stacked(observations: Sequence[Observation]) -> dict[str, Tensor]:
    return {key: torch.from_numpy(np.stack([each[key] for each in observations])) for key in observations[0]}
