"""Compiling one segment, and checking it on its first inputs."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from mlir_rl.backend.options import Options
from mlir_rl.backend.partition import Segment
from mlir_rl.backend.threads import on_pytorchs_threads
from mlir_rl.importers.isolation import as_program_error
from mlir_rl.importers.pytorch.emit.graph import write_function
from mlir_rl.importers.pytorch.exporting import plain_inference
from mlir_rl.importers.pytorch.files import program_of
from mlir_rl.importers.pytorch.lowering import arrays_of
from mlir_rl.tuning.optimize import optimize

_LEAST_SEARCH_SECONDS = 1


def kernel_for(
    segment: Segment,
    weights: Sequence[Tensor],
    example: tuple[Sequence[Tensor], Sequence[Tensor]],
    name: str,
    options: Options,
    seconds: float,
) -> Callable[..., Any]:
    """`example` has the segment's inputs, and what PyTorch gives for them."""
    constants = {node.name: weight.detach() for node, weight in zip(segment.weights, weights, strict=True)}
    with plain_inference(), as_program_error(name):
        lowered = write_function(copy.deepcopy(segment.module), constants, name)  # folding rewrites the graph
        lowered = lowered._replace(example=(arrays_of(example[0]), arrays_of(example[1])), borrowed=True)
    budget = seconds if seconds >= _LEAST_SEARCH_SECONDS else 0
    settings = options.model_dump(exclude={"budget"})
    with on_pytorchs_threads(options.threads), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # They qualify a time, or a check that PyTorch's makes up for.
        return optimize(program_of(lowered, name, name), budget, progress=bool(budget), **settings).kernel
