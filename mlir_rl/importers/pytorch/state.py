"""The caller's objects and PyTorch's settings: finding the tensors in them, and leaving them as they were."""

import functools
import inspect
import logging
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OperatorBase, OpOverloadPacket

_SHARED = (type, types.ModuleType, logging.Logger, Tensor, torch.fx.Graph, OperatorBase, OpOverloadPacket)
"""Their insides are not part of the object that refers to them."""


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _slots(item: object) -> dict[str, Any]:
    kinds = [kind for kind in type(item).__mro__ if "__slots__" in vars(kind)]
    names = [name for kind in kinds for name, member in vars(kind).items() if inspect.ismemberdescriptor(member)]
    return {name: getattr(item, name) for name in names if hasattr(item, name)}


def _members(item: Any) -> list[Any]:
    if isinstance(item, types.FunctionType):
        named = [item.__globals__[name] for name in item.__code__.co_names if name in item.__globals__]
        return [*(item.__closure__ or ()), *(each for each in named if not inspect.isroutine(each))]
    if isinstance(item, types.CellType):
        return [item.cell_contents] if item != types.CellType() else []
    if isinstance(item, types.MethodType):
        return [item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    contents = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple | deque) else ()
    return [*contents, *_slots(item).values(), *([vars(item)] if hasattr(item, "__dict__") else [])]


def _reachable(root: object, into_callables: bool) -> list[Any]:
    """Depth first, which is the order of the fields."""
    found, pending = {}, [root]
    while pending:
        item = pending.pop()
        if id(item) not in found and not isinstance(item, str | int | float | None):
            found[id(item)] = item
            if not isinstance(item, _SHARED) and (into_callables or not callable(item)):
                pending += reversed(_members(item))
    return list(found.values())


def tensors_in(root: object, into_callables: bool = False) -> list[Tensor]:
    """The tensors of a module or a function are weights, and are left out unless asked for."""
    return [each for each in _reachable(root, into_callables) if isinstance(each, Tensor)]


@contextmanager
def preserved(root: object) -> Iterator[None]:
    """Undo what the block does to the attributes, lists and dicts under `root`."""
    items = [each for each in _reachable(root, into_callables=True) if not isinstance(each, _SHARED)]
    dicts = [(each, dict(each)) for each in items if isinstance(each, dict)]
    lists = [(each, list(each)) for each in items if isinstance(each, list | deque)]
    slots = [(each, _slots(each)) for each in items]
    try:
        yield
    finally:
        for mapping, entries in dicts:
            if _identities([*mapping, *mapping.values()]) != _identities([*entries, *entries.values()]):
                mapping.clear()
                for key, value in entries.items():
                    mapping[key] = value
        for sequence, elements in lists:
            if _identities(sequence) != _identities(elements):
                sequence.clear()
                sequence.extend(elements)
        for item, values in slots:
            for name, value in values.items():
                if getattr(item, name, None) is not value:
                    setattr(item, name, value)


@contextmanager
def values_preserved(root: object) -> Iterator[None]:
    """Undo writes to tensors. Tracing replaces a module's parameters, but runs on those of a closure for real."""
    replaced = set(map(id, root.parameters())) if isinstance(root, torch.nn.Module) else set()
    tensors = [each for each in tensors_in(root, into_callables=True) if id(each) not in replaced]
    dense = [each for each in tensors if type(each.data) is Tensor and each.layout == torch.strided and each.is_cpu]
    copies = [each.detach().clone() for each in dense]
    try:
        yield
    finally:
        for tensor, old in zip(dense, copies, strict=True):
            if not torch.equal(tensor, old) and not tensor.is_inference():
                tensor.data.copy_(old)


def _identities(items: Any) -> list[int]:
    return list(map(id, items))


@contextmanager
def setting(read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> Iterator[None]:
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def default_dtype(dtype: torch.dtype) -> AbstractContextManager[None]:
    return setting(torch.get_default_dtype, torch.set_default_dtype, dtype)
