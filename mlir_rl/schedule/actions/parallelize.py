from dataclasses import dataclass

from mlir_rl.schedule.actions.tile import Tile
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Menu


@dataclass(frozen=True)
class Parallelize(Tile):
    """Tile, and give each thread a contiguous share of the tiles."""

    name = "parallelize"
    parallel = True

    @classmethod
    def refusal(cls, state: State) -> str | None:
        if state.nest.bands or state.nest.confined:
            return "only the outermost tiles can run in parallel"
        return super().refusal(state)

    @classmethod
    def loop_refusal(cls, nest: Nest, loop: int) -> str | None:
        return f"threads would race on the reduction over d{loop}" if nest.is_reduction(loop) else None

    @classmethod
    def offered(cls, state: State, menu: Menu) -> bool:
        return menu.threads > 1 and super().offered(state, menu)
