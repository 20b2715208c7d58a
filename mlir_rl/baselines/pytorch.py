"""PyTorch, eager and compiled. Activations come and go in our layouts; weights are laid out its way beforehand."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from mlir_rl.baselines.contender import Case, Runner
from mlir_rl.baselines.problem import Problem

_PLAIN: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "relu": torch.relu,
    "dense_relu": lambda x, weights, bias: torch.addmm(bias, x, weights).relu_(),
    "dense_gelu": lambda x, weights, bias: functional.gelu(torch.addmm(bias, x, weights)),
    "softmax": lambda x: torch.softmax(x, -1),
    "layer_norm": lambda x, gain, shift: functional.layer_norm(x, gain.shape, gain, shift),
    "transpose": lambda x: x.T.contiguous(),
    "row_sum": lambda x: x.sum(-1),
}


def prepare(case: Case) -> dict[str, Runner]:
    torch.set_num_threads(case.threads)
    torch.set_grad_enabled(False)
    problem = case.problem
    function, tensors = _function(problem), _laid_out(problem, [*map(as_tensor, case.inputs)])
    runners = {"eager": function}
    if case.compiled:
        torch.compiler.reset()
        runners["torch.compile"] = torch.compile(function, dynamic=False)
    return {name: Runner(partial(each, *tensors), partial(_fetched, problem)) for name, each in runners.items()}


def expected(problem: Problem, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """The answer that every contender must give, our kernel too. Floats are computed in f64."""
    tensors = [each.double() if each.is_floating_point() else each for each in map(as_tensor, inputs)]
    return _fetched(problem, _function(problem)(*_laid_out(problem, tensors)))


def as_tensor(array: NDArray[Any]) -> Tensor:
    return torch.tensor(array.astype("float32")).bfloat16() if array.dtype.name == "bfloat16" else torch.tensor(array)


def as_array(tensor: Tensor) -> NDArray[Any]:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _laid_out(problem: Problem, tensors: list[Tensor]) -> list[Tensor]:
    if problem.layout == "nhwc":
        tensors[0] = tensors[0].permute(0, 3, 1, 2)
    if problem.kind.endswith("conv"):
        tensors[1] = _weights(problem, tensors[1])
    return tensors


def _function(problem: Problem) -> Callable[..., Tensor]:
    window, strides, dilations = problem.window, problem.strides, problem.dilations
    if problem.kind == "matmul":
        return torch.mm if len(problem.output) == 2 else torch.bmm
    if problem.kind == "max_pool":
        return lambda image: functional.max_pool2d(image, list(window), list(strides), 0, list(dilations))
    if problem.kind.endswith("conv"):
        groups = problem.nchw(problem.output)[1] if problem.kind == "depthwise_conv" else 1
        return lambda image, weights: torch.conv2d(image, weights, None, strides, 0, dilations, groups)
    return _PLAIN[problem.kind]


def _weights(problem: Problem, weights: Tensor) -> Tensor:
    depthwise = problem.kind == "depthwise_conv"
    if problem.layout == "nchw":
        return weights[:, None] if depthwise else weights
    weights = (weights[:, :, None] if depthwise else weights).permute(3, 2, 0, 1)
    return weights.contiguous(memory_format=torch.channels_last)


def _fetched(problem: Problem, result: Tensor) -> NDArray[Any]:
    return as_array(result.permute(0, 2, 3, 1) if problem.layout == "nhwc" else result)
