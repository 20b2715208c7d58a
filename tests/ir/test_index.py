from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from mlir_rl.ir.index import Index, digit, loop_index, weighted_sum

EXTENTS = (5, 7, 3)
POINTS = list(product(*map(range, EXTENTS)))


def value(index, point):
    def of(term):
        if isinstance(term, int):
            return point[term]
        quotient = value(term.inner, point) // term.divisor
        return quotient % term.modulus if term.modulus else quotient

    return index.offset + sum(coefficient * of(term) for term, coefficient in index.terms)


indices = st.recursive(
    st.integers(0, 2).map(loop_index),
    lambda inner: (
        st.builds(digit, inner, st.integers(1, 4), st.integers(0, 4))
        | st.lists(st.tuples(inner, st.integers(0, 4)), max_size=3).map(weighted_sum)
    ),
    max_leaves=6,
)


@given(indices)
def test_bounds_hold_every_value(index):
    low, high = index.bounds(EXTENTS)
    assert all(low <= value(index, point) <= high for point in POINTS)


@given(indices, indices)
def test_substituting_composes(outer, inner):
    composed = outer.substitute({0: inner})
    assert all(value(composed, p) == value(outer, (value(inner, p), *p[1:])) for p in POINTS)


def test_the_digits_of_a_number_join_up_again():
    x = loop_index(0)
    assert weighted_sum([(digit(x, 12, 0), 12), (digit(x, 4, 3), 4), (digit(x, 1, 4), 1)]) == x


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 13)), min_size=1, max_size=3), *[st.integers(0, 9)] * 3)
def test_a_simplified_digit_has_the_same_values(loops, offset, divisor, modulus):
    extents, divisor = [extent for extent, _ in loops], divisor + 1
    index = weighted_sum([(Index((), offset), 1), *((loop_index(n), stride) for n, (_, stride) in enumerate(loops))])
    for point in product(*map(range, extents)):
        at = {loop: Index((), value) for loop, value in enumerate(point)}
        quotient = index.substitute(at).offset // divisor
        for simple in (index.digit(divisor, modulus, extents), digit(index, divisor, modulus).simplified(extents)):
            assert simple.substitute(at) == Index((), quotient % modulus if modulus else quotient)
