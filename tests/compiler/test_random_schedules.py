"""Whatever the masks allow compiles, and gives NumPy's or PyTorch's answer."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from mlir_rl import Program
from mlir_rl.benchmarks import layers, operators
from mlir_rl.compiler.kernel import Kernel
from mlir_rl.ir.builder import Builder
from mlir_rl.machine import Machine
from mlir_rl.schedule.schedule import Plan
from tests.support import HAZARDS, arguments_for, assert_close, hazard, random_plan


def in_torch(function, layout="nchw"):
    def answer(image, *others):
        image = torch.from_numpy(image if layout == "nchw" else image.transpose(0, 3, 1, 2))
        result = function(image, *map(torch.from_numpy, others)).numpy()
        return result if layout == "nchw" else result.transpose(0, 2, 3, 1)

    return answer


def dilated_conv():
    build = Builder()
    return build.text(layers.conv(build, "nchw", build.argument(1, 3, 23, 23), 5, 3, 1, dilation=2))


def two_layers():
    build = Builder()
    hidden = layers.relu(build, layers.matmul(build, build.argument(13, 20), build.argument(20, 35)))
    return build.text(layers.add(build, layers.matmul(build, hidden, build.argument(35, 18)), build.argument(13, 18)))


ON_MEMREFS = """
func.func @main(%a: memref<9x12xi32>, %b: memref<12x21xi32>, %c: memref<9x21xi32>) {
  %product = memref.alloc() : memref<9x21xi32>
  %one = arith.constant 1 : i32
  linalg.fill ins(%one : i32) outs(%product : memref<9x21xi32>)
  linalg.matmul ins(%a, %b : memref<9x12xi32>, memref<12x21xi32>) outs(%product : memref<9x21xi32>)
  linalg.add ins(%product, %c : memref<9x21xi32>, memref<9x21xi32>) outs(%c : memref<9x21xi32>)
  return
}"""

PROGRAMS = {
    "matmul_f64": (operators.matmul(19, 40, 33, "f64", accumulate=True).source, lambda a, b, c: c + a @ b),
    "batch_matmul": (operators.batch_matmul(3, 14, 24, 40).source, np.matmul),
    "conv_nchw": (
        operators.conv("nchw", 2, 3, 21, 20, 5, 2).source,
        in_torch(lambda x, w: torch.conv2d(x, w, None, 2)),
    ),
    "conv_nhwc": (
        operators.conv("nhwc", 2, 6, 9, 24, 3, 1).source,
        in_torch(lambda x, w: torch.conv2d(x, w.permute(3, 2, 0, 1)), "nhwc"),
    ),
    "conv_dilated": (dilated_conv(), in_torch(lambda x, w: torch.conv2d(x, w, dilation=2))),
    "depthwise": (
        operators.depthwise_conv("nchw", 2, 5, 37, 3, 2).source,
        in_torch(lambda x, w: torch.conv2d(x, w[:, None], stride=2, groups=5)),
    ),
    "pooling": (
        operators.pooling("nchw", "max", 2, 5, 43, 3, 2).source,
        in_torch(lambda x: functional.max_pool2d(x, 3, 2)),
    ),
    "two_layers": (two_layers(), lambda x, w, v, skip: np.maximum(x @ w, 0) @ v + skip),
    "dense_gelu": (
        operators.dense("gelu", 13, 20, 35).source,
        in_torch(lambda x, w, bias: functional.gelu(x @ w + bias)),
    ),
    "layer_norm": (
        operators.layer_norm(14, 40).source,
        in_torch(lambda x, gain, shift: functional.layer_norm(x, [40], gain, shift)),
    ),
    "transpose": (operators.transpose(37, 50).source, np.transpose),
    "memrefs": (ON_MEMREFS, lambda a, b, c: a @ b + 1 + c),
}


def check(program, answer, seeds):
    arguments = arguments_for(program)
    want = answer(*arguments)
    assert_close(Kernel(Plan.of(program), 1)(*arguments), want, "the root")
    for seed in seeds:
        threads = 1 + seed % 2
        plan = random_plan(program, seed, threads)
        assert_close(Kernel(plan, threads)(*arguments), want, plan.schedule)


@pytest.mark.parametrize("name", HAZARDS)
def test_hazards(name):
    check(hazard(name), HAZARDS[name], range(16))


@pytest.mark.parametrize("name", PROGRAMS)
def test_operators(name):
    text, answer = PROGRAMS[name]
    check(Program.from_text(text), answer, range(24))


@pytest.mark.parametrize("vector_bytes", [16, 32, 64], ids=["NEON", "AVX2", "AVX-512"])
@pytest.mark.parametrize("name", ["matmul_f64", "conv_nchw", "pooling"])
def test_every_vector_width(name, vector_bytes, monkeypatch):
    machine = Machine("other", vector_bytes, 16, (1 << 15, 1 << 20, 1 << 24))
    monkeypatch.setattr("mlir_rl.compiler.kernel.host", lambda: machine)
    text, answer = PROGRAMS[name]
    check(Program.from_text(text), answer, range(100, 106))
