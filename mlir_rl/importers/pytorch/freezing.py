"""Computing once whatever follows from an exported program's weights alone."""

import operator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from mlir_rl.errors import ProgramError

aten = torch.ops.aten
_EVAL_FIRST = "as in training; call module.eval() first"


def frozen(exported: torch.export.ExportedProgram, origin: str) -> tuple[Graph, dict[str, torch.Tensor]]:
    """A graph that takes the user's tensors and then the constants given beside it."""
    stored, graph = {**exported.state_dict, **exported.constants}, exported.graph
    known: dict[Node, Any] = {}
    inputs = []
    for node, spec in zip(graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True):
        if spec.kind != InputKind.USER_INPUT:
            known[node] = stored[spec.target or ""]
        elif torch.is_tensor(node.meta.get("val")):
            if not all(isinstance(size, int) for size in node.meta["val"].shape):
                raise ProgramError(f"{origin}: the input {node.name} has a dynamic shape; export it with fixed sizes")
            inputs.append(node)
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise ProgramError(f"{origin}: {node.target} draws random numbers, {_EVAL_FIRST}")
        # A broadcast would only make a weight larger.
        if node.target != aten.expand.default and all(each in known for each in node.all_input_nodes):
            known[node] = node.target(*map_arg(node.args, known.__getitem__), **map_arg(node.kwargs, known.__getitem__))
        else:
            _absorb_into_convolution(node, known)
    return _rebuilt(graph, inputs, _outputs(exported, origin), known)


def _outputs(exported: torch.export.ExportedProgram, origin: str) -> list[Node]:
    outputs = []
    for node, spec in zip(exported.graph.output_node().args[0], exported.graph_signature.output_specs, strict=True):
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            raise ProgramError(f"{origin}: a call changes {spec.target}, {_EVAL_FIRST}")
        if spec.kind == OutputKind.USER_OUTPUT and isinstance(node, Node):
            outputs.append(node)
    return outputs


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


def _rebuilt(
    old: Graph, inputs: list[Node], outputs: list[Node], known: dict[Node, Any]
) -> tuple[Graph, dict[str, torch.Tensor]]:
    needed = set(outputs)
    for node in reversed(old.nodes):
        if node in needed and node not in known:
            needed.update(node.all_input_nodes)
    graph, fakes, weights = Graph(), FakeTensorMode(), {}
    copies: dict[Node, Any] = {node: graph.node_copy(node) for node in inputs}
    for node in (node for node in old.nodes if node in needed and node in known):
        copies[node] = known[node]
        if torch.is_tensor(known[node]):
            weights[node.name] = known[node].detach().contiguous()
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = fakes.from_tensor(weights[node.name])
    for node in (node for node in old.nodes if node in needed and node not in copies):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return graph, weights
