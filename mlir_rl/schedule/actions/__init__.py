"""One file per transformation."""

from mlir_rl.schedule.actions.flatten import Flatten
from mlir_rl.schedule.actions.fold import Fold
from mlir_rl.schedule.actions.fuse import Fuse
from mlir_rl.schedule.actions.fuse_tile import FuseTile
from mlir_rl.schedule.actions.img2col import Img2col
from mlir_rl.schedule.actions.interchange import Interchange
from mlir_rl.schedule.actions.layout import Layout
from mlir_rl.schedule.actions.pack import Pack
from mlir_rl.schedule.actions.parallelize import Parallelize
from mlir_rl.schedule.actions.prefetch import Prefetch
from mlir_rl.schedule.actions.split import Split
from mlir_rl.schedule.actions.stop import Stop
from mlir_rl.schedule.actions.tile import Tile
from mlir_rl.schedule.actions.unroll import Unroll
from mlir_rl.schedule.actions.vectorize import Vectorize
from mlir_rl.schedule.actions.winograd import Winograd
from mlir_rl.schedule.transformation import Transformation

_LISTED: list[type[Transformation]] = [
    Tile,
    Interchange,
    Parallelize,
    Img2col,
    Winograd,
    Flatten,
    Fold,
    Layout,
    Fuse,
    FuseTile,
    Split,
    Pack,
    Prefetch,
    Unroll,
    Vectorize,
    Stop,
]
ACTIONS = {action.name: action for action in _LISTED}
CUSTOM: dict[str, type[Transformation]] = {}
"""Users' own, by name. One may have the name of a transformation that came after the v0 ids."""
