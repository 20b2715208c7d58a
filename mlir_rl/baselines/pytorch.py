"""PyTorch, eager and compiled. Activations come and go in our layouts; weights are laid out its way beforehand."""

from collections.abc import Callable
from functools import partial

import torch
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
    problem, tensors = case.problem, [torch.tensor(each) for each in case.inputs]
    function = _function(problem)
    if problem.layout == "nhwc":
        tensors[0] = tensors[0].permute(0, 3, 1, 2)
    if problem.kind.endswith("conv"):
        tensors[1] = _weights(problem, tensors[1])
    runners = {"eager": function}
    if case.compiled:
        torch.compiler.reset()
        runners["torch.compile"] = torch.compile(function, dynamic=False)
    return {
        name: Runner(partial(each, *tensors), _channels_last if problem.layout == "nhwc" else Tensor.numpy)
        for name, each in runners.items()
    }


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


def _channels_last(result: Tensor) -> object:
    return result.permute(0, 2, 3, 1).numpy()
