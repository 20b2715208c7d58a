"""Small networks of real kinds, from `from_torch` to a checked kernel."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

import mlir_rl
from mlir_rl.compiler import executable, objects
from mlir_rl.compiler.executable import Executable
from mlir_rl.compiler.groups import groups_of
from mlir_rl.compiler.pipeline import apply_schedule
from mlir_rl.ir.bindings import fresh_context, linalg_ops, run_passes, walk
from mlir_rl.machine import Target, host
from mlir_rl.measure.meter import Meter
from mlir_rl.measure.pool import LocalPool
from mlir_rl.schedule.schedule import Plan
from mlir_rl.search.sketches import sketches
from mlir_rl.search.space import Space
from mlir_rl.search.structure import structured
from mlir_rl.tuning import single
from mlir_rl.tuning.blocks import assemble, cut
from tests.support import assert_close, menu


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 32, 3, 2, 1), nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.plain = nn.ModuleList(nn.Conv2d(32, 32, 3, padding=1) for _ in range(3))
        self.mix, self.head = nn.Conv2d(64, 24, 1), nn.Linear(24, 10)

    def forward(self, x):
        x = self.stem(x).relu()
        for conv in self.plain:
            x = (x + conv(x)).relu()
        x = functional.max_pool2d(x, 3, 1, 1)
        return self.head(self.mix(torch.cat([x.tanh(), self.depthwise(x)], 1)).mean((2, 3)))


def encoder():
    return nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True)


def imported(make, *shape):
    torch.manual_seed(0)
    module, x = make().eval().requires_grad_(False), torch.randn(shape)
    return mlir_rl.from_torch(module, x), module, x


@pytest.fixture
def jobs(monkeypatch):
    seen, submit = [], LocalPool.submit
    monkeypatch.setattr(LocalPool, "submit", lambda pool, job: seen.append(job) or submit(pool, job))
    return seen


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("model", [(Convolutional, 2, 3, 30, 30), (encoder, 2, 19, 32)])
def test_a_first_answer_is_right_and_runs_no_root_until_that_is_asked_for(model, threads, jobs):
    program, module, x = imported(*model)
    result = mlir_rl.optimize(program, 0, threads, progress=False)
    assert_close(result.kernel(-x).numpy(), module(-x).numpy(), result.schedule)
    assert not jobs
    assert result.speedup == result.root_time_ns / result.time_ns
    assert len(jobs) == 1


def test_a_search_runs_no_root_and_winograd_can_be_turned_off_after_it(jobs):
    program, module, x = imported(Convolutional, 1, 3, 56, 56)
    assert "winograd" in str(mlir_rl.optimize(program, 0, progress=False).schedule)
    assert mlir_rl.optimize(program, 100, measurements=6, progress=False).measurements == 6
    assert all(job.schedule and not job.paired_seconds for job in jobs)
    result = mlir_rl.optimize(program, 0, progress=False, winograd=False)
    assert "winograd" not in str(result.schedule)
    assert_close(result.kernel(x).numpy(), module(x).numpy())


def test_equal_layers_compile_once_and_a_warm_cache_spares_all_compiling(monkeypatch):
    program, module, x = imported(lambda: nn.Sequential(*(encoder() for _ in range(3))), 1, 24, 32)
    sources, compile_object = [], objects.compile_object
    monkeypatch.setattr(objects, "compile_object", lambda *a: sources.append(a) or compile_object(*a))
    first = mlir_rl.optimize(program, 0, progress=False)
    assert len(sources) < len(groups_of(Plan.of(program, first.schedule).state)) / 2
    monkeypatch.delattr(executable, "_compiled")
    monkeypatch.delattr(single, "Population")
    second = mlir_rl.optimize(program, 0, progress=False)
    assert second.schedule == first.schedule
    assert_close(second.kernel(x).numpy(), module(x).numpy())


def test_pads_and_concatenations_copy_nothing_but_the_input():
    state = structured(imported(Convolutional, 1, 3, 30, 30)[0]).state
    assert [nest.helper for nest in state.nests.values() if nest.helper] == ["copy"]
    with fresh_context():
        kernel = apply_schedule(state, groups_of(state), Target(host())).kernel
        run_passes(kernel, "cse,canonicalize")
        assert not linalg_ops(kernel)
        assert "memref.copy" not in {op.name for op in walk(kernel)}


def test_attention_becomes_one_nest_that_never_holds_all_scores():
    torch.manual_seed(0)
    arguments = tuple(torch.randn(3, 1, 2, 500, 16))
    program = mlir_rl.from_torch(functional.scaled_dot_product_attention, arguments)
    (block,) = cut(structure := structured(program), host())
    tiled = next(
        each for each in sketches(Space(block.program, menu(), 0, host())) if "fuse_tile" in str(each.schedule)
    )
    plan = assemble(structure, {block: tiled.schedule})
    assert len(groups_of(plan.state)) == 1
    assert Executable(plan, Target(host())).workspace_bytes < 500 * 500 * 4 / 4
    expected = functional.scaled_dot_product_attention(*arguments)
    assert_close(mlir_rl.compile(program, plan.schedule)(*arguments).numpy(), expected.numpy())


def test_weights_are_packed_before_the_first_call_and_shared_by_all_calls():
    program, module, x = imported(lambda: nn.Linear(40, 48, bias=False), 50, 40)
    schedule = "operation_1: fuse(operation_0) pack(1) interchange(d1, d0) prefetch(1, 8) vectorize(d1=16, d0=4)"
    kernel = mlir_rl.compile(program, schedule)
    for weights in program.load_weights().values():
        weights[...] = 0  # the kernel needs them no more
    assert_close(kernel(x).numpy(), module(x).numpy())


def test_a_block_of_a_network_with_large_weights_is_timed_with_cold_ones():
    structure = structured(imported(Convolutional, 1, 3, 30, 30)[0])
    for last_cache, is_cold in ((1 << 30, False), (1 << 10, True)):
        blocks = cut(structure, replace(host(), caches=(1 << 10, 1 << 10, last_cache)))
        assert all(each.program.cold_weights == (is_cold and bool(each.program.signature.weights)) for each in blocks)
    with Meter(cache=False) as meter:
        plan = sketches(Space(blocks[-1].program, menu(), 0, host()))[0]
        assert plan.state.program.cold_weights
        assert meter.submit(plan, with_root=False).result().status == "ok"
