"""A compiled graph's call: finding the function for these shapes and weights, or making it."""

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import get_static_address_type
from torch.fx import GraphModule, Node

from mlir_rl.backend.capture import Capture, capture
from mlir_rl.backend.layouts import is_static
from mlir_rl.backend.options import Options
from mlir_rl.backend.specialize import Run, Trial, logger
from mlir_rl.backend.weights import WeightWatch
from mlir_rl.errors import MismatchError, MlirRLError, ProgramError
from mlir_rl.process import seldom_collecting

MOST_SHAPES = 8
_FEW_CALLS, _MOST_EARLY_CHANGES = 100, 3
"""A weight that changes that often, each time within so few calls, is not worth packing. It becomes an input."""


@dataclass
class _Binding:
    """The functions that were made for one set of weights. Dynamo gives equal layers the same graph."""

    watch: WeightWatch
    runs: dict[Hashable, Run] = field(default_factory=dict)
    calls: int = 0
    finalizers: list[Any] = field(default_factory=list)


class CompiledGraph:
    def __init__(
        self,
        graph: GraphModule,
        examples: Sequence[Any],
        name: str,
        options: Options,
        claim_seconds: Callable[[float], float],
    ) -> None:
        self._graph, self._name, self._options, self._claim_seconds = graph, name, options, claim_seconds
        nodes = graph.graph.find_nodes(op="placeholder")
        values = [node.meta.get("example_value") for node in nodes]
        self._floats = [place for place, node in enumerate(nodes) if _is_python_float(node)]
        self._numbers = [place for place, each in enumerate(values) if isinstance(each, torch.SymInt | torch.SymBool)]
        self._dynamic = [place for place, each in enumerate(values) if torch.is_tensor(each) and not is_static(each)]
        self._freeze(place for place, each in enumerate(examples) if _is_weight(each, nodes[place]))
        self._captures: dict[Hashable, Capture | None] = {}
        """None where PyTorch runs the graph."""
        self._early_changes, self._lock, self._is_full = Counter[int](), threading.RLock(), False
        self._grad_enabled = torch.is_grad_enabled()

    def run(self, *arguments: Any) -> Any:
        weights, key = self._weights_in(arguments), self._key(arguments)
        if (binding := self._find(weights)) is None or (run := binding.runs.get(key)) is None:
            with self._lock:
                run = self._prepared(key, arguments)
        else:
            binding.calls += 1
        return run(arguments)

    def _find(self, weights: Sequence[Tensor]) -> _Binding | None:
        """The binding of these weights, if they are unchanged. Most graphs have one, which spares the lookup."""
        known = (
            list(self._bindings.values()) if len(self._bindings) < 2 else [self._bindings.get(tuple(map(id, weights)))]
        )
        return known[0] if known and known[0] and not known[0].watch.changed(weights) else None

    def _key(self, arguments: Sequence[Any]) -> Hashable:
        key: list[Any] = [arguments[place] for place in self._numbers]
        key += [arguments[place].item().hex() for place in self._floats]  # -0.0 equals 0.0, and NaN nothing
        key += [(arguments[place].shape, arguments[place].stride()) for place in self._dynamic]
        return tuple(key)

    def _in_pytorch(self, arguments: Sequence[Any]) -> Any:
        return self._graph(*arguments)

    def _freeze(self, places: Iterable[int]) -> None:
        self._frozen = frozen = list(places)
        self._weights_in = itemgetter(*frozen) if len(frozen) > 1 else lambda each: [each[n] for n in frozen]
        self._bindings: dict[tuple[int, ...], _Binding] = {}

    def _prepared(self, key: Hashable, arguments: Sequence[Any]) -> Run:
        if key not in self._captures and len(self._captures) >= MOST_SHAPES:
            if not self._is_full:
                what = "shapes or values of its numbers" if self._floats else "shapes"
                logger.warning("%s: it has met %d %s, so new ones fall back to PyTorch", self._name, MOST_SHAPES, what)
            self._is_full = True
            return self._in_pytorch
        try:
            with seldom_collecting():
                if key not in self._captures:
                    self._captures[key] = self._captured(arguments)
                return self._bound(key, arguments)
        except MismatchError as error:
            warnings.warn(f"{error}; it falls back to PyTorch", stacklevel=1)
        except MlirRLError as error:
            logger.warning(
                "%s: 100%% of its work falls back to PyTorch: %s",
                self._name,
                str(error).removeprefix(f"{self._name}: "),
            )
        self._captures[key] = None
        return self._in_pytorch

    def _captured(self, arguments: Sequence[Any]) -> Capture:
        switches = self._graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        if switches and switches[-1].args != (self._grad_enabled,):
            raise ProgramError("it leaves gradients switched on or off")
        fixed = list(arguments)
        for place in self._floats:
            fixed[place] = SimpleNamespace(item=arguments[place].item)
        return capture(self._graph, fixed, self._name)

    def _bound(self, key: Hashable, arguments: Sequence[Any]) -> Run:
        if (captured := self._captures[key]) is None:
            return self._in_pytorch
        weights = self._weights_in(arguments)
        if (binding := self._bindings.get(identity := tuple(map(id, weights)))) is not None:
            self._drop(identity, [self._frozen[number] for number in binding.watch.changed(weights)])
        restless = [place for place in self._frozen if self._early_changes[place] >= _MOST_EARLY_CHANGES]
        if restless:
            logger.info("%s: %d weights keep changing, and are no longer packed", self._name, len(restless))
        if inputs := {*restless, *captured.overwritten}.intersection(self._frozen):
            self._freeze(place for place in self._frozen if place not in inputs)
        binding = self._binding(self._weights_in(arguments))
        if key not in binding.runs:
            as_called = (torch.enable_grad if self._grad_enabled else torch.no_grad)()(self._in_pytorch)
            trial = Trial(captured, as_called, self._name, self._options, arguments)
            with torch.no_grad():
                run = trial.specialized(set(self._frozen), self._claim_seconds)
            binding.runs[key] = torch.no_grad()(run) if self._grad_enabled else run
        return binding.runs[key]

    def _binding(self, weights: Sequence[Tensor]) -> _Binding:
        """It goes when any of its weights does, so that a deleted model frees its memory."""
        if (identity := tuple(map(id, weights))) not in self._bindings:
            binding = self._bindings[identity] = _Binding(WeightWatch(weights))
            for place, weight in zip(self._frozen, weights, strict=True):
                binding.finalizers.append(weakref.ref(weight, partial(self._on_deleted, identity, place)))
        return self._bindings[identity]

    def _on_deleted(self, identity: tuple[int, ...], place: int, _: object) -> None:
        self._drop(identity, [place])

    def _drop(self, identity: tuple[int, ...], changed: Sequence[int]) -> None:
        if changed and (binding := self._bindings.pop(identity, None)) and binding.calls < _FEW_CALLS:
            self._early_changes.update(changed)


def _is_weight(value: Any, node: Node) -> bool:
    """Dynamo marks the buffers of modules as static."""
    if isinstance(value, torch.nn.Parameter):
        return True
    if not torch.is_tensor(value) or get_static_address_type(value) is None:
        return False
    # A write to one row of an inference tensor would go unnoticed, but a batch norm's statistics change all at once.
    return not value.is_inference() or all(user.target is torch.nn.functional.batch_norm for user in node.users)


def _is_python_float(node: Node) -> bool:
    """Dynamo passes a float that varies as a tensor, of which the graph takes the item."""
    is_wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return is_wrapped and all(user.op == "call_method" and user.target == "item" for user in node.users)
