"""From an exported program to linalg text, with an example of what PyTorch computes."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from mlir_rl.errors import ProgramError
from mlir_rl.importers.isolation import summary_of
from mlir_rl.importers.lowered import Lowered
from mlir_rl.importers.pytorch.emit.dtypes import to_numpy
from mlir_rl.importers.pytorch.emit.graph import problem_with, write_function
from mlir_rl.importers.pytorch.state import copy_of, default_dtype
from mlir_rl.importers.pytorch.tracing import Trace, trace

aten = torch.ops.aten


def lower_file(origin: str, path: Path) -> Lowered:
    try:
        with path.open("rb") as file:
            exported = torch.export.load(file)
    except Exception as error:
        cause = f"it is no file of torch.export.save, or this PyTorch cannot read it: {summary_of(error)}"
        raise ProgramError(f"{origin}: {cause}") from None
    leaves, layout = pytree.tree_flatten(exported.example_inputs)

    def eager(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        arguments, keywords = pytree.tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], layout)
        return list(filter(torch.is_tensor, pytree.tree_leaves(exported.module()(*arguments, **keywords))))

    with torch.no_grad(), default_dtype(_default_dtype_of(exported)):
        return lower(exported, origin, eager, list(filter(torch.is_tensor, leaves)))


def _default_dtype_of(exported: ExportedProgram) -> torch.dtype:
    """A file does not record it, but it shows in any op that makes floats without being given one or their type."""

    def float_types(nodes: Sequence[Node]) -> list[torch.dtype]:
        values = pytree.tree_leaves([node.meta.get("val") for node in nodes])
        return [each.dtype for each in values if torch.is_tensor(each) and each.dtype.is_floating_point]

    for node in exported.graph.nodes:
        has_type = any(isinstance(each, torch.dtype) for each in (*node.args, *node.kwargs.values()))
        if node.op == "call_function" and not has_type and not float_types(node.all_input_nodes):
            for dtype in float_types([node]):
                return dtype
    return torch.float32


def lower(
    exported: ExportedProgram,
    origin: str,
    eager: Callable[..., Sequence[Tensor]],
    examples: Sequence[Tensor],
    place: str = "",
) -> Lowered:
    """`eager` runs last, when the trace has shown that it draws no random numbers and changes no buffer."""
    for node in exported.graph.find_nodes(op="placeholder"):
        if node.name in exported.graph_signature.user_inputs:
            _check_input(node, origin)
    traced = trace(exported, origin, place)
    if not traced.module.graph.output_node().all_input_nodes:
        raise ProgramError(f"{origin}: it gives no tensor")
    _refuse_random_ops(traced, origin)
    lowered = write_function(traced.module, traced.constants, origin)
    if not examples:
        return lowered
    try:
        inputs = [copy_of(each) for each in examples]
        arguments = arrays_of(inputs)
        results = [*eager(*inputs), *(inputs[number] for number in traced.overwritten)]
    except ProgramError:
        raise
    except Exception as error:
        cause = f"PyTorch fails on the example inputs, so no kernel can be checked against it: {summary_of(error)}"
        warnings.warn(f"{origin}: {cause}", stacklevel=1)
        return lowered
    traced_results = [node.meta["val"] for node in pytree.tree_leaves(traced.module.graph.output_node().args)]
    got, wanted = ([f"{each.dtype} {list(each.shape)}" for each in side] for side in (traced_results, results))
    if got != wanted:
        raise ProgramError(f"{origin}: PyTorch gives {', '.join(wanted)}, but {', '.join(got)} when it traces")
    return lowered._replace(example=(arguments, arrays_of(results)))


def arrays_of(tensors: Iterable[Tensor]) -> tuple[NDArray[Any], ...]:
    return tuple(to_numpy(copy_of(each)) for each in tensors)


def _check_input(node: Node, origin: str) -> None:
    value = node.meta.get("val")
    if isinstance(value, torch.SymInt) or (torch.is_tensor(value) and not all(isinstance(n, int) for n in value.shape)):
        raise ProgramError(f"{origin}: the input {node.name} has a dynamic shape; export it with fixed sizes")
    if torch.is_tensor(value) and (cause := problem_with(value)):
        raise ProgramError(f"{origin}: the input {node.name} is refused: {cause}")


def _refuse_random_ops(traced: Trace, origin: str) -> None:
    for module in traced.module.modules():
        for node in module.graph.nodes:  # type: ignore[union-attr]
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                cause = "it draws random numbers; call module.eval() first if it is training"
                raise ProgramError(f"{origin}: {node.stack_trace} is refused: {cause}")
