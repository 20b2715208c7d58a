"""Figures as people read them."""

from collections.abc import Sequence


def duration(nanoseconds: float) -> str:
    unit, size = next((pair for pair in (("s", 1e9), ("ms", 1e6), ("us", 1e3)) if nanoseconds >= pair[1]), ("ns", 1))
    return f"{nanoseconds / size:.4g} {unit}"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def between(spread: Sequence[float] | None) -> str:
    return " to ".join(map(times, spread)) if spread else "-"
