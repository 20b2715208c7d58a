"""A graph's function for one set of shapes and weights, built and checked in the course of a trial run."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.random import fork_rng

from mlir_rl.backend.budget import work_of
from mlir_rl.backend.capture import Capture
from mlir_rl.backend.layouts import extent, memory_order
from mlir_rl.backend.options import Options
from mlir_rl.backend.partition import Partition, Segment, partition, results_of
from mlir_rl.backend.segments import kernel_for
from mlir_rl.errors import KernelError, MismatchError, MlirRLError
from mlir_rl.importers.isolation import as_program_error
from mlir_rl.importers.pytorch.lowering import arrays_of
from mlir_rl.measure.checking import mismatch, roughly

logger = logging.getLogger(__package__)
Run = Callable[[Sequence[Any]], Any]
_MOST_CAUSES_SHOWN = 5


@dataclass
class Trial:
    """It works on copies of what the graph overwrites, and leaves the random state as it was."""

    capture: Capture
    in_pytorch: Run
    name: str
    options: Options
    arguments: Sequence[Any]
    _kernels: list[Callable[..., Any]] = field(default_factory=list)
    _causes: list[str] = field(default_factory=list)
    _seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("compiled", "left", "inside"), 0.0))

    def specialized(self, frozen: Collection[int], claim_seconds: Callable[[float], float]) -> Run:
        """`frozen` are the places of the weights among the arguments."""
        with fork_rng(devices=[]):  # If this raises, the fault lies with these arguments, and not with the graph.
            expected = self.capture.results_of(self.in_pytorch(copies := self._copies()), copies)
        with as_program_error(self.name):
            return self._built(expected, frozen, claim_seconds)

    def _built(self, expected: list[Tensor], frozen: Collection[int], claim_seconds: Callable[[float], float]) -> Run:
        traced = self.capture.traced
        nodes = traced.module.graph.find_nodes(op="placeholder")
        constants = dict(zip(nodes, traced.constants.values(), strict=False))
        places = dict(zip(nodes[len(constants) :], self.capture.places, strict=True))
        weights = constants | {node: self.arguments[place] for node, place in places.items() if place in frozen}
        parts = partition(traced.module, weights, [nodes[len(constants) + n] for n in traced.overwritten])
        self._causes += (f"{(node.stack_trace or node.name).rstrip(',')}: {why}" for node, why in parts.refused.items())
        known = dict(zip(results_of(traced.module), expected, strict=True)) if parts.is_whole else {}
        works = [work_of(each.module) for each in parts.segments]
        seconds = claim_seconds(sum(works))
        first_calls = [
            partial(self._first_call, each, [weights[n] for n in each.weights], known, seconds * work / sum(works))
            for each, work in zip(parts.segments, works, strict=True)
        ]
        copies, start = self._copies(), time.perf_counter()
        with fork_rng(devices=[]):
            results = _pure(parts, first_calls, constants, places)(copies)
        self._seconds["left"] += time.perf_counter() - start - self._seconds["inside"]
        if not parts.is_whole:  # or else its one kernel has been checked against the same values, and more finely
            self._check(results, expected)
        self._log()
        pure = _pure(parts, self._kernels, constants, places)
        return _with_effects(pure, self.capture, {n: _address(self.arguments[n]) for n in frozen}, self.in_pytorch)

    def _copies(self) -> list[Any]:
        overwritten = self.capture.overwritten
        return [_copy(each) if place in overwritten else each for place, each in enumerate(self.arguments)]

    def _first_call(
        self, segment: Segment, weights: list[Tensor], known: dict[Node, Tensor], seconds: float, *inputs: Tensor
    ) -> Any:
        start = time.perf_counter()
        if all(node in known for node in segment.results):
            expected = [known[node].permute(memory_order(node.meta["val"])) for node in segment.results]
        else:
            expected = segment.module(*weights, *inputs)
        took, side = time.perf_counter() - start, "compiled"
        try:
            kernel = kernel_for(segment, weights, (inputs, expected), self.name, self.options, seconds)
        except MismatchError:
            raise
        except MlirRLError as error:
            if known:
                raise
            self._causes.append(str(error).removeprefix(f"{self.name}: "))
            kernel, side = partial(_uncompiled, segment, [each.detach() for each in weights]), "left"
        self._kernels.append(kernel)
        results = kernel(*inputs)
        self._seconds[side] += took
        self._seconds["inside"] += time.perf_counter() - start
        return results

    def _check(self, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        """Loosely, since each kernel has been checked alone, and rounding errors cannot be followed through PyTorch."""
        got, wanted = ([f"{each.dtype} {list(each.shape)}" for each in side] for side in (results, expected))
        if got != wanted:
            difference: str | None = f"it gives {', '.join(got)}, and PyTorch gives {', '.join(wanted)}"
        else:
            ours, theirs = (arrays_of(map(_real, side)) for side in (results, expected))
            difference = mismatch(ours, [roughly(each, typical_quantile=1) for each in theirs], "PyTorch")
        if difference:
            raise MismatchError(f"{self.name}: its first result does not match PyTorch's: {difference}")

    def _log(self) -> None:
        if not (causes := list(dict.fromkeys(self._causes))):
            logger.info("%s is compiled whole", self.name)
            return
        share = self._seconds["left"] / (self._seconds["left"] + self._seconds["compiled"])
        more = [f"and {len(causes) - _MOST_CAUSES_SHOWN} more"] * (len(causes) > _MOST_CAUSES_SHOWN)
        listed = "; ".join([*causes[:_MOST_CAUSES_SHOWN], *more])
        logger.warning("%s: %.0f%% of its work, by time, falls back to PyTorch: %s", self.name, 100 * share, listed)


def _copy(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor.detach())


def _real(tensor: Tensor) -> Tensor:
    """In a type that NumPy has."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _uncompiled(segment: Segment, weights: Sequence[Tensor], *inputs: Tensor) -> Any:
    results = [each.contiguous() for each in segment.module(*weights, *inputs)]
    return results[0] if len(results) == 1 else results


def _pure(
    parts: Partition, kernels: Sequence[Callable[..., Any]], constants: dict[Node, Tensor], places: dict[Node, int]
) -> Callable[[Sequence[Any]], Sequence[Tensor]]:
    forward, sources = partial(parts.forward, *kernels), [(places.get(n), constants.get(n)) for n in parts.inputs]
    return lambda arguments: forward(*[value if place is None else arguments[place] for place, value in sources])


def _with_effects(
    pure: Callable[[Sequence[Any]], Sequence[Tensor]], capture: Capture, frozen: dict[int, int], in_pytorch: Run
) -> Run:
    """`frozen` gives the address of the storage of each weight, by its place."""
    overwritten, outputs, count = capture.overwritten, capture.outputs, len(capture.new)
    values = [node.meta["val"] for node in capture.traced.module.graph.find_nodes(op="placeholder")]
    inputs = zip(capture.places, values[len(capture.traced.constants) :], strict=True)
    spans = [
        (place, extent(each) * each.itemsize, place in overwritten) for place, each in inputs if place not in frozen
    ]
    weights = set(frozen.values())

    def run(arguments: Sequence[Any]) -> Any:
        if overwritten and (
            any(_address(arguments[place]) in weights for place in overwritten)
            or _writes_shared_memory(arguments, spans)
        ):
            return in_pytorch(arguments)
        try:
            results = pure(arguments)
        except KernelError:  # PyTorch raises what the caller expects
            return in_pytorch(arguments)
        for place, value in zip(overwritten, results[count:], strict=True):
            arguments[place].copy_(value)
        return [output(arguments, results) for output in outputs]

    return run


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _writes_shared_memory(arguments: Sequence[Any], spans: Sequence[tuple[int, int, bool]]) -> bool:
    """A pure function would not see a write to one input in another."""
    read_until = written_until = 0
    for start, size, is_written in sorted((arguments[place].data_ptr(), *rest) for place, *rest in spans):
        if start < written_until or (is_written and start < read_until):
            return True
        if is_written:
            written_until = start + size
        else:
            read_until = max(read_until, start + size)
    return False
