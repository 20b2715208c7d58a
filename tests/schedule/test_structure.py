"""`fold`, `layout` and `winograd`, against PyTorch."""

import copy
from functools import cache
from random import Random

import pytest
import torch
from torch import nn
from torch.nn import functional

import mlir_rl
from mlir_rl import MlirRLError, Schedule
from mlir_rl.benchmarks import operators
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.transformation import Stage
from tests.support import assert_close, menu


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.first, self.second = (nn.Conv2d(inputs, 8, 3, padding=1) for inputs in (3, 8, 8))

    def forward(self, x):
        x = self.stem(x).relu()
        return functional.max_pool2d((x + self.second(self.first(x).relu())).relu(), 3, 2, 1).flatten(1) * 2


class Dense(nn.Module):
    """A concatenation of a tensor and of what is computed from it, inside a pad."""

    def __init__(self):
        super().__init__()
        self.stem, self.grow, self.last = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 4, 1), nn.Conv2d(12, 5, 3)

    def forward(self, x):
        x = self.stem(x)
        return self.last(functional.pad(torch.cat([x, self.grow(x).tanh()], 1), (2, 0, 1, 3), value=0.5)), x.sum((2, 3))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(12, 36), nn.Linear(12, 12)

    def forward(self, x):
        parts = (each.unflatten(-1, (3, 4)).transpose(1, 2) for each in self.inner(x).split(12, -1))
        mixed = functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)
        return (x + self.outer(mixed))[:, 1::2]


MODULES = {Residual: (2, 3, 7, 10), Dense: (1, 3, 5, 6), Attention: (2, 5, 12)}


@cache
def imported(kind):
    torch.manual_seed(0)
    module, x = kind().eval().requires_grad_(False), torch.randn(MODULES[kind])
    return mlir_rl.from_torch(module, x), x, module(x)


def assert_gives(kernel, x, expected):
    for _ in range(2):  # the second call finds packed weights, and what the first left in the workspace
        results = kernel(x)
        for got, want in zip(
            *(each if isinstance(each, tuple) else (each,) for each in (results, expected)), strict=True
        ):
            assert_close(got.numpy(), want.numpy(), kernel.schedule)


def structural_plan(program, seed, threads):
    """Uniform episodes seldom get far into an op's structure."""
    random, cursor = Random(seed), Cursor(Plan.of(program), menu(threads))
    while not cursor.done:
        options = cursor.choice.options
        if cursor.choice.kind == "transformation" and random.random() < 0.8:
            options = [n for n in options if cursor.menu.actions[n].stage == Stage.STRUCTURE] or options
        cursor.choose(random.choice(options))
    return cursor.plan


@pytest.mark.parametrize("kind", MODULES)
def test_what_the_masks_allow_replays_and_is_right(kind):
    (program, x, expected), names = imported(kind), set()
    for seed in range(10):
        schedule = structural_plan(program, seed, 1 + seed % 2).schedule
        assert Plan.of(program, Schedule.parse(str(schedule))).schedule == schedule
        assert_gives(mlir_rl.compile(program, str(schedule), 1 + seed % 2), x, expected)
        names |= {step.name for _, step in schedule.steps}
    assert names >= {"layout", "fold" if kind is Attention else "winograd"}


def convolution(channels, filters, height, width, dtype=torch.float32):
    torch.manual_seed(0)
    module = nn.Conv2d(channels, filters, 3, padding=1, dtype=dtype).requires_grad_(False)
    x = torch.randn(2, channels, height, width, dtype=dtype)
    return mlir_rl.from_torch(module, x), x, copy.deepcopy(module).double()(x.double())


@pytest.mark.parametrize(("tile", "bound"), [(2, 16), (4, 64), (6, 512)])
@pytest.mark.parametrize("shape", [(8, 3, 2, 13), (64, 24, 14, 9), (9, 8, 7, 12, torch.float64)])
def test_winograd_keeps_to_its_stated_error(tile, bound, shape):
    program, x, exact = convolution(*shape)
    schedule = f"operation_1: fuse(operation_0) layout(0, d4) winograd({tile}) vectorize(d1=8)"
    error = (mlir_rl.compile(program, schedule)(x) - exact).abs().max() / exact.abs().max()
    assert error <= bound * torch.finfo(x.dtype).eps


@pytest.mark.parametrize("tile", [2, 4, 6])
def test_the_check_passes_winograd_on_filters_that_are_arguments(tile):
    program = operators.conv("nhwc", 1, 8, 11, 16, 3, 1).program
    with Meter(cache=False) as meter:
        plan = Plan.of(program, Schedule.parse(f"operation_1: fuse(operation_0) winograd({tile})"))
        assert "operation_1.filter" in plan.state.pending
        assert meter.submit(plan).result().status == "ok"


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("winograd(3)", "side of a tile: 2, 4, 6"),
        ("tile(d1=4) winograd(2)", "must come before"),
        ("img2col winograd(2)", "no 3x3 convolution"),
        ("fold(0)", "no reshape or slice"),
        ("layout(9, d1)", "the operands are"),
        ("layout(0, d1)", "must index exactly one dimension"),
        ("layout(0, d4=3)", "do not divide"),
        ("layout(0, d4) layout(1, d1)", "takes a copy"),
        ("layout(1, d1) fuse(operation_1.copy)", "would undo the layout"),
    ],
)
def test_a_refusal_names_its_cause(step, cause):
    with pytest.raises(MlirRLError, match=cause):
        mlir_rl.compile(convolution(8, 8, 5, 5)[0], f"operation_1: {step}")
