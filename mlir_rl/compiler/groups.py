"""The nests that are compiled into one function, and the tensors that the function takes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlir_rl.ir.expr import Tensor, accesses_in, postorder
from mlir_rl.ir.operation import Operation
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.state import State
from mlir_rl.schedule.storage import Embedding
from mlir_rl.schedule.tree import LoopTree, loop_trees


class Interface(NamedTuple):
    """All that the program around a group needs to know of it. Most schedules of an op have the same one."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    in_place: tuple[Tensor | None, ...]
    """For each output, the input that is read from its buffer."""
    keeps_weights: bool


@dataclass(frozen=True)
class Group:
    tree: LoopTree
    nests: list[Nest]
    """A scheduled nest, then those computed inside it, producers first."""
    interface: Interface
    embedded: Mapping[Tensor, Embedding]
    """Those of its tensors that are stored inside others. The interface has the others."""

    @property
    def can_fault(self) -> bool:
        return any(nest.compute.can_trap for nest in self.nests)


def groups_of(state: State) -> dict[str, Group]:
    """For each scheduled op, in program order."""
    inside, trees = defaultdict(list), loop_trees(state)
    for nest in state.producers_first([nest for nest in state.nests.values() if nest.site]):
        host = nest
        while host.site:
            host = state.nests[host.site.host]
        inside[host.tag].append(nest)
    groups, started, everywhere = {}, set[Tensor](), state.storage.embedded
    for tag, operation in state.program.operations.items():
        own = state.nests.get(tag)
        if own and not own.site and not (own.untouched and own.compute is operation.compute):
            nests = [own, *inside[tag]]
            used = (each.tensor for nest in nests for each in (*nest.compute.outputs, *nest.compute.reads))
            embedded = {tensor: everywhere[tensor] for tensor in used if tensor in everywhere}
            groups[tag] = Group(trees[tag], nests, _interface(nests, operation, embedded, started), embedded)
            started.update(embedded[each.tensor].whole for each in own.compute.outputs if each.tensor in embedded)
    return groups


def _interface(
    nests: Sequence[Nest], operation: Operation, embedded: Mapping[Tensor, Embedding], started: set[Tensor]
) -> Interface:
    """`started` has the buffers of which earlier groups have written parts."""

    def buffer_of(tensor: Tensor) -> Tensor:
        return embedded[tensor].whole if tensor in embedded else tensor

    outputs = tuple(dict.fromkeys(buffer_of(output.tensor) for output in nests[0].compute.outputs))
    inits = {store.tensor: init for store, init in zip(operation.stores, operation.inits, strict=True)}
    in_place = tuple(
        each if each in started else inits[each] if each in inits and _updates(nests, inits[each], each) else None
        for each in outputs
    )
    made = {buffer_of(output.tensor) for nest in nests for output in nest.compute.outputs}
    read = dict.fromkeys(buffer_of(tensor) for nest in nests for tensor in nest.compute.read_tensors)
    inputs = tuple(tensor for tensor in read if tensor not in made and tensor not in in_place)
    return Interface(inputs, outputs, in_place, any(each.once for nest in nests for each in nest.packings))


def _updates(nests: Sequence[Nest], init: Tensor, result: Tensor) -> bool:
    """Whether `init` is read, and only at an element of `result` that has not been written yet."""
    compute = nests[0].compute
    output, *others = (each for each in compute.outputs if each.tensor == result)
    if others:
        return False
    if init == output.tensor:
        return any(init in nest.compute.read_tensors for nest in nests)
    later = accesses_in(postorder((*compute.updates, *compute.results))) if compute.updates else ()
    elsewhere = [*later, *(access for nest in nests[1:] for access in nest.compute.reads)]
    reads = [access for access in compute.reads if access.tensor == init]
    return [access.indices for access in reads] == [output.indices] and all(a.tensor != init for a in elsewhere)
