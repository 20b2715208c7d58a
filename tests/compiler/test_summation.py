import numpy as np
import pytest
import torch

import mlir_rl
from mlir_rl.benchmarks import operators

SCHEDULES = [
    "vectorize(d1=16, d0=3)",
    "pack(1) unroll(d2=3) vectorize(d1=16, d0=3)",
    "tile(d2=200) vectorize(d1=16, d0=3)",
    "tile(d2=700) tile(d2=100) vectorize(d1=8)",
    "tile(d0=3, d1=16, d2=1000) unroll(d2=4) vectorize(d0=3)",
]


def product(terms, schedule, draw):
    program = operators.matmul(7, terms, 21).program
    a, b = (draw(each.shape).astype(np.float32) for each in program.signature.arguments)
    return mlir_rl.compile(program, f"operation_1: fuse(operation_0) {schedule}")(a, b), a, b


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("terms", [513, 1024, 2051])
def test_the_blocks_hold_every_term_once(terms, schedule):
    random = np.random.default_rng(0)
    got, a, b = product(terms, schedule, lambda shape: random.integers(-30, 30, shape))
    np.testing.assert_array_equal(got, a @ b)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_long_product_rounds_far_less_than_one_running_total(schedule):
    got, a, b = product(8192, schedule, np.random.default_rng(0).standard_normal)
    truth, running = a.astype(float) @ b, np.cumsum(a[:, :, None] * b, axis=1)[:, -1]
    assert np.linalg.norm(got - truth) < np.linalg.norm(running - truth) / 3


@pytest.mark.parametrize(
    "loops", ["unroll(d6=3)", "interchange(d0, d1, d2, d3, d5, d6, d4)", "tile(d4=48) unroll(d4=4)"]
)
@pytest.mark.parametrize("channels", [64, 100, 450])
def test_the_blocks_of_a_convolution_hold_every_term_once(channels, loops):
    torch.manual_seed(0)
    image, filters = (torch.randint(-9, 9, (count, channels, *rest)).float() for count, *rest in ((2, 6, 7), (9, 3, 3)))
    program = mlir_rl.from_torch(torch.nn.functional.conv2d, (image, filters))
    got = mlir_rl.compile(program, f"operation_1: {loops} vectorize(d3=5, d1=4)")(image, filters)
    np.testing.assert_array_equal(got, torch.nn.functional.conv2d(image.double(), filters.double()))
