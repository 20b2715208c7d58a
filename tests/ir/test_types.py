import ml_dtypes
import numpy as np
import pytest

import mlir_rl
from mlir_rl import Program

HALVE = """
func.func @main(%x: tensor<4xui8>) -> tensor<4xui8> {
  %a = CAST %x : tensor<4xui8> to tensor<4xi8>
  %two = arith.constant dense<2> : tensor<4xi8>
  %b = linalg.div_unsigned ins(%a, %two : tensor<4xi8>, tensor<4xi8>) outs(%a : tensor<4xi8>) -> tensor<4xi8>
  %y = CAST %b : tensor<4xi8> to tensor<4xui8>
  return %y : tensor<4xui8>
}"""
PIXELS = np.array([0, 7, 200, 255], np.uint8)


@pytest.mark.parametrize("cast", ["tensor.bitcast", "builtin.unrealized_conversion_cast"])
def test_only_the_signature_is_unsigned(cast):
    program = Program.from_text(HALVE.replace("CAST", cast))
    assert "ui8" not in program.kernel_code
    assert cast not in program.kernel_code
    assert Program.from_text(program.code).hash == program.hash
    np.testing.assert_array_equal(mlir_rl.compile(program)(PIXELS), PIXELS // 2, strict=True)


def test_signs_are_part_of_the_hash():
    text = HALVE.replace("CAST", "tensor.bitcast")
    assert Program.from_text(text).hash != Program.from_text(text.replace("ui8", "si8")).hash


def test_an_op_on_unsigned_tensors_can_be_scheduled():
    program = Program.from_text("""
    func.func @main(%x: tensor<4xui8>) -> tensor<4xf32> {
      %e = tensor.empty() : tensor<4xf32>
      %y = linalg.map ins(%x : tensor<4xui8>) outs(%e : tensor<4xf32>) (%v: ui8, %out: f32) {
        %bits = builtin.unrealized_conversion_cast %v : ui8 to i8
        %f = arith.uitofp %bits : i8 to f32
        linalg.yield %f : f32
      }
      return %y : tensor<4xf32>
    }""")
    np.testing.assert_array_equal(mlir_rl.compile(program, "v1 operation_0: vectorize(d0=4)")(PIXELS), PIXELS)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint64, ml_dtypes.bfloat16])
def test_einsum_takes_unsigned_and_bfloat16(dtype):
    program = mlir_rl.from_einsum("i,j->ij", {"i": 4, "j": 4}, dtype)
    x = PIXELS.astype(dtype)
    np.testing.assert_array_equal(mlir_rl.compile(program)(x, x), x[:, None] * x, strict=True)


def test_a_program_may_only_move_data():
    program = Program.from_text("""
    func.func @move(%x: tensor<4xui8>) -> (tensor<2xui8>, tensor<4xui8>) {
      %y = tensor.extract_slice %x[1] [2] [2] : tensor<4xui8> to tensor<2xui8>
      return %y, %x : tensor<2xui8>, tensor<4xui8>
    }""")
    assert Program.from_text(program.code).hash == program.hash
    odd, whole = mlir_rl.compile(program)(PIXELS)
    assert (odd.tolist(), whole.tolist()) == ([7, 255], PIXELS.tolist())


def test_a_program_may_have_only_scalars():
    text = "func.func @twice(%x: f32) -> f32 {\n%y = arith.addf %x, %x : f32\nreturn %y : f32\n}"
    assert mlir_rl.compile(Program.from_text(text))(1.5) == 3
