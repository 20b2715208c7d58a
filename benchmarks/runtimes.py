"""Each system that runs a network, set up as its makers advise for f32 inference on a CPU."""

import ctypes
import gc
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from numpy.typing import NDArray

import mlir_rl
from benchmarks.models import Model, load_model
from mlir_rl.baselines.contender import Runner
from mlir_rl.measure.cache import FOLDER_VARIABLE

OURS, EAGER, INDUCTOR = "mlir-rl", "Eager", "Inductor"
TURN_SECONDS = 0.2
"""A network takes several calls to warm the caches that another process has used."""


@dataclass(frozen=True)
class NetworkCase:
    system: str
    model: str
    expected: NDArray[Any]
    threads: int
    cache: str
    """A folder for what the system compiles."""
    budget: float = 0
    save_to: Path | None = None
    """For our kernel."""
    element: str = "f32"


def _ours(model: Model, case: NetworkCase) -> Callable[[], Any]:
    os.environ[FOLDER_VARIABLE] = case.cache
    result = mlir_rl.optimize(mlir_rl.from_torch(*model), case.budget, case.threads, progress=False)
    return partial(result.kernel, *model.inputs)


def _back_end(model: Model, case: NetworkCase, **options: Any) -> Callable[[], Any]:
    os.environ[FOLDER_VARIABLE] = case.cache
    return partial(torch.compile(model.module, backend="mlir_rl", options=options), *model.inputs)


def _dynamo_alone(model: Model, case: NetworkCase) -> Callable[[], Any]:
    """The least that any back end can cost: this one ignores its arguments, and calls the kernel."""
    call = _ours(model, case)
    return partial(torch.compile(model.module, backend=lambda *_: lambda *_: [call()]), *model.inputs)


def _inductor(model: Model, case: NetworkCase) -> Callable[[], Any]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = case.cache
    from torch._inductor import config

    config.freezing = True  # it then folds and packs the weights
    config.compile_threads = len(os.sched_getaffinity(0))
    return partial(torch.compile(model.module, dynamic=False), *model.inputs)


def _openvino(model: Model, case: NetworkCase) -> Callable[[], Any]:
    import openvino

    converted = openvino.convert_model(model.module, example_input=model.inputs, input=[x.shape for x in model.inputs])
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": case.threads, "ENABLE_CPU_PINNING": False}
    settings["PERFORMANCE_HINT"] = "LATENCY"
    request = openvino.compile_model(converted, "CPU", settings).create_infer_request()
    arrays = [each.numpy() for each in model.inputs]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def _onnx_runtime(model: Model, case: NetworkCase) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = case.threads, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(*model, path := Path(folder, "model.onnx"), verbose=False)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    arrays = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), model.inputs, strict=True)}
    return lambda: session.run(None, arrays)[0]


_System = Callable[[Model, NetworkCase], Callable[[], Any]]
THROUGH_DYNAMO: dict[str, _System] = {
    "the back end": _back_end,
    "Dynamo alone": _dynamo_alone,
    "no guards on modules": partial(_back_end, guard_filter_fn=torch.compiler.skip_guard_on_all_nn_modules_unsafe),
}
PEERS: dict[str, _System] = {
    "OpenVINO": _openvino,
    "ONNX Runtime": _onnx_runtime,
    INDUCTOR: _inductor,
    EAGER: lambda model, _: partial(model.module, *model.inputs),
}
SYSTEMS = {OURS: _ours, **THROUGH_DYNAMO, **PEERS}


def prepare(case: NetworkCase) -> dict[str, Runner]:
    """The model is dropped, so the process keeps only what the system holds on to."""
    torch.set_num_threads(case.threads)
    torch.set_grad_enabled(False)
    model, start = load_model(case.model), time.perf_counter()
    (call := SYSTEMS[case.system](model, case))()
    seconds = time.perf_counter() - start
    if case.save_to:
        cast(Any, call).func.save(case.save_to)
    del model
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return {case.system: Runner(call, first_output_seconds=seconds)}
