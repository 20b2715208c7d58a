"""The caller's side: tracing a module, and handing the trace to the importer's process."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from mlir_rl.errors import MlirRLError, ProgramError
from mlir_rl.importers.isolation import require_extra, summary_of
from mlir_rl.importers.pytorch.files import from_export_file
from mlir_rl.ir.program import Program


class _OnTensors(torch.nn.Module):
    """Takes and gives tensors alone, so that the trace needs none of the caller's classes."""

    def __init__(self, module: Callable[..., Any], leaves: list[Any], layout: pytree.TreeSpec) -> None:
        super().__init__()
        self.module, self._layout = module, layout
        self._fixed = [(torch.is_tensor(leaf), None if torch.is_tensor(leaf) else leaf) for leaf in leaves]

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        leaves = [next(given) if is_tensor else leaf for is_tensor, leaf in self._fixed]
        arguments, keywords = pytree.tree_unflatten(leaves, self._layout)
        return tuple(filter(torch.is_tensor, pytree.tree_leaves(self.module(*arguments, **keywords))))


def from_torch(module: Callable[..., Any], example_inputs: Any) -> Program:
    """The module at inference, for inputs shaped like the examples: a tensor, a tuple of arguments, or a dict of them.

    Its kernel takes the tensors among those, in order, and gives the module's outputs. Other inputs are fixed.
    """
    require_extra("torch-import")
    if not callable(module):
        raise MlirRLError(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}")
    name = getattr(module, "__name__", type(module).__name__)
    if isinstance(example_inputs, Mapping):
        leaves, layout = pytree.tree_flatten(((), dict(example_inputs)))
    else:
        arguments = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
        leaves, layout = pytree.tree_flatten((arguments, {}))
    # Copies, since tracing takes one tensor given twice for a single input.
    tensors = tuple(
        leaf.detach().clone(memory_format=torch.contiguous_format) for leaf in leaves if torch.is_tensor(leaf)
    )
    if not tensors:
        raise MlirRLError(f"{name}: example_inputs holds no torch tensor")
    fast_path = torch.backends.mha.get_fastpath_enabled()
    with tempfile.TemporaryDirectory(prefix="mlir-rl-") as folder:
        path = Path(folder) / "module.pt2"
        try:
            torch.backends.mha.set_fastpath_enabled(False)  # it is one opaque op
            torch.export.save(torch.export.export(_OnTensors(module, leaves, layout), tensors, strict=False), path)
        except Exception as error:
            raise ProgramError(f"{name}: torch.export cannot trace it on these inputs: {summary_of(error)}") from error
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)
        return from_export_file(path, name, name)
