"""The one way in which times beside a peer's become a headline figure."""

import statistics
from collections.abc import Iterable
from typing import NamedTuple

CAP = 2.0
"""A program on which every peer is poor should not make up for those on which we are."""


class Standing(NamedTuple):
    mean: float
    """Geometric, of `capped`."""
    worst: float
    capped: list[float]


def standing(times: Iterable[tuple[float, Iterable[float]]]) -> Standing | None:
    """From our time and the peers' times on each program: the fastest peer's over ours. None if no peer has any."""
    ratios = [fastest / ours for ours, peers in times if (fastest := min(peers, default=None))]
    capped = [min(ratio, CAP) for ratio in ratios]
    return Standing(statistics.geometric_mean(capped), min(ratios), capped) if ratios else None
