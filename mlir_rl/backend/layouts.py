"""The order of a tensor's axes in memory. A kernel takes and gives row-major buffers, and PyTorch any order."""

from collections.abc import Sequence

from torch import Tensor


def is_static(tensor: Tensor) -> bool:
    return all(isinstance(each, int) for each in (*tensor.shape, *tensor.stride(), tensor.storage_offset()))


def memory_order(tensor: Tensor) -> list[int]:
    """The permutation that makes it row-major, unless it has gaps or repeats."""
    axes = list(range(tensor.dim()))
    return axes if not is_static(tensor) or tensor.is_contiguous() else sorted(axes, key=tensor.stride, reverse=True)


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def extent(tensor: Tensor) -> int:
    """How many elements lie from its first to its last, both included."""
    steps = ((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return 1 + sum(steps) if tensor.numel() else 0
