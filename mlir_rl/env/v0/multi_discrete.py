"""The form of the MLIR RL paper: one whole transformation a step, from a `MultiDiscrete` space."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from mlir_rl.env.environment import MlirRLEnv
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.transformation import WHOLE


class MultiDiscreteEnv(MlirRLEnv):
    """The heads are the transformation, a size for each loop, a pointer for each level, and an operand.

    Heads are sampled independently, so only the first can be masked exactly. Where another's value is illegal for
    the chosen transformation, the nearest legal one stands in for it.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        menu = self.menu
        self._sizes = (WHOLE, *menu.sizes)
        loops = menu.max_loops
        self._heads = [len(menu.actions), *[len(self._sizes)] * loops, *[loops] * loops, menu.max_operands]
        self.action_space = gymnasium.spaces.MultiDiscrete(self._heads)  # type: ignore[assignment]

    def _choose(self, cursor: Cursor, action: Any) -> bool:
        heads = [int(each) for each in np.ravel(action)]
        fits = len(heads) == len(self._heads) and all(0 <= a < n for a, n in zip(heads, self._heads, strict=True))
        legal = fits and heads[0] in cursor.choice.options
        if legal and not cursor.choose(heads[0]):
            while not cursor.choose(self._answer(cursor, heads)):
                pass
        return legal

    def action_masks(self) -> NDArray[np.bool_]:
        """The heads' masks, joined, as MaskablePPO expects. Each head allows at least one value."""
        masks = [np.arange(count) == 0 for count in self._heads]
        masks[0] = super().action_masks()[: self._heads[0]]
        if self._cursor and not self._cursor.done:
            nest, loops = self._cursor.plan.state.nest, self.menu.max_loops
            opened = nest.open_loops
            for level, loop in enumerate(opened):
                masks[1 + loop][1:] = [size < nest.tile[loop] and nest.fits(loop, size) for size in self.menu.sizes]
                masks[1 + loops + level] = np.isin(np.arange(loops), opened)
            masks[-1][: len(nest.compute.reads)] = True
        return np.concatenate(masks)

    def _answer(self, cursor: Cursor, heads: Sequence[int]) -> int:
        choice = cursor.choice
        if choice.loop is not None:
            whole = cursor.plan.state.nest.tile[choice.loop]
            wanted = self._sizes[heads[1 + choice.loop]] or whole
            return min(choice.options, key=lambda size: abs(math.log((size or whole) / wanted)))
        level = sum(asked.kind == "loop" for asked, _ in cursor.answers)
        wanted = heads[1 + self.menu.max_loops + level] if choice.kind == "loop" else heads[-1]
        return min(choice.options, key=lambda option: abs(option - wanted))
