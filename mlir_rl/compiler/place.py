"""Where in a nest code is being written, and the loops that lead further in."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mlir_rl.compiler.emitter import Emitter, Integer, Value
from mlir_rl.compiler.memory import StridedPointer
from mlir_rl.ir.expr import Access, Tensor
from mlir_rl.schedule.tree import For

Buffers = Mapping[Tensor, StridedPointer | Value]


@dataclass(frozen=True)
class Place:
    starts: tuple[Integer, ...]
    ends: tuple[Integer, ...]
    """With `starts`, the part of each loop that is left to run here."""
    sizes: tuple[int, ...]
    """The static length of each loop that has been cut down to its register tile."""
    buffers: Buffers
    distances: Mapping[tuple[int, int | None], Integer] = field(default_factory=dict)
    """How far each enclosing level has come, by its loop and band."""
    packed: Mapping[Access, str] = field(default_factory=dict)
    """A pointer to the copy of each input that has been packed."""
    thread: Integer | None = None

    @classmethod
    def around(cls, extents: tuple[int, ...], buffers: Buffers) -> Place:
        """Outside all of a nest's loops."""
        return cls((0,) * len(extents), extents, (1,) * len(extents), buffers)

    def inside(self, emit: Emitter, level: For, start: Integer, end: Integer, size: int = 1) -> Place:
        loop = level.loop
        distance = emit.add(start, emit.scale(self.starts[loop], -1)) if start != self.starts[loop] else 0
        return replace(
            self,
            starts=(*self.starts[:loop], start, *self.starts[loop + 1 :]),
            ends=(*self.ends[:loop], end, *self.ends[loop + 1 :]),
            sizes=(*self.sizes[:loop], size, *self.sizes[loop + 1 :]),
            distances={**self.distances, (loop, level.band): distance},
        )

    def ahead(self, emit: Emitter, level: For, steps: int) -> Place:
        """Where that many more steps of an enclosing loop would lead."""
        loop, key, distance = level.loop, (level.loop, level.band), steps * level.step
        starts = (*self.starts[:loop], emit.add(self.starts[loop], distance), *self.starts[loop + 1 :])
        return replace(self, starts=starts, distances={**self.distances, key: emit.add(self.distances[key], distance)})


Inner = Callable[[Place, list[Value]], list[Value]]
"""Writes what is inside some loops: from the values carried in, to those carried on."""
Step = Callable[[Integer, list[Value]], list[Value]]
"""The same for the body of one loop, which gets its index."""


@dataclass(frozen=True)
class LoopWriter:
    emit: Emitter
    extents: tuple[int, ...]
    hints: str
    """For LLVM, on each loop."""

    def write(self, levels: Sequence[For], place: Place, carried: list[Value], inner: Inner) -> list[Value]:
        if not levels:
            return inner(place, carried)

        def deeper(place: Place, carried: list[Value]) -> list[Value]:
            return self.write(levels[1:], place, carried, inner)

        write = self._inner_loop if levels[0].band is None else self._tile_loop
        return write(levels[0], place, carried, deeper)

    def loop(self, start: Integer, end: Integer, step: int, carried: list[Value], body: Step) -> list[Value]:
        return self.emit.loop(start, end, step, carried, body, self.hints)

    def tile_at(self, level: For, place: Place, start: Integer) -> Place:
        end = self.emit.add(start, level.step)
        if self.extents[level.loop] % level.step:
            end = self.emit.minimum(end, self.extents[level.loop])
        return place.inside(self.emit, level, start, end)

    def _tile_loop(self, level: For, place: Place, carried: list[Value], inner: Inner) -> list[Value]:
        def body(start: Integer, carried: list[Value]) -> list[Value]:
            return inner(self.tile_at(level, place, start), carried)

        return self.loop(place.starts[level.loop], place.ends[level.loop], level.step, carried, body)

    def _inner_loop(self, level: For, place: Place, carried: list[Value], inner: Inner) -> list[Value]:
        """Whole register tiles in a loop, then the remainder in a copy of the body made for its size."""
        emit, extent = self.emit, self.extents[level.loop]
        start, end = place.starts[level.loop], place.ends[level.loop]
        remainder = extent % level.step

        def body(start: Integer, carried: list[Value], size: int = level.step) -> list[Value]:
            return inner(place.inside(emit, level, start, emit.add(start, size), size), carried)

        if not remainder and level.span == level.step:
            return body(start, carried)
        whole_end = emit.minimum(end, extent - remainder) if remainder else end
        carried = self.loop(start, whole_end, level.step, carried, body)
        at_end = bool(remainder) and emit.all_equal([(end, extent)])
        return emit.branch(at_end, lambda: body(extent - remainder, carried, remainder), lambda: carried)
