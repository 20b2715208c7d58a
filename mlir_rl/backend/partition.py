"""Cutting a pure graph into segments that we compile, and the ops between them that PyTorch runs."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from mlir_rl.backend.layouts import inverse, is_static, memory_order
from mlir_rl.importers.pytorch.emit.graph import refusal_of

aten = torch.ops.aten
_SCANS_AND_SORTS = (aten.cumsum, aten.cumprod, aten.logcumsumexp, aten.cummax, aten.cummin, aten.sort, aten.topk)
_MOST_ELEMENTS_ORDERED = 1 << 13
"""Our scans and sorts make a logarithmic number of passes, which beyond this costs more than leaving the kernel."""
_IN_PLACE: dict[Any, Any] = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
}
_MOST_BYTES_COPIED = 1 << 18


class Segment(NamedTuple):
    module: GraphModule
    """Takes its weights and then its inputs. Its inputs and results are row-major."""
    weights: list[Node]
    results: list[Node]
    """Both are nodes of the whole graph."""


class Partition(NamedTuple):
    forward: Callable[..., Sequence[torch.Tensor]]
    """Takes a function for each segment, and then a value for each of `inputs`."""
    inputs: list[Node]
    segments: list[Segment]
    refused: dict[Node, str]
    """The ops that fall back, and why."""
    is_whole: bool
    """Whether one segment computes all that is not constant."""


def partition(module: GraphModule, weights: Collection[Node], overwritten: Sequence[Node]) -> Partition:
    """The graph's last results are the new values of the `overwritten` inputs."""
    nodes = _live(module.graph)
    constants = _constants(nodes, weights)
    computed = [node for node in nodes if node.op == "call_function" and node not in constants]
    updates = zip(reversed(overwritten), reversed(results_of(module)), strict=False)
    in_place = [new for old, new in updates if _updates_large_cache(new, old)]
    refused = {node: cause for node in computed if (cause := _refusal(node))}
    stages, outer, segments = _stages(computed, {*refused, *in_place}), _Builder(module), list[Segment]()
    own = {number: members for number, members in stages.items() if number % 2 and not all(map(_is_view, members))}
    kernels = {number: outer.graph.placeholder(f"kernel_{number}") for number in own}
    for number, members in stages.items():
        if number not in own:
            for node in members:
                outer.value(node)
            continue
        inside = set(members)
        sources = dict.fromkeys(each for node in members for each in node.all_input_nodes)
        inputs = [each for each in sources if each not in inside and each not in constants]
        results = [node for node in members if any(user in nodes and user not in inside for user in node.users)]
        segments.append(_segment(module, members, inputs, results))
        outer.call(kernels[number], inputs, results)
    for node in in_place:
        outer.value(node).target = _IN_PLACE[node.target]
    forward = outer.finished(map(outer.value, results_of(module))).forward
    return Partition(forward, outer.inputs, segments, refused, len(segments) == 1 and not refused and not in_place)


def results_of(module: GraphModule) -> list[Node]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def _refusal(node: Node) -> str | None:
    if node.target is torch.ops.higher_order.with_effects:
        return f"{node.args[1]} has a side effect"
    if getattr(node.target, "overloadpacket", None) in _SCANS_AND_SORTS:
        source = node.all_input_nodes[0].meta["val"]
        if is_static(source) and source.numel() > _MOST_ELEMENTS_ORDERED:
            return "PyTorch is faster at this size"
    return None if node.target is operator.getitem else refusal_of(node)


def _updates_large_cache(new: Node, old: Node) -> bool:
    """A kernel would copy the whole tensor to change a few rows. Such a write does no harm if it is repeated."""
    if new.target not in _IN_PLACE or new.all_input_nodes[0] is not old or len(old.users) > 1:
        return False
    accumulates = new.target == aten.index_put.default and any(new.args[3:])
    return not accumulates and old.meta["val"].nbytes > _MOST_BYTES_COPIED


def _live(graph: Graph) -> dict[Node, None]:
    """In order."""
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in needed or node.is_impure() or node.target is torch.ops.higher_order.with_effects:
            needed.update([node, *node.all_input_nodes])
    return dict.fromkeys(node for node in graph.nodes if node in needed)


def _constants(nodes: Iterable[Node], weights: Collection[Node]) -> set[Node]:
    """What follows from the weights alone. A custom op may have state, and so does not count."""
    constants = set(weights)
    for node in nodes:
        is_known = node.target is operator.getitem or getattr(node.target, "namespace", "") in ("aten", "prims")
        is_pure = node.op == "get_attr" or (is_known and not node.is_impure())
        if is_pure and constants.issuperset(node.all_input_nodes):
            constants.add(node)
    return constants


def _stages(nodes: Sequence[Node], left: Collection[Node]) -> dict[int, list[Node]]:
    """Each op goes as early as it can. Even stages are PyTorch's, whose ops keep their order for the random state."""
    stage_of: dict[Node, int] = {}
    stages, last_left = defaultdict[int, list[Node]](list), 0
    for node in nodes:
        stage = max((stage_of.get(each, 0) for each in node.all_input_nodes), default=0)
        if node in left:
            stage = last_left = max(stage + stage % 2, last_left)
        elif node.target is not operator.getitem:
            stage |= 1
        stage_of[node] = stage
        stages[stage].append(node)
    return dict(sorted(stages.items()))


def _is_view(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _segment(module: GraphModule, members: Sequence[Node], inputs: Sequence[Node], results: list[Node]) -> Segment:
    builder = _Builder(module)
    arguments = [builder.row_major_input(node) for node in inputs]
    for node in members:
        builder.value(node)
    outputs = [builder.row_major(node) for node in results]
    for argument in arguments:  # the weights, which were added as they were met, go first
        if (last := builder.graph.find_nodes(op="placeholder")[-1]) is not argument:
            last.append(argument)
    return Segment(builder.finished(outputs), builder.inputs, results)


class _Builder:
    """Copies nodes into a new graph, together with whatever they need that it lacks."""

    def __init__(self, module: GraphModule) -> None:
        self.graph, self._module = Graph(), module
        self.inputs: list[Node] = []
        self._values: dict[Node, Node] = {}

    def value(self, node: Node) -> Node:
        if node in self._values:
            return self._values[node]
        if node.op == "placeholder":
            self.inputs.append(node)
            self._values[node] = self._placeholder(node.name, node.meta["val"])
        else:
            self._values[node] = self.graph.node_copy(node, self.value)
        return self._values[node]

    def row_major_input(self, node: Node) -> Node:
        order = memory_order(value := node.meta["val"])
        argument = self._placeholder(node.name, value.permute(order))
        self._values[node] = self._permuted(argument, inverse(order), value)
        return argument

    def row_major(self, node: Node) -> Node:
        order = memory_order(value := node.meta["val"])
        return self._permuted(self.value(node), order, value.permute(order))

    def call(self, kernel: Node, inputs: Sequence[Node], results: Sequence[Node]) -> None:
        returned = self.graph.call_function(operator.call, (kernel, *map(self.row_major, inputs)))
        for number, node in enumerate(results):
            result = returned if len(results) == 1 else self.graph.call_function(operator.getitem, (returned, number))
            self._values[node] = self._permuted(result, inverse(memory_order(node.meta["val"])), node.meta["val"])

    def finished(self, outputs: Iterable[Node]) -> GraphModule:
        self.graph.output(list(outputs))
        return GraphModule(self._module, self.graph)

    def _placeholder(self, name: str, value: Any) -> Node:
        earlier = self.graph.find_nodes(op="placeholder")
        with self.graph.inserting_after(earlier[-1]) if earlier else self.graph.inserting_before(None):
            node = self.graph.placeholder(name)
        node.meta["val"] = value
        return node

    def _permuted(self, node: Node, order: list[int], value: Any) -> Node:
        if order == sorted(order):
            return node
        permuted = self.graph.call_function(aten.permute.default, (node, order))
        permuted.meta["val"] = value
        return permuted
