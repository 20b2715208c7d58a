"""Upstream's img2col on an MLIR module, as MLIR RL applies it when it loads a convolution."""

import re

from mlir import ir

from mlir_rl.errors import ScheduleError
from mlir_rl.ir.bindings import ANY_OP, TAG, describe, run_transform, tagged_ops

_SCRIPT = (
    f"%gather, %result = transform.structured.convert_conv2d_to_img2col %root : ({ANY_OP}) -> ({ANY_OP}, {ANY_OP})\n"
    f"%product = transform.get_producer_of_operand %result[0] : ({ANY_OP}) -> {ANY_OP}\n"
    "%tag = transform.param.constant {tag} -> !transform.any_param\n"
    f'transform.annotate %product "{TAG}" = %tag : {ANY_OP}, !transform.any_param'
)


def is_conv_2d(operation_name: str) -> bool:
    return bool(re.match(r"linalg\.(depthwise_)?conv_2d", operation_name))


def transform_img2col(module: ir.Module, tag: str) -> None:
    """Rewrite one convolution in place, into a gather and a product that keeps the tag.

    On a `ScheduleError` the module is unchanged.
    """
    with module.context, ir.Location.unknown():
        # Upstream leaves invalid IR behind on some convolutions, so it is tried on a copy first.
        copy = ir.Module.parse(str(module))
        _rewrite(copy.operation, tag)
        _rewrite(module.operation, tag)


def _rewrite(root: ir.Operation, tag: str) -> None:
    op = tagged_ops(root).get(tag)
    if op is None or not is_conv_2d(op.name):
        raise ScheduleError(f"img2col: no 2-D convolution has the tag {tag!r}")
    if not len(op.results):
        raise ScheduleError(f"img2col: {tag} works on memrefs, and upstream rewrites only tensors")
    quoted = ir.StringAttr.get(tag)
    match = f"%conv = transform.structured.match attributes {{{TAG} = {quoted}}} in %root : ({ANY_OP}) -> {ANY_OP}\n"
    try:
        run_transform(root, match + _SCRIPT.replace("%root", "%conv").format(tag=quoted))
        root.verify()
    except ir.MLIRError as error:
        raise ScheduleError(describe(error, f"img2col on {tag} gives invalid IR")) from None
    except ValueError:
        raise ScheduleError(
            f"img2col: upstream cannot rewrite {tag}; it may be dilated, or of another layout"
        ) from None
