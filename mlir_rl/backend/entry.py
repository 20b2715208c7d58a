"""What `torch.compile(model, backend="mlir_rl")` calls for each graph that Dynamo captures."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from mlir_rl.backend.budget import SharedBudget
from mlir_rl.backend.dispatch import CompiledGraph
from mlir_rl.backend.options import Options

_BUDGETS: WeakKeyDictionary[object, SharedBudget] = WeakKeyDictionary()
_WARNED: WeakKeyDictionary[object, bool] = WeakKeyDictionary()
"""Both are keyed by the wrapper that each `torch.compile` call puts around the back end."""


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The modes are Inductor's. One is accepted and ignored, since libraries pass them whatever the back end."""
    settings, output = Options.parse(options or {}), InstructionTranslator.current_tx().output
    caller, code = output.compiler_fn, output.root_tx.f_code
    name = f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"
    if _needs_gradients(graph):
        if not _WARNED.get(caller):
            _WARNED[caller] = True
            advice = "call it under torch.no_grad() or torch.inference_mode() to compile it"
            warnings.warn(f"{name} needs gradients, so PyTorch runs it; {advice}", stacklevel=1)
        return graph.forward
    budget = _BUDGETS.setdefault(caller, SharedBudget(settings.budget))
    claim = partial(budget.claim, code, output.compile_subgraph_reason.graph_break)
    return CompiledGraph(graph, example_inputs, name, settings, claim).run


def _needs_gradients(graph: GraphModule) -> bool:
    computed = [node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder"]
    return any(torch.is_tensor(each) and each.grad_fn is not None for each in pytree.tree_leaves(computed))
