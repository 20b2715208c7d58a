"""Spelling what an op adds to its output as products of two small arrays, which a matrix product can then sum."""

import math
from collections.abc import Iterable
from itertools import product
from typing import Literal, NamedTuple

from mlir_rl.reference.nodes import Node
from mlir_rl.reference.tiles import Formula, Tile

_SIGNS = {"arith.addf": (1, 1), "arith.subf": (1, -1), "arith.addi": (1, 1), "arith.subi": (1, -1), "arith.negf": (-1,)}
_PRODUCTS = ("arith.mulf", "arith.muli")
_MOST_MONOMIALS, _MOST_FACTORS, _MOST_DEPTH = 64, 8, 64
_LEAST_GAIN = 4
"""A value is multiplied out only if it has this many times the elements of anything that it reads."""


class Factor(NamedTuple):
    value: int
    use: Literal["itself", "reciprocal", "if_true", "if_false"] = "itself"


class Monomial(NamedTuple):
    sign: int
    factors: tuple[Factor, ...]


class Term(NamedTuple):
    sign: int
    sides: tuple[tuple[Factor, ...], tuple[Factor, ...]]
    loops: tuple[frozenset[int], frozenset[int]]


class Expansion:
    """Of the value that an op's body yields for one output."""

    def __init__(self, op: Node, slot: int, whole: Tile) -> None:
        block = op.blocks[0]
        self._op, self._slot, self._whole = op, slot, whole
        self._makers = {result: node for node in block.nodes for result in node.results}
        self._carried = block.arguments[slot]
        self._formulas: dict[int, Formula] = {}
        self._monomials: dict[int, list[Monomial]] = {}
        self.additions = 0
        """How often one point adds to the running value."""
        self.is_plain = True
        """Whether each term is one value, or one product, as it is written."""

    def terms(self) -> list[Term] | None:
        """None unless the body only adds to the running value."""
        block, added = self._op.blocks[0], list[Monomial]()
        value = block.terminator.operands[self._slot - len(block.arguments)]
        while value != self._carried:
            node = self._makers.get(value)
            carriers = [each for each in node.operands if self._slot in self._formula(each).operands] if node else []
            if node is None or len(carriers) != 1:
                return None
            place = node.operands.index(value := carriers[0])
            if node.name == "math.fma" and place == 2:
                added += self._product(node.operands[:2], 0)
                self.additions += 1  # it is no plain sum, and so counts twice
            elif _SIGNS.get(node.name, (0, 0))[place % 2] == 1:
                added += _signed(_SIGNS[node.name][1 - place], self._top(node.operands[1 - place]))
            else:
                return None
            self.additions += 1
        return [self._halved(each) for each in added] or None

    def _top(self, value: int) -> list[Monomial]:
        node = self._makers.get(value)
        return self._product(node.operands, 0) if node and node.name in _PRODUCTS else self._expanded(value, 0)

    def _expanded(self, value: int, depth: int) -> list[Monomial]:
        if value not in self._monomials:
            found = self._multiplied_out(value, depth + 1) if depth < _MOST_DEPTH and self._is_large(value) else None
            fits = found and len(found) <= _MOST_MONOMIALS and all(len(each.factors) <= _MOST_FACTORS for each in found)
            self._monomials[value] = found if found and fits else [Monomial(1, (Factor(value),))]
            self.is_plain &= not fits
        return self._monomials[value]

    def _multiplied_out(self, value: int, depth: int) -> list[Monomial] | None:
        node = self._makers[value]
        if node.name in _SIGNS:
            pairs = zip(_SIGNS[node.name], node.operands, strict=True)
            return [each for sign, operand in pairs for each in _signed(sign, self._expanded(operand, depth))]
        if node.name in _PRODUCTS:
            return self._product(node.operands, depth)
        if node.name == "arith.divf" and not self._is_large(node.operands[1]):
            return _times(Factor(node.operands[1], "reciprocal"), self._expanded(node.operands[0], depth))
        if node.name == "arith.select" and not self._is_large(condition := node.operands[0]):
            then, otherwise = (self._expanded(operand, depth) for operand in node.operands[1:])
            return _times(Factor(condition, "if_true"), then) + _times(Factor(condition, "if_false"), otherwise)
        return None

    def _product(self, operands: Iterable[int], depth: int) -> list[Monomial]:
        pairs = product(*(self._expanded(operand, depth) for operand in operands))
        return [Monomial(left.sign * right.sign, left.factors + right.factors) for left, right in pairs]

    def _halved(self, monomial: Monomial) -> Term:
        """The two groups of factors that have the fewest elements."""
        (first, *others), terms = monomial.factors, []
        for chosen in product((False, True), repeat=len(others)):
            left = (first, *(each for each, taken in zip(others, chosen, strict=True) if taken))
            right = tuple(each for each, taken in zip(others, chosen, strict=True) if not taken)
            terms.append(Term(monomial.sign, (left, right), (self._loops(left), self._loops(right))))
        return min(terms, key=lambda term: (not term.sides[1], sum(map(self._size, term.loops))))

    def _is_large(self, value: int) -> bool:
        formula, maps = self._formula(value), self._op.attributes["indexing_maps"]
        read = max((self._size(maps[number].loops) for number in formula.operands), default=math.inf)
        return self._size(formula.loops) >= _LEAST_GAIN * read

    def _loops(self, factors: Iterable[Factor]) -> frozenset[int]:
        return frozenset[int]().union(*(self._formula(factor.value).loops for factor in factors))

    def _size(self, loops: Iterable[int]) -> int:
        return math.prod(len(self._whole[loop]) for loop in loops)

    def _formula(self, value: int) -> Formula:
        if value not in self._formulas:
            self._formulas[value] = Formula(self._op, [value])
        return self._formulas[value]


def _signed(sign: int, monomials: list[Monomial]) -> list[Monomial]:
    return [Monomial(sign * each.sign, each.factors) for each in monomials]


def _times(factor: Factor, monomials: list[Monomial]) -> list[Monomial]:
    return [Monomial(each.sign, (*each.factors, factor)) for each in monomials]
