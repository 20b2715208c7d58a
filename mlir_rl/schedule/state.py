"""A program part-way through scheduling."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

from mlir_rl.ir.expr import Tensor
from mlir_rl.ir.fusion import inlined, loop_map, reads_of, with_epilogue
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.nests import Nests
from mlir_rl.schedule.storage import Storage

if TYPE_CHECKING:
    from mlir_rl.ir.program import Program


@dataclass(frozen=True, eq=False)
class State:
    """Ops are visited last to first, so that a consumer can fuse a producer before that is scheduled."""

    program: Program
    nests: Nests
    """The schedulable ops whose results are still needed."""
    pending: tuple[str, ...]
    """The tags still to visit, the current one last."""
    readers: dict[Tensor, frozenset[str]]
    producers: dict[Tensor, str]
    """For the tensors whose op may be fused."""
    storage: Storage

    @classmethod
    def start(cls, program: Program) -> State:
        nests = {tag: Nest.of(tag, op.compute) for tag, op in program.operations.items() if op.compute}
        for before, tag in pairwise(program.operations):
            if program.operations[before].fused and before in nests and tag in nests:
                nests[tag] = _fused(nests[tag], nests[before])
        readers: dict[Tensor, frozenset[str]] = defaultdict(frozenset)
        for tag, nest in reversed(list(nests.items())):
            results = [output.tensor for output in nest.compute.outputs]
            if program.operations[tag].on_tensors and not any(t in program.escaping or readers[t] for t in results):
                del nests[tag]
                continue
            for tensor in nest.compute.read_tensors:
                readers[tensor] |= {tag}
        producers = {
            output.tensor: tag
            for tag, nest in nests.items()
            if program.operations[tag].on_tensors
            for output in nest.compute.outputs
        }
        return cls(program, Nests(nests), tuple(nests), dict(readers), producers, Storage.of(program))

    @property
    def done(self) -> bool:
        return not self.pending

    @cached_property
    def nest(self) -> Nest:
        return self.nests[self.pending[-1]]

    @property
    def parallel(self) -> bool:
        return any(band.parallel for nest in self.nests.values() for band in nest.bands)

    def advanced(self) -> State:
        """Move on to the next op."""
        count = len(self.pending) - 1
        while count and self.pending[count - 1] not in self.nests:
            count -= 1
        return self.visiting(self.pending[:count])

    def visiting(self, pending: tuple[str, ...]) -> State:
        return State(self.program, self.nests, pending, self.readers, self.producers, self.storage)

    def with_nest(self, nest: Nest) -> State:
        """Replace a nest by one that reads the same tensors."""
        return State(self.program, self.nests.replacing(nest), self.pending, self.readers, self.producers, self.storage)

    def rewired(self, changed: Iterable[Nest], removed: Iterable[str] = ()) -> State:
        """Replace, add or remove nests, and keep track of who reads what."""
        nests, readers = self.nests.to_dict(), self.readers.copy()
        updates: dict[str, Nest | None] = {**dict.fromkeys(removed), **{nest.tag: nest for nest in changed}}
        for tag, nest in updates.items():
            for tensor in nests[tag].compute.read_tensors if tag in nests else ():
                readers[tensor] -= {tag}
            if nest is None:
                del nests[tag]
                continue
            nests[tag] = nest
            for tensor in nest.compute.read_tensors:
                readers[tensor] = readers.get(tensor, frozenset()) | {tag}
        return replace(self, nests=Nests(nests), readers=readers)

    def with_helper(self, nest: Nest, helper: Nest) -> State:
        """Replace the current nest, and add a new op that feeds it and is visited next."""
        producers = self.producers | {output.tensor: helper.tag for output in helper.compute.outputs}
        pending = (*self.pending[:-1], helper.tag, nest.tag)
        return replace(self.rewired([nest._replace(helped=True), helper]), pending=pending, producers=producers)

    def without_unread(self, tensor: Tensor) -> State:
        return replace(self, storage=self.storage.without_unread(tensor, self.program, self.readers))

    def producers_first(self, nests: list[Nest]) -> list[Nest]:
        """In the program's order, with helpers before their source in the order in which they were made."""
        if len(nests) < 2:
            return nests
        position = {tag: number for number, tag in enumerate(self.program.operations)}
        return sorted(nests, key=lambda nest: (position[nest.source], not nest.helper))

    def readers_of(self, nest: Nest) -> frozenset[str] | None:
        """The nests that read the results of `nest`; None if something else uses them too."""
        tensors = [output.tensor for output in nest.compute.outputs]
        if not self.storage.escaping.isdisjoint(tensors):
            return None
        return frozenset(tag for tensor in tensors for tag in self.readers.get(tensor, ()))

    def producer_of(self, tensor: Tensor) -> Nest | None:
        """The op that makes `tensor`, if the current op could take it in."""
        tag = self.producers.get(tensor)
        if tag is None or tag not in self.nests:
            return None
        own, other = (self.program.operations[each.source] for each in (self.nest, self.nests[tag]))
        same_place = own is other or (own.on_tensors and own.block == other.block)
        return self.nests[tag] if same_place else None


def _fused(consumer: Nest, producer: Nest) -> Nest:
    own, other = consumer.compute, producer.compute
    if not reads_of(own, other) or (other.updates and (own.updates or loop_map(own, other, False) is None)):
        return consumer
    compute = with_epilogue(own, other) if other.updates else inlined(own, other)
    return Nest.of(consumer.source, compute)._replace(fused=(producer.tag, *producer.fused))
