"""KernelBench's problems, shrunk from a GPU's sizes to a CPU core's by one rule."""

import ast
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

MOST_FLOPS, MOST_ELEMENTS = 2.2e9, 1 << 22
_LEAST_HALVED = 16


class Problem:
    """Its largest size is halved, again and again, until its arithmetic and its largest tensor are in bounds."""

    def __init__(self, path: Path) -> None:
        self._path, self._tree = path, ast.parse(path.read_text())
        settings = (each for each in self._tree.body if not isinstance(each, ast.ClassDef))
        literals = (node for each in settings for node in ast.walk(each) if isinstance(node, ast.Constant))
        sizes: list[Any] = [node for node in literals if type(node.value) is int]
        while not self._fits() and self._halve(sizes):
            pass
        self._names = self._executed()

    def model(self) -> nn.Module:
        return self._names["Model"](*self._names["get_init_inputs"]()).eval()

    def inputs(self) -> list[Any]:
        return self._names["get_inputs"]()

    def _executed(self) -> dict[str, Any]:
        names: dict[str, Any] = {"__name__": self._path.stem}
        exec(compile(self._tree, self._path, "exec"), names)
        return names

    def _halve(self, sizes: list[Any]) -> bool:
        """The first of the largest sizes that the model can do with half of, alone or else with its equals."""
        for size in sorted({node.value for node in sizes if node.value >= _LEAST_HALVED}, reverse=True):
            equal = [node for node in sizes if node.value == size]
            for group in (*([node] for node in equal), equal):
                for node in group:
                    node.value = size // 2
                with suppress(RuntimeError, ValueError, AssertionError):
                    self._fits()
                    return True
                for node in group:
                    node.value = size
        return False

    def _fits(self) -> bool:
        with torch.device("meta"), _LargestTensor() as largest:  # type: ignore[no-untyped-call]
            self._names = self._executed()
            model, inputs = self.model(), self.inputs()
            with FlopCounterMode(display=False) as counter:
                model(*inputs)
        return counter.get_total_flops() <= MOST_FLOPS and largest.elements <= MOST_ELEMENTS


class _LargestTensor(TorchDispatchMode):  # type: ignore[no-untyped-call]
    elements = 0

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = op(*arguments, **(keywords or {}))
        sizes = [each.numel() for each in pytree.tree_leaves(result) if isinstance(each, Tensor)]
        self.elements = max([self.elements, *sizes])
        return result
