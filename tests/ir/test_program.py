import pickle

import numpy as np
import pytest

import mlir_rl
from mlir_rl import MlirRLError, Program
from mlir_rl.benchmarks import operators
from tests.support import arguments_for, assert_close, hazard

MATMUL = operators.matmul(4, 5, 6).source
TIMED = """
func.func private @nanoTime() -> i64 attributes {llvm.emit_c_interface}
func.func @main(%a: tensor<4x5xf64>, %b: tensor<5x6xf64>, %c: tensor<4x6xf64>) -> (tensor<4x6xf64>, i64) {
  %start = call @nanoTime() : () -> i64
  %0 = linalg.matmul ins(%a, %b : tensor<4x5xf64>, tensor<5x6xf64>) outs(%c : tensor<4x6xf64>) -> tensor<4x6xf64>
  %end = call @nanoTime() : () -> i64
  %elapsed = arith.subi %end, %start : i64
  return %0, %elapsed : tensor<4x6xf64>, i64
}"""
DOUBLE = """
func.func {visibility} @{name}(%x: tensor<8xi32>) -> tensor<8xi32> {{
  %0 = linalg.add ins(%x, %x : tensor<8xi32>, tensor<8xi32>) outs(%x : tensor<8xi32>) -> tensor<8xi32>
  return %0 : tensor<8xi32>
}}"""


def test_features_of_a_strided_convolution():
    fill, conv = Program.from_text(operators.conv("nchw", 2, 3, 9, 4, 3, 2).source).operations.values()
    assert [(loop.extent, loop.kind[0]) for loop in conv.loops] == [
        *[(2, "p"), (4, "p"), (4, "p"), (4, "p")],
        *[(3, "r"), (3, "r"), (3, "r")],
    ]
    assert conv.loads[0].matrix(7)[2] == [0, 0, 2, 0, 0, 1, 0, 0]
    assert (conv.op_count["*"], conv.op_count["+"], conv.op_count["/"]) == (1, 1, 0)
    assert (conv.family, conv.operation_type, conv.operation_name) == ("conv", "conv", "linalg.conv_2d_nchw_fchw")
    assert (conv.producers, fill.consumers) == (("operation_0",), ("operation_1",))


def test_the_timing_harness_is_stripped():
    program = Program.from_text(TIMED)
    a, b, c = arguments_for(program)
    assert_close(mlir_rl.compile(program)(a, b, c), c + a @ b)


def test_private_calls_are_inlined():
    caller = """
    func.func @main(%x: tensor<8xi32>) -> (tensor<8xi32>, tensor<8xi32>) {
      %0 = call @twice(%x) : (tensor<8xi32>) -> tensor<8xi32>
      %1 = call @twice(%0) : (tensor<8xi32>) -> tensor<8xi32>
      return %0, %1 : tensor<8xi32>, tensor<8xi32>
    }"""
    program = Program.from_text(DOUBLE.format(visibility="private", name="twice") + caller)
    x = np.arange(8, dtype=np.int32)
    assert list(program.operations) == ["operation_0", "operation_1"]
    np.testing.assert_array_equal(mlir_rl.compile(program)(x), (2 * x, 4 * x))


def test_several_functions_need_an_entry():
    text = DOUBLE.format(visibility="", name="one") + DOUBLE.format(visibility="", name="two")
    with pytest.raises(MlirRLError, match="@one, @two"):
        Program.from_text(text)
    assert "@two" in Program.from_text(text, entry="two").code


def test_the_hash_sees_content_alone():
    renamed = "// a comment\n" + MATMUL.replace("%arg0", "%left").replace("@main", "@forward")
    assert Program.from_text(renamed).hash == Program.from_text(MATMUL).hash
    assert Program.from_text(operators.matmul(4, 5, 7).source).hash != Program.from_text(MATMUL).hash


def test_a_file_saved_on_windows_is_the_same_program(tmp_path):
    path = tmp_path / "saved.mlir"
    path.write_bytes(b"\xef\xbb\xbf" + MATMUL.replace("\n", "\r\n").encode())
    assert Program.from_file(path).hash == Program.from_text(MATMUL).hash


def test_a_program_survives_pickling():
    program = hazard("softmax")
    assert pickle.loads(pickle.dumps(program)).hash == program.hash


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MATMUL.replace("linalg.fill ins", "linalg.fill in"), r"bad\.mlir:4:\d+"),
        ("func.func @main() {\n  mystery.op\n  return\n}", r"bad\.mlir:2:3.*mystery"),
        (MATMUL.replace("4x5x", "4x?x").replace("5x6x", "?x6x"), r"bad\.mlir.*dynamic shape"),
        ("func.func @main() {\n  return\n}", r"bad\.mlir: there is no linalg op"),
        ("", r"bad\.mlir: there is no linalg op"),
        ("module {" * 5000, r"bad\.mlir: brackets nest deeper"),
        (TIMED.replace("nanoTime", "system"), r"bad\.mlir.*@system"),
        (None, r"bad\.mlir: No such file"),
    ],
    ids=["syntax", "dialect", "dynamic", "no-linalg", "empty", "nesting", "external-call", "missing"],
)
def test_bad_input_names_the_file_and_the_cause(tmp_path, text, cause):
    path = tmp_path / "bad.mlir"
    if text is not None:
        path.write_text(text)
    with pytest.raises(MlirRLError, match=cause):
        Program.from_file(path)
