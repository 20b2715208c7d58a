import pickle
import shutil

import numpy as np
import pytest

import mlir_rl
from mlir_rl import MlirRLError, Program
from mlir_rl.ir import weights
from tests.support import FORMATS, arguments_for, assert_close

STORED = FORMATS / "weighted-v1.mlir"
MATRIX = np.arange(6 * 20, dtype=np.float32).reshape(6, 20)
PACKED = "operation_1: fuse(operation_0) pack(1) vectorize(d1=16, d0=3)"


@pytest.mark.parametrize("schedule", [None, PACKED])
def test_released_weights_open_and_hold_from_call_to_call(schedule):
    program = pickle.loads(pickle.dumps(Program.from_file(STORED)))
    kernel = mlir_rl.compile(program, schedule)
    for seed in range(2):
        (x,) = arguments_for(program, seed)
        assert_close(kernel(x), x @ MATRIX)


def test_a_saved_program_takes_its_weights_along(tmp_path):
    Program.from_file(STORED).save(tmp_path / "copy.mlir")
    assert np.array_equal(Program.from_file(tmp_path / "copy.mlir").load_weights()["matrix"], MATRIX)


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (None, "its weights are missing"),
        (b"PK", "damaged"),
        ({"other": MATRIX}, "the weight 'matrix' is not in"),
        ({"matrix": MATRIX.T}, r"must be 6x20xf32, and is float32 \(20, 6\)"),
        ({"/format": np.array(2)}, "format 2"),
    ],
)
def test_weights_that_do_not_fit_are_explained(tmp_path, stored, cause):
    shutil.copy(STORED, tmp_path / "net.mlir")
    if isinstance(stored, bytes):
        (tmp_path / "net.weights.npz").write_bytes(stored)
    elif stored:
        weights.write_weights(tmp_path / "net.weights.npz", stored)
    with pytest.raises(MlirRLError, match=cause):
        mlir_rl.compile(Program.from_file(tmp_path / "net.mlir"))


def test_elided_weights_are_refused_with_their_place():
    text = STORED.read_text().replace(
        'bufferization.alloc_tensor() {weight = "matrix"}', "arith.constant dense_resource<__elided__>"
    )
    with pytest.raises(MlirRLError, match=r"program:\d+:\d+: the weights of __elided__ were removed"):
        Program.from_text(text)
