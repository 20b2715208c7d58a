from dataclasses import dataclass
from functools import lru_cache

from mlir_rl.ir.compute import Compute, Loop
from mlir_rl.ir.expr import Access, Tensor
from mlir_rl.ir.index import loop_index
from mlir_rl.schedule.actions.flatten import TOUCHED, flattened
from mlir_rl.schedule.nest import Nest, Site
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Transformation

MAX_COLUMN_BYTES = 1 << 30


@dataclass(frozen=True)
class Img2col(Transformation):
    """Copy a convolution's windows out with a new op, `<tag>.gather`, and flatten the rest into a matrix product.

    The gather keeps the convolution's own loops, so its indices stay linear and it tiles like any copy.
    """

    name = "img2col"

    @classmethod
    def refusal(cls, state: State) -> str | None:
        nest = state.nest
        if not nest.untouched:
            return TOUCHED
        if _image(nest.compute) is None:
            return "the op is no convolution with a window or a stride"
        if nest.site or f"{nest.tag}.gather" in state.nests or f"{nest.tag}.gather" in nest.fused:
            return "the op is part of another, or has had img2col already"
        if _rewritten(nest.tag, nest.compute)[1].outputs[0].tensor.bytes > MAX_COLUMN_BYTES:
            return f"the columns would take more than {MAX_COLUMN_BYTES >> 30} GiB"
        return None

    def apply(self, state: State) -> State:
        nest = state.nest
        product, gather = _rewritten(nest.tag, nest.compute)
        helper = Nest.of(nest.source, gather, "gather").confined_to(Site(nest.tag, 0), nest)
        return state.with_helper(nest.computing(product), helper)


@lru_cache(maxsize=4096)
def _image(compute: Compute) -> Access | None:
    if not compute.updates or len(compute.inputs) < 2:
        return None
    for access in compute.inputs:
        windowed = any(len(index.terms) > 1 or max(index.strides.values(), default=0) > 1 for index in access.indices)
        if windowed and not access.flat.digits:
            return access
    return None


@lru_cache(maxsize=4096)
def _rewritten(tag: str, compute: Compute) -> tuple[Compute, Compute]:
    """The matrix product and the gather."""
    image = _image(compute)
    assert image is not None
    output_strides = compute.outputs[0].flat.strides
    parallel = sorted(image.loops & output_strides.keys(), key=lambda loop: -output_strides[loop])
    reductions = sorted(image.loops - output_strides.keys())
    # Where the output's rows run along the image (NCHW), the columns' rows must too.
    along_image = any(output_strides[loop] == 1 for loop in parallel)
    batch = [loop for loop in parallel if loop_index(loop) == image.indices[0]]
    rest = [loop for loop in parallel if loop not in batch]
    order = batch + reductions + rest if along_image else parallel + reductions

    columns = Tensor(f"{tag}.columns", tuple(compute.extents[loop] for loop in order), image.type)
    gather = Compute(
        tuple(Loop(extent, False) for extent in columns.shape),
        (Access(columns, tuple(map(loop_index, range(len(order))))),),
        (image.substitute({loop: loop_index(position) for position, loop in enumerate(order)}),),
    )
    column = Access(columns, tuple(map(loop_index, order)))
    return flattened(compute.rewritten(lambda node: column if node == image else node)), gather
