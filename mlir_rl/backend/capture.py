"""A Dynamo graph at fixed shapes, as a pure function and the effects that follow it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter
from torch.fx.traceback import preserve_node_meta

from mlir_rl.backend.fast_paths import FAST_PATHS
from mlir_rl.backend.layouts import extent, inverse, is_static, memory_order
from mlir_rl.backend.transposed_convolution import by_phases
from mlir_rl.errors import ProgramError
from mlir_rl.importers.isolation import as_program_error
from mlir_rl.importers.pytorch.exporting import exported_on, plain_inference
from mlir_rl.importers.pytorch.tracing import Trace, trace

_DECOMPOSITIONS: dict[Any, Any] = {**FAST_PATHS, torch.ops.aten.convolution.default: by_phases}

Output = Callable[[Sequence[Any], Sequence[Tensor]], Any]
"""Makes one of the graph's outputs from its arguments and the pure function's results."""


class Capture(NamedTuple):
    traced: Trace
    """The pure function. Its results are the new tensors among the outputs, and then the overwritten inputs."""
    places: list[int]
    """Where each of its inputs stands among the graph's arguments."""
    new: list[tuple[int, list[int]]]
    """For each new tensor, which output it is, and the permutation that makes it row-major."""
    outputs: list[Output]

    @property
    def overwritten(self) -> list[int]:
        return [self.places[number] for number in self.traced.overwritten]

    def results_of(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> list[Tensor]:
        """What the pure function should give, from a run of the graph itself."""
        return [*(outputs[n].permute(order) for n, order in self.new), *(arguments[n] for n in self.overwritten)]


def capture(graph: GraphModule, arguments: Sequence[Any], name: str) -> Capture:
    """Arguments other than tensors are fixed at their values."""
    places = [number for number, each in enumerate(arguments) if torch.is_tensor(each)]
    tensors = [arguments[number] for number in places]
    for tensor in tensors:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_cpu or tensor.layout != torch.strided:
            raise ProgramError(f"{name}: an input is a {type(tensor).__name__} that is not a dense tensor on the CPU")
    if _reads_an_input_at_an_absolute_offset(graph):
        raise ProgramError(f"{name}: what `as_strided` reads depends on where an input starts in its storage")
    wrapper = _NewTensors(graph, arguments, places, name)
    with plain_inference():
        blanks = tuple(torch.empty_strided(each.shape, each.stride(), dtype=each.dtype) for each in tensors)
        exported = exported_on(_Function(wrapper.run), blanks, name)
        with as_program_error(name):
            traced = trace(exported, name, all_effects=True, more_decompositions=_DECOMPOSITIONS)
    return Capture(traced, places, wrapper.new, wrapper.outputs)


def _reads_an_input_at_an_absolute_offset(graph: GraphModule) -> bool:
    values = (node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder"))
    inputs = {_storage(each) for each in values if torch.is_tensor(each)}
    return any(
        node.target in ("as_strided", torch.as_strided)
        and (len(node.args) > 3 or "storage_offset" in node.kwargs)
        and _storage(node.meta["example_value"]) in inputs
        for node in graph.graph.nodes
    )


class _Function(torch.nn.Module):
    """Export takes only a module, and undoes what a call does to that module's attributes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *tensors: Tensor) -> Any:
        return self._function(*tensors)


class _NewTensors:
    """Gives the outputs that have memory of their own, and notes how the others are views of those or of inputs."""

    def __init__(self, graph: GraphModule, arguments: Sequence[Any], places: list[int], name: str) -> None:
        self.graph, self._places, self._name = graph, places, name
        self._fixed = [None if torch.is_tensor(each) else each for each in arguments]
        self._with_gradients = {place for place in places if arguments[place].requires_grad}
        self._autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        self.new: list[tuple[int, list[int]]] = []
        self.outputs: list[Output] = []

    def run(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self._places, tensors, strict=True))
        with torch.autocast("cpu", self._autocast) if self._autocast else nullcontext(), preserve_node_meta():
            # Unlike a call, this passes each op's place in the user's code on to the trace.
            returned = Interpreter(self.graph).run(*(given.get(n, each) for n, each in enumerate(self._fixed)))
        inputs = {_storage(tensor): place for place, tensor in given.items()}
        outputs, owners = dict[int, Output](), list[Tensor]()
        for number in sorted(range(len(returned)), key=lambda number: -_size(returned[number])):
            value = returned[number]
            if not torch.is_tensor(value):
                outputs[number] = partial(_constant, self._checked(value))
            elif (place := inputs.get(_storage(value))) is not None:
                view = self._view(value, given[place])
                # The tensors here never require gradients, so only Dynamo's trace shows a `detach`.
                traced = self.graph.graph.output_node().args[0][number].meta["example_value"]  # type: ignore[index, union-attr]
                is_detached = place in self._with_gradients and not traced.requires_grad
                outputs[number] = partial(_of_detached if is_detached else _of_argument, place, view)
            elif shared := [n for n, each in enumerate(owners) if _overlap(value, each)]:
                if not _is_dense(owner := owners[shared[0]]) or not _covers(owner, value):
                    raise ProgramError(f"{self._name}: two of its outputs overlap in part")
                row_major = owner.permute(memory_order(owner))
                outputs[number] = partial(_of_result, shared[0], self._view(value, row_major))
            else:
                order = memory_order(value)
                restore = _itself if order == sorted(order) else partial(torch.permute, dims=inverse(order))
                outputs[number] = partial(_of_result, len(owners), restore)
                owners.append(value)
                self.new.append((number, order))
        self.outputs = [outputs[number] for number in range(len(returned))]
        return tuple(returned[number].permute(order) for number, order in self.new)

    def _checked(self, value: Any) -> Any:
        if not isinstance(value, int | float | None):
            raise ProgramError(f"{self._name}: it gives a {type(value).__name__}, and not only tensors")
        return value

    def _view(self, view: Tensor, base: Tensor) -> Callable[[Tensor], Tensor]:
        if view is base:
            return _itself
        if view.dtype != base.dtype or not is_static(view) or view.is_conj() or view.is_neg():
            raise ProgramError(f"{self._name}: an output shares memory that it reads in another way")
        shape, strides, offset = tuple(view.shape), view.stride(), view.storage_offset() - base.storage_offset()
        return lambda real: real.as_strided(shape, strides, real.storage_offset() + offset)


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _constant(value: Any, *_: Any) -> Any:
    return value


def _of_argument(place: int, view: Callable[[Tensor], Tensor], arguments: Sequence[Any], _: Any) -> Tensor:
    return view(arguments[place])


def _of_detached(place: int, view: Callable[[Tensor], Tensor], arguments: Sequence[Any], _: Any) -> Tensor:
    return view(arguments[place].detach())


def _of_result(number: int, view: Callable[[Tensor], Tensor], _: Any, results: Sequence[Tensor]) -> Tensor:
    return view(results[number].contiguous())


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _size(value: Any) -> float:
    """A tensor that others can be views of comes before them."""
    return extent(value) + 0.5 * _is_dense(value) if torch.is_tensor(value) and is_static(value) else 0


def _is_dense(tensor: Tensor) -> bool:
    return is_static(tensor) and tensor.permute(memory_order(tensor)).is_contiguous()


def _covers(owner: Tensor, view: Tensor) -> bool:
    return is_static(view) and 0 <= view.storage_offset() - owner.storage_offset() <= extent(owner) - extent(view)


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Slices of one tensor, as `chunk` gives them, share a storage and yet no element."""
    if _storage(first) != _storage(second):
        return False
    if not (is_static(first) and is_static(second)) or first.dtype != second.dtype:
        return True
    untouched = np.empty(first.untyped_storage().nbytes() // first.itemsize, np.uint8)
    one, other = (np.ndarray(x.shape, np.uint8, untouched, x.storage_offset(), x.stride()) for x in (first, second))
    return np.shares_memory(one, other)
