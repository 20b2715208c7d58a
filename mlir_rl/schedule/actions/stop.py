from dataclasses import dataclass

from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Stage, Transformation


@dataclass(frozen=True)
class Stop(Transformation):
    """Leave the current op as it stands. It changes no nest, so schedules do not record it."""

    name = "stop"
    stage = Stage.CACHES

    def apply(self, state: State) -> State:
        return state.advanced()
