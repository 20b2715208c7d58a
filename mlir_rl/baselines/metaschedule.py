"""TVM's MetaSchedule with its default rules, cost model and search, on matmuls and convolutions."""

import tempfile
import time
from functools import partial
from importlib import import_module
from typing import Any

import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule

from mlir_rl.baselines.contender import Case, Runner
from mlir_rl.baselines.problem import Problem
from mlir_rl.machine import core_count

_TRIALS_A_ROUND = 64


def prepare(case: Case) -> dict[str, Runner]:
    function = te.create_prim_func(_computation(case.problem, str(case.expected.dtype)))
    mcpu = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": mcpu, "num-cores": case.threads})
    import_module("tvm.s_tir.tensor_intrin")  # the tuner's own slow import, which should not count as tuning time
    builder = meta_schedule.builder.LocalBuilder(max_workers=core_count(), f_build=_build)
    deadline = time.monotonic() + case.tuning_seconds

    def stop_when_late(*_: object) -> None:
        """It has no time limit of its own, so it ends the round that passes ours."""
        if time.monotonic() > deadline:
            raise TimeoutError

    base = meta_schedule.measure_callback.PyMeasureCallback
    stopper = derived_object(type("Stopper", (base,), {"apply": stop_when_late}))()
    with tempfile.TemporaryDirectory() as folder:
        database = meta_schedule.database.MemoryDatabase()
        try:
            meta_schedule.tune_tir(
                function,
                target,
                folder,
                max_trials_global=1_000_000,
                num_trials_per_iter=_TRIALS_A_ROUND,
                builder=builder,
                database=database,
                measure_callbacks=[*meta_schedule.MeasureCallback.create("default"), stopper],
                num_tuning_cores=core_count(),
                seed=1,
            )
        except (RuntimeError, TimeoutError):  # ours comes back through C++ as a RuntimeError
            if time.monotonic() < deadline:
                raise
    module = tvm.compile(meta_schedule.tir_integration.compile_tir(database, function, target).mod, target)
    buffers = [tvm.runtime.tensor(each) for each in (*case.inputs, case.expected * 0)]
    label = (
        f"{len(database.get_all_tuning_records())} trials in {time.monotonic() - deadline + case.tuning_seconds:.0f} s"
    )
    return {label: Runner(partial(module["main"], *buffers), lambda _: buffers[-1].numpy())}


def _build(module: Any, target: Any, _parameters: object) -> Any:
    """The default builder first loads intrinsics that floats never use, for longer than its own time limit."""
    return tvm.driver.build(module, target=target)


def _computation(problem: Problem, dtype: str) -> list[Any]:
    left, right = (te.placeholder(shape, dtype, name) for shape, name in zip(problem.inputs, "ab", strict=True))
    if problem.kind == "matmul" and len(problem.output) == 2:
        k = te.reduce_axis((0, problem.inputs[1][0]), "k")
        return [left, right, te.compute(problem.output, lambda i, j: te.sum(left[i, k] * right[k, j], k))]
    if problem.kind != "conv":
        raise NotImplementedError("only matmuls and convolutions are written out for TVM")
    extents = (problem.nchw(problem.inputs[0])[1], *problem.window)
    c, r, s = (te.reduce_axis((0, extent), name) for extent, name in zip(extents, "crs", strict=True))
    (down, across), (row_gap, column_gap) = problem.strides, problem.dilations

    def nchw(n: Any, f: Any, h: Any, w: Any) -> Any:
        return te.sum(left[n, c, h * down + r * row_gap, w * across + s * column_gap] * right[f, c, r, s], [c, r, s])

    def nhwc(n: Any, h: Any, w: Any, f: Any) -> Any:
        return te.sum(left[n, h * down + r * row_gap, w * across + s * column_gap, c] * right[r, s, c, f], [r, s, c])

    return [left, right, te.compute(problem.output, nchw if problem.layout == "nchw" else nhwc)]
