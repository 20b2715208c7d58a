from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlir_rl
from mlir_rl import MlirRLError
from mlir_rl.benchmarks.primitives import EINSUM_TREES
from tests.support import arguments_for, assert_close, random_plan

SIZES = dict(zip("ijklI", (3, 5, 4, 2, 6), strict=True))
FLAT_TREES = ["ca,bc->ba", "ie,hdi,cgh,bfg,af->abcde", "dgij,cfhj,aefg,behi->abcd"]


@pytest.mark.parametrize(
    "expression",
    ["ij,jk->ik", "ij,jk", "ii", "ii->i", "ji", "i,j->ij", "ij->", "iI,Ij,jk,kl->li", ",i->i", " i j , j -> i"],
)
def test_subscripts_mean_what_they_do_in_numpy(expression):
    program = mlir_rl.from_einsum(expression, SIZES)
    arguments = arguments_for(program)
    assert_close(mlir_rl.compile(program)(*arguments), np.einsum(expression, *arguments))


@pytest.mark.parametrize(("tree", "flat"), list(zip(EINSUM_TREES, FLAT_TREES, strict=True)))
def test_trees_match_numpy_under_a_random_schedule(tree, flat):
    program = mlir_rl.from_einsum(tree[0], [2, 3, 4, 5, 3, 2, 4, 3, 2, 5], "f64")
    arguments = arguments_for(program)
    assert_close(mlir_rl.compile(program, random_plan(program, 0).schedule)(*arguments), np.einsum(flat, *arguments))


@pytest.mark.parametrize("dtype", ["i32", np.int32, "INT32", np.dtype("int32")])
def test_a_dtype_has_many_spellings(dtype):
    program = mlir_rl.from_einsum("i,i", {"i": 1e1}, dtype)
    a, b = arguments_for(program)
    assert mlir_rl.compile(program)(a, b) == a @ b


@pytest.mark.parametrize(
    ("expression", "sizes", "cause"),
    [
        ("[0,1],[1,2->[0,2]", [2, 2, 2], "position 11: expected ',' or ']'"),
        ("ij,jk->iz", SIZES, "position 9: dimension z is in the output but in none"),
        ("ij->ii", SIZES, "position 6: dimension i is in the output twice"),
        ("i...->i", SIZES, "position 2: an ellipsis"),
        ("", SIZES, "position 1"),
        ("[0,1]->[1,0]", [2], "none for dimension 1"),
        ("ij", {"i": 2, "j": 0}, "size of dimension j"),
        ("ij", {"i": 2, "j": float("inf")}, "size of dimension j"),
        ("[" * 500, [], "deeper than the limit"),
    ],
)
def test_a_malformed_einsum_is_explained(expression, sizes, cause):
    with pytest.raises(MlirRLError, match=cause):
        mlir_rl.from_einsum(expression, sizes)


@st.composite
def subscripts(draw):
    operands = draw(st.lists(st.text("ijklI", max_size=3), min_size=1, max_size=3).filter(any))
    output = draw(st.lists(st.sampled_from(sorted({*"".join(operands)})), unique=True))
    return draw(st.sampled_from([",", " , "])).join(operands) + draw(st.sampled_from(["", "->" + "".join(output)]))


@settings(max_examples=25)
@given(subscripts())
def test_any_subscripts_agree_with_numpy(expression):
    program = mlir_rl.from_einsum(expression, SIZES, "f64")
    arguments = arguments_for(program)
    assert_close(mlir_rl.compile(program)(*arguments), np.einsum(expression, *arguments))


@given(st.text(max_size=12) | st.text("[],->0123²٣ij ", max_size=24))
def test_any_characters_give_a_program_or_a_place(text):
    try:
        assert mlir_rl.from_einsum(text, {0: 2, 1: 3, "i": 2, "j": 3}).operations
    except MlirRLError as error:
        assert "position" in str(error) or "dimension" in str(error)


@given(st.lists(st.sampled_from(["[", "]", ",", "->", "0", "1", "i", "j", " ", "-", "[0,1]", "ij"]), max_size=9))
def test_any_text_gives_a_program_or_our_error(tokens):
    with suppress(MlirRLError):
        assert mlir_rl.from_einsum("".join(tokens), {0: 2, 1: 3, "i": 2, "j": 3}).operations
