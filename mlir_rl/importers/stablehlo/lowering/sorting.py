"""Sorting, as a bitonic network whose every stage is one op on whole tensors, and the custom calls for top-k."""

from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, chlo
from jaxlib.mlir.dialects import stablehlo as hlo

from mlir_rl.importers.stablehlo.lowering.building import (
    Values,
    compare,
    empty,
    extract,
    for_loop,
    generic,
    index,
    integer_type,
    loop_index,
    on_scalars,
    tensor_type,
)
from mlir_rl.importers.stablehlo.reading import block_of
from mlir_rl.importers.stablehlo.rewriting import custom_call

TOP_K_CALLS = ("mhlo.topk", "ApproxTopK")


def lower_sort(op: Any) -> Values:
    axis = op.attributes["dimension"].value if "dimension" in op.attributes else -1
    return _sorted(list(op.operands), axis % op.operands[0].type.rank, block_of(op))


def lower_top_k_call(op: Any) -> Values | None:
    if custom_call(op) == "mhlo.topk":
        options = op.attributes["mhlo.attributes"]
        if "largest" in options and not options["largest"].value:
            return None
        return list(chlo.top_k(op.operands[0], options["k"].value))
    if custom_call(op) != "ApproxTopK":
        return None
    # The exact answer meets any target for recall, and is what XLA gives on a CPU.
    axis = op.attributes["mhlo.backend_config"]["reduction_dim"].value
    module = op
    while module.parent is not None:
        module = module.parent
    comparator = ir.SymbolTable(module)[op.attributes["called_computations"][0].value]
    shape = op.results[0].type.shape
    ordered = _sorted(list(op.operands)[: len(op.results)], axis, block_of(comparator))
    return [hlo.slice(each, [0] * len(shape), shape, [1] * len(shape)) for each in ordered]


def _sorted(operands: Values, axis: int, comparator: Any) -> Values:
    """Each element carries its first position along, which breaks ties, so the sort is stable."""
    shape = operands[0].type.shape
    masks = _partner_masks(shape[axis])
    if not masks:
        return operands
    table = hlo.constant(ir.DenseElementsAttr.get(np.array(masks, np.int64)))
    positions = hlo.iota(tensor_type(shape, integer_type(32 if shape[axis] < 2**31 else 64)), axis)

    def stage(number: Any, tensors: Values) -> Values:
        mask = arith.index_cast(ir.IndexType.get(), extract(table, [number]))
        outputs = [empty(shape, each.type.element_type) for each in tensors]
        return generic(tensors, outputs, lambda *own: _exchange(tensors, own[: len(tensors)], axis, mask, comparator))

    return for_loop(0, len(masks), [*operands, positions], stage)[:-1]


def _partner_masks(length: int) -> list[int]:
    """In each stage, position `i` meets `i ^ mask`, and the lower of the two takes the element that goes first.

    As every exchange has that direction, the elements that would pad `length` to a power of two need not exist.
    """
    masks = []
    for level in range(max(length - 1, 0).bit_length()):
        masks += [(2 << level) - 1, *(1 << lower for lower in reversed(range(level)))]
    return masks


def _exchange(tensors: Values, own: Values, axis: int, mask: Any, comparator: Any) -> Values:
    shape = tensors[0].type.shape
    indices = [loop_index(loop) for loop in range(len(shape))]
    here = indices[axis]
    partner = arith.xori(here, mask)
    indices[axis] = arith.minui(partner, index(shape[axis] - 1))
    other = [extract(tensor, indices) for tensor in tensors]
    # Both partners ask the very same question, so no comparator can lose an element or double one.
    own_is_older = compare("ult", own[-1], other[-1])
    newer_and_older = []
    for a, b in zip(own[:-1], other[:-1], strict=True):
        newer_and_older += [arith.select(own_is_older, b, a), arith.select(own_is_older, a, b)]
    (newer_goes_first,) = on_scalars(comparator, newer_and_older)
    own_goes_first = arith.xori(own_is_older, newer_goes_first)
    is_misplaced = arith.xori(own_goes_first, compare("ult", here, partner))
    swaps = arith.andi(is_misplaced, compare("eq", partner, indices[axis]))
    return [arith.select(swaps, b, a) for a, b in zip(own, other, strict=True)]
