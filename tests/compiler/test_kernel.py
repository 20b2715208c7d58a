import gc
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import mlir_rl
from mlir_rl import MlirRLError, Program
from mlir_rl.benchmarks import operators
from mlir_rl.compiler.executable import Executable
from mlir_rl.ir.builder import Builder
from mlir_rl.machine import Target, host
from mlir_rl.runtime.buffers import aligned_empty
from mlir_rl.schedule.schedule import Plan
from tests.support import arguments_for, assert_close, hazard

PROGRAM = Program.from_text(operators.matmul(24, 20, 48, accumulate=True).source, name="mine")
A, B, C = arguments_for(PROGRAM)


@pytest.fixture(scope="module")
def kernel():
    return mlir_rl.compile(PROGRAM, mlir_rl.Schedule.parse("operation_0: vectorize(d1=16, d0=4)"))


def test_arguments_are_untouched_and_calls_repeat(kernel):
    before = C.copy()
    for _ in range(2):
        assert_close(kernel(A, B, C), before + A @ B)
    np.testing.assert_array_equal(C, before)


def test_torch_in_gives_torch_out(kernel):
    result = kernel(*map(torch.tensor, (A, B, C)))
    assert isinstance(result, torch.Tensor)
    assert_close(result.numpy(), C + A @ B)


def test_out_is_filled_and_returned(kernel):
    out = np.full_like(C, np.nan)
    assert kernel(A, B, C, out=out) is out
    assert_close(out, C + A @ B)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_later_calls_behave_as_the_first(convert):
    kernel, (a, b, c, out) = mlir_rl.compile(PROGRAM), map(convert, (A, B, C, 0 * C))
    for _ in range(3):
        assert type(kernel(a, b, c)) is type(a)
        assert_close(np.asarray(kernel(a, b, c)), C + A @ B)
        assert_close(np.asarray(kernel(convert(A.T.copy()).T, b, c)), C + A @ B)
        assert kernel(a, b, c, out=out) is out
        assert_close(np.asarray(out), C + A @ B)
        with pytest.raises(MlirRLError, match="shares memory"):
            kernel(a, b, c, out=c)
    np.testing.assert_array_equal(c, C)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_odd_tensors_and_modes_do_not_pass_for_the_usual_ones(mode):
    kernel, (a, b, c) = mlir_rl.compile(PROGRAM), map(torch.tensor, (A, B, C))
    kernel(a, b, c)
    with mode():
        assert_close(kernel(a, b, c).numpy(), C + A @ B)
        assert_close(kernel(torch._neg_view(a), b, c).numpy(), C - A @ B)
        assert_close(kernel(a[:1].expand(a.shape), b, c).numpy(), C + A[:1] @ B)
        with pytest.raises(MlirRLError, match="not int32"):
            kernel(a.int(), b, c)


def test_any_strides_are_accepted(kernel):
    assert_close(kernel(np.asfortranarray(A), B[::-1], C), C + A @ B[::-1])


@pytest.mark.parametrize(
    ("arguments", "out", "cause"),
    [
        ((A, B), None, "takes 3 arguments"),
        ((A.T, B, C), None, r"argument 0 must be float32 \(24, 20\)"),
        ((A, B.astype(np.float64), C), None, "not float64"),
        ((A, B, C), C, "shares memory"),
        ((A, B, C), np.empty((48, 24), np.float32).T, "contiguous"),
    ],
)
def test_a_wrong_call_is_refused(kernel, arguments, out, cause):
    with pytest.raises(MlirRLError, match=f"mine: .*{cause}"):
        kernel(*arguments, out=out)


def test_python_threads_do_not_share_intermediates():
    program = hazard("shared_producer")
    kernel, calls = mlir_rl.compile(program), [arguments_for(program, seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for (a, b), got in zip(calls, pool.map(lambda call: kernel(*call), calls), strict=True):
            assert_close(got, a @ b - (a @ b).T)


def test_tensors_that_require_gradients_bring_one_warning():
    kernel, tensors = mlir_rl.compile(PROGRAM), [torch.tensor(each, requires_grad=True) for each in (A, B, C)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch.no_grad():
            kernel(*tensors), kernel(*tensors)
        assert not caught
        for _ in range(3):
            assert_close(kernel(*tensors).numpy(), C + A @ B)
    assert ["autograd" in str(each.message) for each in caught] == [True]


def test_bfloat16_passes_as_arrays_and_as_tensors():
    build = Builder("bf16")
    kernel = mlir_rl.compile(Program.from_text(build.text(build.map([build.argument(9)], "arith.mulf %a, %a"))))
    array, tensor = np.arange(11, 20).astype(ml_dtypes.bfloat16), torch.arange(11, 20, dtype=torch.bfloat16)
    for _ in range(2):
        assert kernel(array).dtype == array.dtype
        np.testing.assert_array_equal(kernel(array, out=np.empty_like(array)), array * array)
    for _ in range(2):
        assert torch.equal(kernel(tensor, out=torch.empty_like(tensor)), tensor * tensor)
        assert torch.equal(kernel(tensor.repeat_interleave(2)[::2]), tensor * tensor)


def test_a_call_may_be_interrupted_anywhere_by_another():
    """A trace function runs between any two lines, as a signal handler may."""
    program = hazard("shared_producer")
    kernel, (a, b), others = mlir_rl.compile(program), arguments_for(program), arguments_for(program, 1)
    interrupted = []

    def interrupt(*_):
        interrupted.append(kernel(*others))
        return interrupt

    before = sys.gettrace()
    sys.settrace(interrupt)
    try:
        results = [kernel(a, b), kernel(a, b)]
    finally:
        sys.settrace(before)
    for got in results:
        assert_close(got, a @ b - (a @ b).T)
    assert_close(interrupted[-1], others[0] @ others[1] - (others[0] @ others[1]).T)


def test_a_dropped_kernel_frees_its_workspace_at_once():
    build, x = Builder(), np.ones(1 << 20, np.float32)
    text = build.text(build.map([build.map([build.argument(len(x))], "arith.negf %a")], "arith.negf %a"))
    kernel = mlir_rl.compile(Program.from_text(text))
    gc.disable()
    tracemalloc.start()
    try:
        kernel(x), kernel(x)
        held = tracemalloc.get_traced_memory()[0]
        del kernel
        assert held - tracemalloc.get_traced_memory()[0] >= x.nbytes
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_bound_call_keeps_its_code_and_buffers_alive():
    program = Program.from_text(operators.matmul(24, 20, 48).source)
    executable, result = Executable(Plan.of(program), Target(host())), aligned_empty((24, 48), np.dtype(np.float32))
    run = executable.bind([A.copy(), B.copy(), result], aligned_empty([executable.workspace_bytes]))
    del executable
    gc.collect()
    run()
    assert_close(result, A @ B)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_transposes_of_halves_compile(dtype):
    """With AVX-512's bf16 extension, LLVM turned these into masked loads, and then aborted on them."""

    def transposes(x):
        return [x.permute(order).contiguous() for order in ((0, 2, 1), (1, 0, 2), (2, 1, 0))]

    x = torch.arange(125).reshape(5, 5, 5).to(dtype)
    results = mlir_rl.compile(mlir_rl.from_torch(transposes, [x]))(x)
    assert all(torch.equal(*pair) for pair in zip(results, transposes(x), strict=True))
