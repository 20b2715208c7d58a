from dataclasses import replace

import numpy as np
import pytest

import mlir_rl
from benchmarks.lossy_programs import lossy_program
from mlir_rl import MlirRLError
from mlir_rl.ir.weights import Example, example_arrays
from mlir_rl.tuning.framework import check_against_framework
from tests.support import arguments_for

ANSWERS = {
    "masked_1e9": lambda product: np.where(np.tri(*product.shape), product, np.float32(-1e9)),
    "saturated_reciprocal": lambda product: 1 / product,
    "quantized_result": lambda product: np.rint(4 * product).clip(-128, 127).astype(np.int8),
}


def imported(name, change=lambda product: product):
    program = lossy_program(name, 300, 300, 300)
    a, b = arguments = arguments_for(program)
    result = ANSWERS[name](change((a.astype(float) @ b).astype(np.float32)))
    return replace(program, weight_source=example_arrays(Example(tuple(arguments), (result,))))


@pytest.mark.parametrize("name", ANSWERS)
def test_rounding_passes_and_a_small_fault_does_not(name):
    def check(program):
        check_against_framework(mlir_rl.compile(program), program.load_example(), 0)

    check(imported(name))
    with pytest.raises(MlirRLError, match=f"{name}: the kernel does not match PyTorch.* element"):
        check(imported(name, lambda product: product * np.float32(1.002)))


def test_optimize_reports_a_mismatch_as_an_error():
    with pytest.raises(MlirRLError, match="does not match PyTorch"):
        mlir_rl.optimize(imported("masked_1e9", np.negative), 0, method="random", progress=False)
