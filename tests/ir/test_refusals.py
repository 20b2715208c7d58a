"""What stays out is refused on loading, with the user's own op or type and its place."""

from random import Random

import numpy as np
import pytest

from mlir_rl import MlirRLError, Program
from mlir_rl.ir.screening import Generated

PROGRAM = """!v = tensor<4xf32>
func.func @main(%v: !v, %n: index) -> !v {
  %c4 = arith.constant 4 : index
  %zero = arith.constant 0.0 : f32
  LINE
  %r = linalg.fill ins(%x : f32) outs(%v : !v) -> !v
  return %r : !v
}"""
FIRST = "%c0 = arith.constant 0 : index %x = tensor.extract %t[%c0]"


def copy(read, written="i", size=4, loops=4):
    return f"""func.func @main(%a: tensor<{size}xf32>, %b: tensor<{loops}xf32>, %c: tensor<4xf32>) -> tensor<4xf32> {{
  %r = linalg.generic {{iterator_types = ["parallel"], indexing_maps = [affine_map<(i) -> ({read})>,
      affine_map<(i) -> (i)>, affine_map<(i) -> ({written})>]}}
      ins(%a, %b : tensor<{size}xf32>, tensor<{loops}xf32>) outs(%c : tensor<4xf32>) {{
    ^bb0(%x: f32, %y: f32, %z: f32): linalg.yield %x : f32
  }} -> tensor<4xf32>
  return %r : tensor<4xf32>
}}"""


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("%z = complex.create %zero, %zero : complex<f32> %x = complex.re %z : complex<f32>", "complex<f32> is not"),
        ("%h = arith.truncf %zero : f32 to f8E5M2 %x = arith.extf %h : f8E5M2 to f32", "truncf: f8E5M2 is not"),
        ("%h = arith.extf %zero : f32 to f128 %x = arith.truncf %h : f128 to f32", "f128 is not supported"),
        (
            "%t = arith.constant dense<[1, 0]> : tensor<2xi2> %i = tensor.extract %t[%n] : tensor<2xi2> "
            "%x = arith.sitofp %i : i2 to f32",
            "tensor<2xi2> is not supported",
        ),
        ('%x = llvm.inline_asm "", "=x" : () -> f32', "llvm.inline_asm is not supported"),
        (f"%t = tosa.abs %v : (!v) -> !v {FIRST} : !v", "tosa.abs is not supported"),
        ('%t = tensor.empty() : tensor<4xf32, "csr"> %x = tensor.extract %t[%n] : tensor<4xf32, "csr">', "encoding"),
        ("%i = arith.constant 1 : i32 %x = builtin.unrealized_conversion_cast %i : i32 to f32", "only add or remove"),
        (
            "%e = tensor.empty(%n) : tensor<?xf32> %t = linalg.exp ins(%e : tensor<?xf32>) outs(%e : tensor<?xf32>) "
            "-> tensor<?xf32> %x = tensor.extract %t[%n] : tensor<?xf32>",
            r"linalg.exp: tensor<\?xf32> has a dynamic shape",
        ),
        (
            "%a = tensor.cast %v : !v to tensor<?xf32> %b = tensor.cast %a : tensor<?xf32> to tensor<8xf32> "
            "%x = tensor.extract %b[%n] : tensor<8xf32>",
            "is a tensor<4xf32>, which is no tensor<8xf32>",
        ),
        (
            "%t = tensor.expand_shape %v [[0, 1]] output_shape [1, 8] : !v into tensor<1x4xf32> "
            "%x = tensor.extract %t[%n, %n] : tensor<1x4xf32>",
            "output_shape",
        ),
        (
            "%w = vector.broadcast %zero : f32 to vector<2x2xf32> "
            "%x = vector.extract %w[%n, 0] : f32 from vector<2x2xf32>",
            "not supported with a variable row",
        ),
        ("%x = tensor.extract %v[%c4] : !v", "index 4 is out of range for dimension 0 of tensor<4xf32>"),
        (f"%t = tensor.extract_slice %v[%c4] [2] [1] : !v to tensor<2xf32> {FIRST} : tensor<2xf32>", "index 4 is out"),
        ("%i = affine.apply affine_map<(i) -> (i floordiv 0)>(%n) %x = tensor.extract %v[%i] : !v", "floordiv 0"),
        ("%x = vector.extractelement %w[%n : index] : vector<4xf32>", r"is written vector.extract %v\[%i\]"),
        (
            "%u = tensor.empty() : tensor<ui8> %t = linalg.add ins(%u, %u : tensor<ui8>, tensor<ui8>) "
            "outs(%u : tensor<ui8>) -> tensor<ui8> %x = arith.negf %zero : f32",
            "tensor.bitcast",
        ),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(line, cause):
    with pytest.raises(MlirRLError, match=rf"^mine:5:\d+: .*{cause}"):
        Program.from_text(PROGRAM.replace("LINE", line), name="mine")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (copy("i mod 0"), "mod 0"),
        (copy("(i mod 3) * 3"), "reaches 6, .* operand 0"),
        (copy("i", "i - (i mod 3) * 2"), "reaches -2, .* operand 2"),
        (copy("i", loops=0), "has size 0, and loop d0 has 4 iterations"),
        (copy("i").replace("f32", "f8E4M3FN"), "tensor<4xf8E4M3FN> is not supported"),
    ],
    ids=["mod-zero", "input", "output", "empty", "argument"],
)
def test_a_faulty_op_is_refused(text, cause):
    with pytest.raises(MlirRLError, match=rf"^mine:\d:\d+: .*{cause}"):
        Program.from_text(text, name="mine")


def test_text_that_crashes_the_parser_is_refused():
    with pytest.raises(MlirRLError, match=r"^mine: .*crashes"):
        Program.from_text(copy("i mod (1 - 1)"), name="mine")


@pytest.mark.parametrize("seed", range(40))
def test_an_index_is_refused_just_when_it_leaves_its_tensor(seed):
    random, i = Random(seed), np.arange(12)
    a, b, c, d = (random.randint(-2, 3) for _ in range(4))
    modulus, divisor = random.randint(2, 5), random.randint(2, 5)
    values = (a * i + b) % modulus + c * (i // divisor) + d
    text = Generated(copy(f"({a} * i + {b}) mod {modulus} + {c} * (i floordiv {divisor}) + {d}", "i mod 4", 9, 12))
    if values.min() < 0 or values.max() > 8:
        with pytest.raises(MlirRLError):
            Program.from_text(text)
    else:
        assert Program.from_text(text).operations
