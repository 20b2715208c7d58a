"""Computing once whatever follows from a graph's weights alone."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from mlir_rl.errors import ProgramError
from mlir_rl.importers.isolation import summary_of

aten = torch.ops.aten


def fold_constants(module: GraphModule, known: dict[Node, Any], origin: str) -> None:
    """Add to `known` the value of each node that depends on no others."""
    for node in list(module.graph.nodes):
        if node.op == "get_attr" and torch.is_tensor(value := getattr(module, node.target)):
            known[node] = value
        if node.op != "call_function":
            continue
        # A broadcast would only make a weight larger.
        grows = node.target == aten.expand.default
        if grows or any(each not in known for each in node.all_input_nodes):
            _absorb_into_convolution(node, known)
            continue
        op = (
            torch.reshape if node.target == aten.view.default else node.target
        )  # Real strides can differ from traced ones.
        try:
            known[node] = op(*map_arg(node.args, known.__getitem__), **map_arg(node.kwargs, known.__getitem__))
        except Exception as error:
            raise ProgramError(f"{origin}: {node.stack_trace} fails on its constants: {summary_of(error)}") from None


def _absorb_into_convolution(node: Node, known: dict[Node, Any]) -> None:
    """Fold a constant factor or term for each channel, as batch norm leaves, into the weights and the bias."""
    if node.target not in (aten.mul.Tensor, aten.add.Tensor) or node.kwargs:
        return
    conv, other = node.args
    if not isinstance(conv, Node) or conv.target != aten.convolution.default or len(conv.users) > 1:
        return
    image, weight, bias, *options = conv.args
    if any(each not in known for each in (other, weight, *filter(None, [bias]))) or options[3]:  # transposed
        return
    values: dict[Any, Any] = known
    kernel, constant = values[weight], values[other]
    per_channel = (1, len(kernel), *[1] * (kernel.dim() - 2))
    if constant.shape not in (per_channel, per_channel[1:]) or constant.dtype != kernel.dtype:
        return

    def new(name: str, value: torch.Tensor) -> Node:
        with node.graph.inserting_before(conv):
            made = node.graph.create_node("call_function", operator.pos, name=f"{conv.name}_{name}")
        known[made] = value
        return made

    constant = constant.flatten()
    if node.target == aten.mul.Tensor:
        weight = new("weight", kernel * constant.reshape(-1, *[1] * (kernel.dim() - 1)))
        bias = bias and new("bias", values[bias] * constant)
    else:
        bias = new("bias", values.get(bias, 0) + constant)
    conv.args = (image, weight, bias, *options)
    node.replace_all_uses_with(conv)
    node.graph.erase_node(node)
