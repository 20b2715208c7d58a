"""Index expressions over loops: linear sums, plus the `floordiv` and `mod` that reshapes bring."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple


class Digit(NamedTuple):
    """`(inner floordiv divisor) mod modulus`, with `inner` never negative. A modulus of 0 means none."""

    inner: Index
    divisor: int
    modulus: int

    def __str__(self) -> str:
        text = str(self.inner) if self.inner.loop is not None else f"({self.inner})"
        if self.divisor > 1:
            text += f" floordiv {self.divisor}"
        return f"({text} mod {self.modulus})" if self.modulus else f"({text})"


Term = int | Digit
"""A loop's position, or a digit."""


class Index(NamedTuple):
    """`offset + sum(coefficient * term)`. Build it with the functions below, which keep one form per value."""

    terms: tuple[tuple[Term, int], ...] = ()
    offset: int = 0

    @property
    def loop(self) -> int | None:
        """The loop that this index is, if it is exactly one."""
        if len(self.terms) == 1 and not self.offset:
            term, coefficient = self.terms[0]
            if coefficient == 1 and isinstance(term, int):
                return term
        return None

    @property
    def loops(self) -> frozenset[int]:
        return frozenset(self.strides) | self.digit_loops

    @property
    def strides(self) -> dict[int, int]:
        """The coefficient of each loop in the linear part."""
        return {term: coefficient for term, coefficient in self.terms if isinstance(term, int)}

    @property
    def digits(self) -> tuple[tuple[Digit, int], ...]:
        return tuple([(term, coefficient) for term, coefficient in self.terms if isinstance(term, Digit)])

    @property
    def digit_loops(self) -> frozenset[int]:
        return frozenset(loop for term, _ in self.digits for loop in term.inner.loops)

    def substitute(self, loops: Mapping[int, Index]) -> Index:
        """Replace the given loops, all at once."""
        parts = [(Index((), self.offset), 1)]
        for term, coefficient in self.terms:
            if isinstance(term, int):
                parts.append((loops[term] if term in loops else loop_index(term), coefficient))
            else:
                parts.append((digit(term.inner.substitute(loops), term.divisor, term.modulus), coefficient))
        return weighted_sum(parts)

    def digit(self, divisor: int, modulus: int, extents: Sequence[int]) -> Index:
        """As `digit`, but without the divisions that the ranges of the loops make needless."""
        whole = Index(tuple((term, c // divisor) for term, c in self.terms if c % divisor == 0), self.offset // divisor)
        low, high = weighted_sum([(self, 1), (whole, -divisor)]).bounds(extents)
        if low < 0 or high >= divisor:
            needs_modulus = modulus and self.bounds(extents)[1] // divisor >= modulus
            return digit(self, divisor, modulus if needs_modulus else 0)
        if not modulus:
            return whole
        rest = Index(tuple(term for term in whole.terms if term[1] % modulus), whole.offset % modulus)
        low, high = rest.bounds(extents)
        return rest if 0 <= low <= high < modulus else digit(whole, 1, modulus)

    def simplified(self, extents: Sequence[int]) -> Index:
        """Without loops of one iteration, and without needless divisions."""
        parts = [(Index((), self.offset), 1)]
        for term, coefficient in self.terms:
            if isinstance(term, Digit):
                parts.append((term.inner.simplified(extents).digit(term.divisor, term.modulus, extents), coefficient))
            elif extents[term] > 1:
                parts.append((loop_index(term), coefficient))
        return weighted_sum(parts)

    def block_along(self, loop: int) -> int:
        """How many neighbouring iterations of `loop` stay neighbours, if it is cut into such blocks; else 0."""
        own = [(term, coefficient) for term, coefficient in self.digits if loop in term.inner.loops]
        block = next((term.modulus for term, coefficient in own if (term.divisor, coefficient) == (1, 1)), 0)
        others = [term for term, _ in own if not block or term.divisor % block]
        is_blocked = len(others) == 1 and loop not in self.strides and all(term.inner.loop == loop for term, _ in own)
        return block if is_blocked else 0

    def bounds(self, extents: Sequence[int]) -> tuple[int, int]:
        """A range, both ends included, that holds every value."""
        low = high = self.offset
        for term, coefficient in self.terms:
            if isinstance(term, int):
                least, most = 0, extents[term] - 1
            elif term.modulus:
                least, most = 0, min(term.modulus - 1, term.inner.bounds(extents)[1] // term.divisor)
            else:
                least, most = (end // term.divisor for end in term.inner.bounds(extents))
            low += min(least * coefficient, most * coefficient)
            high += max(least * coefficient, most * coefficient)
        return low, high

    def __str__(self) -> str:
        names = ((f"d{term}" if isinstance(term, int) else str(term), factor) for term, factor in self.terms)
        parts = [name if factor == 1 else f"{factor}*{name}" for name, factor in names]
        if self.offset or not parts:
            parts.append(str(self.offset))
        return " + ".join(parts).replace("+ -", "- ")


def loop_index(loop: int) -> Index:
    return Index(((loop, 1),))


def digit(inner: Index, divisor: int, modulus: int) -> Index:
    if not inner.terms or modulus == 1:
        value = inner.offset // divisor
        return Index((), value % modulus if modulus else value)
    if divisor == 1 and not modulus:
        return inner
    return Index(((Digit(inner, divisor, modulus), 1),))


def is_aligned(block: int, step: int, lanes: int) -> bool:
    """Whether each vector of a loop that advances by `step` lies inside one block."""
    width = min(lanes, step)
    return block > 0 and block % width == 0 and step % width == 0


def weighted_sum(parts: Iterable[tuple[Index, int]]) -> Index:
    terms: dict[Term, int] = {}
    offset = 0
    for index, weight in parts:
        offset += index.offset * weight
        for term, coefficient in index.terms:
            terms[term] = terms.get(term, 0) + coefficient * weight
    kept = sorted((item for item in terms.items() if item[1]), key=_term_order)
    return _join_digits(Index(tuple(kept), offset))


def _term_order(item: tuple[Term, int]) -> tuple[int, int, str]:
    term = item[0]
    return (0, term, "") if isinstance(term, int) else (1, 0, repr(term))


def _join_digits(index: Index) -> Index:
    """Turn `m * (x floordiv m) + x mod m` back into `x`, so that a flattened loop reads contiguous memory."""
    digits = index.digits
    for low, weight in digits:
        for high, high_weight in digits:
            adjacent = low.modulus and high.inner == low.inner and high.divisor == low.divisor * low.modulus
            if adjacent and high_weight == weight * low.modulus:
                rest = Index(tuple(item for item in index.terms if item[0] not in (low, high)), index.offset)
                return weighted_sum([(rest, 1), (digit(low.inner, low.divisor, low.modulus * high.modulus), weight)])
    return index
