"""A whole graph: its arguments, its constants, its control flow and its refusals."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from mlir_rl.errors import ProgramError
from mlir_rl.importers.isolation import summary_of
from mlir_rl.importers.lowered import Lowered
from mlir_rl.importers.pytorch.emit import indexing, ordering, pointwise, windows  # noqa: F401 (They add their rules.)
from mlir_rl.importers.pytorch.emit.code import (
    RULES,
    Code,
    GraphValue,
    UnsupportedError,
    aten,
    tensor_type,
    typed,
    types,
)
from mlir_rl.importers.pytorch.emit.dtypes import SIGNLESS, to_numpy
from mlir_rl.importers.pytorch.emit.loops import bindings, extract, gather
from mlir_rl.importers.pytorch.emit.scalars import Scalar, constant
from mlir_rl.importers.pytorch.emit.shapes import reshape
from mlir_rl.importers.pytorch.freezing import fold_constants

DATA_DEPENDENT = "a size or a Python branch in it depends on the values in a tensor; use torch.where or torch.cond"


def problem_with(tensor: Tensor) -> str | None:
    """Why a program cannot hold this tensor, if it cannot."""
    if tensor.dtype not in SIGNLESS:
        return f"the type {tensor.dtype} is not supported"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "sparse and nested tensors are not supported"
    return None if all(isinstance(size, int) for size in tensor.shape) else DATA_DEPENDENT


def write_function(module: GraphModule, constants: dict[str, Tensor], origin: str) -> Lowered:
    """The graph's first placeholders stand for `constants`, and the rest are the function's arguments."""
    writer = _Writer(origin)
    code, examples = writer.code, [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    arguments = [code.argument(each.shape, each.dtype) for each in examples[len(constants) :]]
    inputs = [_bitcast(each, _outer_type(each), each.type) for each in arguments]
    outputs = writer.write(module, [*constants.values(), *inputs], list(constants))
    results = ", ".join(_bitcast(each, each.type, _outer_type(each)).name for each in outputs)
    result_types = ", ".join(map(_outer_type, outputs))
    parameters = [f"{each.name}: {_outer_type(each)}" for each in arguments]
    parameters += [f"{value.name}: {value.type}" for value, _ in writer.weights.values()]
    head = f"func.func @main({', '.join(parameters)}) -> ({result_types}) {{"
    text = "\n".join([head, *code.lines, f"return {results} : {result_types}", "}"])
    return Lowered(text, {name: to_numpy(tensor) for name, (_, tensor) in writer.weights.items()})


def refusal_of(node: Node) -> str | None:
    """Why this op cannot be written, if it cannot. Its inputs and its results must all be tensors."""
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return "it draws random numbers"
    writer = _Writer("")

    def stand_in(source: Node) -> Any:
        owner, is_attribute = node.graph.owning_module, source.op == "get_attr"
        value: Any = getattr(owner, str(source.target)) if is_attribute else source.meta.get("val")
        if isinstance(value, GraphModule):
            return value
        if cause := problem_with(value) if isinstance(value, Tensor) else DATA_DEPENDENT:
            raise UnsupportedError(cause)
        return writer.code.argument(value.shape, value.dtype)

    results = pytree.tree_leaves(node.meta.get("val"))
    if not any(map(torch.is_tensor, results)):
        return "it gives no tensor"
    try:
        writer._call(node, *map_arg((node.args, node.kwargs), stand_in))
    except (UnsupportedError, ProgramError) as error:
        return str(error).removeprefix(": ")
    return None


def _outer_type(x: GraphValue) -> str:
    """The caller sees unsigned types, and the ops inside are signless."""
    return x.type if x.dtype.is_signed or x.dtype == torch.bool else tensor_type(x.shape, f"u{SIGNLESS[x.dtype]}")


def _bitcast(x: GraphValue, old: str, new: str) -> GraphValue:
    return x if old == new else replace(x, name=x.code.assign(f"tensor.bitcast {x.name} : {old} to {new}"))


class _Writer:
    def __init__(self, origin: str) -> None:
        self.code, self.origin = Code(), origin
        self.weights: dict[str, tuple[GraphValue, Tensor]] = {}

    def write(self, module: GraphModule, inputs: Sequence[Any], names: Sequence[str] = ()) -> list[GraphValue]:
        graph = module.graph
        placeholders = graph.find_nodes(op="placeholder")
        for node, name in zip(placeholders, names, strict=False):
            node.meta["weight"] = name
        values: dict[Node, Any] = dict(zip(placeholders, inputs, strict=True))
        known = {node: value for node, value in values.items() if not isinstance(value, GraphValue)}
        fold_constants(module, known, self.origin)
        needed = {graph.output_node()}
        for node in reversed(graph.nodes):
            if node in needed and node not in known:
                needed.update(node.all_input_nodes)
        for node in (node for node in graph.nodes if node in needed and node.op != "output"):
            try:
                if node in known:
                    values[node] = self._constant(node, known[node])
                elif node.op == "get_attr":
                    values[node] = getattr(module, node.target)
                elif node.op == "call_function":
                    values[node] = self._call(node, *map_arg((node.args, node.kwargs), values.__getitem__))
            except UnsupportedError as error:
                raise ProgramError(f"{self.origin}: {node.stack_trace or node.name} is refused: {error}") from None
        return pytree.tree_leaves(map_arg(graph.output_node().args[0], values.__getitem__))

    def _constant(self, node: Node, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if cause := problem_with(value):
            raise UnsupportedError(cause)
        if not value.numel():
            return self.code.empty(value.shape, value.dtype)
        name = node.meta.get("weight", node.name)
        while name in self.weights:  # Each branch and loop body names its nodes afresh.
            name += "_"
        self.weights[name] = (self.code.argument(value.shape, value.dtype), value)
        return self.weights[name][0]

    def _call(self, node: Node, arguments: Any, options: Any) -> Any:
        op, out = node.target, node.meta.get("val")
        if op is operator.getitem:
            return arguments[0][arguments[1]]
        if op is aten._local_scalar_dense.default:
            return reshape(arguments[0], [])
        tensors = [each for each in pytree.tree_leaves(out) if isinstance(each, Tensor)]
        if cause := next(filter(None, map(problem_with, tensors)), None) if tensors else DATA_DEPENDENT:
            raise UnsupportedError(cause)
        if not any(each.numel() for each in tensors):
            return pytree.tree_map_only(Tensor, lambda each: self.code.empty(each.shape, each.dtype), out)
        if op is torch.ops.higher_order.cond:
            return self._cond(tensors, *arguments)
        if op is torch.ops.higher_order.while_loop:
            return self._while(*arguments)
        if op is aten.as_strided.default:
            return _as_strided(node.all_input_nodes[0].meta["val"], tensors[0], arguments[0])
        if op not in RULES:
            raise UnsupportedError(f"{op} is not supported")
        try:
            results = RULES[op](out, *arguments, **options)
        except (TypeError, AttributeError) as error:
            raise UnsupportedError(f"{op} is not supported with these arguments ({summary_of(error)})") from None
        return results

    def _truth(self, x: GraphValue) -> Scalar:
        return extract(reshape(x, []), []).to(torch.bool)

    def _cond(self, out: list[Tensor], test: Any, then: GraphModule, otherwise: GraphModule, operands: Any) -> Any:
        if not isinstance(test, GraphValue):
            return self.write(then if test else otherwise, operands)
        like = [self.code.argument(each.shape, each.dtype) for each in out]
        with self.code.region(f"scf.if {self._truth(test).name} -> ({types(like)})", like) as results:
            self.code.lines += [f"scf.yield {typed(self._tensors(then, operands))}", "} else {"]
            self.code.lines.append(f"scf.yield {typed(self._tensors(otherwise, operands))}")
        return results

    def _while(self, test: GraphModule, body: GraphModule, starts: Sequence[GraphValue], others: Sequence[Any]) -> Any:
        if not all(isinstance(each, GraphValue) for each in starts):
            raise UnsupportedError("it carries a Python number; carry a tensor instead")
        before, after = ([self.code.argument(each.shape, each.dtype) for each in starts] for _ in range(2))
        head = f"scf.while ({bindings(before, starts)}) : ({types(starts)}) -> ({types(starts)})"
        with self.code.region(head, starts) as results:
            goes_on = self._truth(self._tensors(test, [*before, *others])[0])
            block = f"^bb0({', '.join(f'{each.name}: {each.type}' for each in after)}):"
            self.code.lines += [f"scf.condition({goes_on.name}) {typed(before)}", "} do {", block]
            self.code.lines.append(f"scf.yield {typed(self._tensors(body, [*after, *others]))}")
        return results

    def _tensors(self, module: GraphModule, inputs: Sequence[Any]) -> list[GraphValue]:
        results = self.write(module, inputs)
        if not all(isinstance(each, GraphValue) for each in results):
            raise UnsupportedError("a function in it gives something other than tensors")
        return results


def _as_strided(traced: Tensor, out: Tensor, x: GraphValue) -> GraphValue:
    """Strides count in PyTorch's storage, of which a program has only the part that `x` covers."""
    start = int(out.storage_offset() - traced.storage_offset())
    last = start + sum((size - 1) * stride for size, stride in zip(out.shape, out.stride(), strict=True))
    if not traced.is_contiguous() or start < 0 or last >= x.size:
        raise UnsupportedError("it reads the storage of a tensor that is not contiguous, or beyond that tensor")

    def source(at: list[Scalar]) -> list[Scalar]:
        steps = (i * stride for i, stride in zip(at, out.stride(), strict=True))
        return [sum(steps, start=constant(x.code, start, torch.int64))]

    return gather(reshape(x, [x.size]), out.shape, source)
