"""One search budget for all the graphs of a model, which arrive one at a time."""

from types import CodeType

from torch import Tensor
from torch.fx import GraphModule
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import flop_registry

_LIGHT_WORK = 1e7
"""A graph with much less is likely to prepare the input of a heavier one."""


class SharedBudget:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._heaviest = seconds, _LIGHT_WORK
        self._served: set[CodeType] = set()

    def claim(self, code: CodeType, more_follows: bool, work: float) -> float:
        """Seconds for a graph of the function `code`. Its later shapes get none.

        What follows a graph break is not known yet, and is taken to be as heavy as the heaviest graph so far.
        """
        if code in self._served:
            return 0
        self._served.add(code)
        self._heaviest = max(self._heaviest, work)
        share = self._seconds * (work / (work + self._heaviest) if more_follows else 1)
        self._seconds -= share
        return share


def work_of(module: GraphModule) -> float:
    """The arithmetic of its products and convolutions, and the elements that its other ops give."""
    total = 1.0
    for node in (node for node in module.graph.nodes if node.op == "call_function"):
        result = node.meta.get("val")
        if formula := flop_registry.get(getattr(node.target, "overloadpacket", None)):
            arguments, keywords = map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
            total += formula(*arguments, **keywords, out_val=result)
        elif not getattr(node.target, "is_view", False):
            total += sum(each.numel() for each in pytree.tree_leaves(result) if isinstance(each, Tensor))
    return total
