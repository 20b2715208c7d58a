"""A rough count of the bytes that a nest moves between caches."""

import math
from typing import NamedTuple

from mlir_rl.ir.expr import Access
from mlir_rl.schedule.tree import Copy, For, LoopTree, Prefetch

CACHE_LINE = 64
PAGE = 4096
_FULL = 0.55
"""Of a cache: misses set in when this much of it is in use."""
_SPILLED = 0.7
"""With this much more, everything misses."""
_PREFETCHED_STREAMS = 32
_PREFETCH_LAG = 192
"""Bytes into a run of memory by which the hardware prefetcher has caught up."""


class Footprint(NamedTuple):
    """`runs` stretches of `run` bytes, of which the nearest are `gap` bytes apart."""

    run: int
    runs: float
    gap: int
    bytes: float
    """In whole cache lines."""

    @property
    def crowding(self) -> float:
        """The size of a cache that this fills. Runs a multiple of a page apart all fall in the same few sets."""
        return self.runs * max(self.run, CACHE_LINE, math.gcd(self.gap, PAGE) if self.gap else 0)


def footprint(access: Access, tile: list[int] | tuple[int, ...], joins_within: int = CACHE_LINE) -> Footprint:
    run, runs, rows, pitch, gap = access.element_bytes, 1.0, 1.0, 0, 0
    for stride, loop in access.byte_strides:
        if not (steps := tile[loop] - 1):
            continue
        if not pitch and (stride <= run or stride <= joins_within):
            run += steps * stride
        elif stride <= rows * pitch:
            rows += steps * stride / pitch
        else:
            runs, rows, pitch, gap = runs * rows, steps + 1, stride, gap or stride
    return Footprint(run, runs * rows, gap, runs * rows * (run if run > CACHE_LINE else CACHE_LINE))


class Traffic(NamedTuple):
    """For one access, over one run of its nest."""

    touched: float
    past_l1: float
    past_l2: float
    """Both include the first touch."""
    scatter: float
    """How many times slower than one long stream its reads from far memory are."""


def traffic(tree: LoopTree, accesses: list[Access], caches: tuple[int, int, int]) -> list[Traffic]:
    """Going outwards, what one iteration of a loop touched is reused by the next as far as it fits a cache."""
    tile = list(tree.kernel.sizes)
    packed = [access in tree.copies for access in accesses]
    is_input = [access in tree.compute.input_set for access in accesses]

    def covered(number: int) -> Footprint:
        access = accesses[number]
        if packed[number]:
            size = math.prod([tile[loop] for loop in access.loops]) * access.element_bytes
            return Footprint(size, 1, 0, max(size, CACHE_LINE))
        return footprint(access, tile)

    prints = [covered(number) for number in range(len(accesses))]
    past_l1, past_l2 = ([each.bytes for each in prints] for _ in range(2))
    streams, levels = list(prints), ((past_l1, caches[0]), (past_l2, caches[1]))
    for node in reversed(tree.nodes):
        if isinstance(node, Copy) and not node.once:
            # The copy reads the input once, in the order of its memory.
            number = accesses.index(node.access)
            packed[number] = False
            copy, prints[number] = prints[number], covered(number)
            streams[number] = prints[number]
            past_l1[number] += prints[number].bytes
            past_l2[number] += prints[number].bytes - copy.bytes * (1 - _missed(copy.bytes, caches[1]))
        if not isinstance(node, For) or node.span == node.step:
            continue
        total = sum([each.bytes for each in prints])
        tile[node.loop], trips = node.span, node.span / node.step
        for number, access in enumerate(accesses):
            if node.accumulating and not is_input[number]:
                continue
            before = after = prints[number]
            if node.loop in access.loops:
                after = prints[number] = covered(number)
                if streams[number].runs <= _PREFETCHED_STREAMS:
                    streams[number] = after
            size, pressure = after.bytes, max(total, before.crowding) if before.gap else total
            for past, capacity in levels:
                again = trips * past[number] - size
                misses = again > 0 and pressure > _FULL * capacity
                past[number] = size + again * _missed(pressure, capacity) if misses else size
    prefetched = [node.access for node in tree.nodes if isinstance(node, Prefetch)]
    return [
        Traffic(each.bytes, l1, l2, 1.0 if access in prefetched else _scatter(stream))
        for access, each, l1, l2, stream in zip(accesses, prints, past_l1, past_l2, streams, strict=True)
    ]


def _scatter(stream: Footprint) -> float:
    return 1 + _PREFETCH_LAG / max(stream.run, CACHE_LINE) * (stream.runs > _PREFETCHED_STREAMS)


def _missed(size: float, capacity: int) -> float:
    excess = size / capacity - _FULL
    return 0.0 if excess < 0 else 1.0 if excess > _SPILLED else excess / _SPILLED
