"""Importing a module or a function, which leaves it, its inputs and PyTorch as they were."""

import copy
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._guards import compile_context, tracing
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.backends import mha
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound
from torch.random import fork_rng
from torch.utils import _pytree as pytree

from mlir_rl.errors import MlirRLError, ProgramError
from mlir_rl.importers.isolation import as_program_error, summary_of
from mlir_rl.importers.pytorch.emit.graph import DATA_DEPENDENT, problem_with
from mlir_rl.importers.pytorch.files import program_of
from mlir_rl.importers.pytorch.lowering import lower
from mlir_rl.importers.pytorch.state import preserved, setting, tensors_in, values_preserved
from mlir_rl.importers.pytorch.tracing import CHANGES_STATE, is_users_file
from mlir_rl.ir.program import Program
from mlir_rl.process import seldom_collecting

_DATA_DEPENDENT_ERRORS = (DataDependentOutputException, GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound)
_TRACING = threading.RLock()
"""PyTorch's tracers keep global state."""


class _OnTensors(torch.nn.Module):
    """Takes and gives tensors alone, and works on copies of the objects that hold them."""

    def __init__(self, module: Callable[..., Any], rebuild: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self._rebuild = module, rebuild

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        arguments, keywords = self._rebuild(tensors)
        returned = self.module(*arguments, **keywords)
        outputs = list(filter(torch.is_tensor, pytree.tree_leaves(returned))) or tensors_in(returned)
        seen = set(map(id, (*tensors, *outputs)))
        return (*outputs, *(each for each in tensors_in((arguments, keywords)) if id(each) not in seen))


@seldom_collecting()
def from_torch(module: Callable[..., Any], example_inputs: Any) -> Program:
    """The module at inference, for inputs shaped like the examples: a tensor, a tuple of arguments, or a dict of them.

    Its kernel takes the tensors in those, in order, and other inputs are fixed. It gives the module's outputs, then
    the tensors that a call stores in its inputs, and then the new values of the tensors that a call overwrites.
    """
    if not callable(module):
        raise MlirRLError(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}")
    name = getattr(module, "__name__", type(module).__name__)
    if isinstance(example_inputs, Mapping):
        leaves, layout = pytree.tree_flatten(((), dict(example_inputs)))
    else:
        arguments = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
        leaves, layout = pytree.tree_flatten((arguments, {}))
    held = [tensors_in(leaf) for leaf in leaves]
    examples = [tensor for tensors in held for tensor in tensors]
    if not examples:
        raise MlirRLError(f"{name}: example_inputs holds no torch tensor")
    for number, tensor in enumerate(examples):
        if cause := problem_with(tensor):
            raise ProgramError(f"{name}: input {number} is refused: {cause}")

    def rebuild(tensors: tuple[Tensor, ...]) -> Any:
        given = iter(tensors)
        memos = [{id(each): next(given) for each in group} for group in held]
        copies = [copy.deepcopy(leaf, memo) if memo else leaf for leaf, memo in zip(leaves, memos, strict=True)]
        return pytree.tree_unflatten(copies, layout)

    wrapper = _OnTensors(module, rebuild)

    def eager(*tensors: Tensor) -> tuple[Tensor, ...]:
        with preserved((module, leaves)), torch.compiler.set_stance("force_eager"):
            before = tensors_in(module, into_callables=True)
            results = wrapper(*tensors)
            _refuse_replaced_state(before, module, exported, name)
        return results

    with plain_inference():
        with preserved((module, leaves)), values_preserved(module):
            exported = exported_on(wrapper, tuple(torch.empty(each.shape, dtype=each.dtype) for each in examples), name)
        code = getattr(module, "__code__", None)
        with as_program_error(name):
            lowered = lower(
                exported, name, eager, examples, f"{code.co_filename}:{code.co_firstlineno}" if code else ""
            )
    return program_of(lowered, name, name)


def exported_on(module: torch.nn.Module, blanks: tuple[Tensor, ...], name: str) -> torch.export.ExportedProgram:
    try:
        return torch.export.export(module, blanks, strict=False)
    except ProgramError:
        raise
    except Exception as error:
        cause = DATA_DEPENDENT if isinstance(error, _DATA_DEPENDENT_ERRORS) else summary_of(error)
        raise ProgramError(f"{name}: torch.export cannot trace it on these inputs{_line_of(error)}: {cause}") from error


def _line_of(error: Exception) -> str:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if is_users_file(each.filename)]
    return f", at {frames[-1].filename}:{frames[-1].lineno} ({frames[-1].line})" if frames else ""


def _refuse_replaced_state(
    before: list[Tensor], module: object, exported: torch.export.ExportedProgram, name: str
) -> None:
    """A kernel would use the old value for ever, if a call reads a tensor and puts another in its place."""
    remaining = set(map(id, tensors_in(module, into_callables=True)))
    replaced = {each.data_ptr() for each in before if id(each) not in remaining and each.numel()}
    stored: dict[Any, Any] = {**exported.state_dict, **exported.constants}
    for node, spec in zip(
        exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True
    ):
        if node.users and torch.is_tensor(tensor := stored.get(spec.target)) and tensor.data_ptr() in replaced:
            raise ProgramError(f"{name}: a call changes {spec.target}; {CHANGES_STATE}")


@contextmanager
def plain_inference() -> Iterator[None]:
    """Without gradients or autocast, and outside the trace of a `torch.compile` whose back end is calling."""
    with (
        _TRACING,
        tracing(None),
        compile_context(None),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        fork_rng(devices=[]),
        setting(mha.get_fastpath_enabled, mha.set_fastpath_enabled, False),  # The fast path is one opaque op.
    ):
        yield
