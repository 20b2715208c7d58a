"""Writing a scheduled nest, and the producers fused into its tiles, as one MLIR function."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from mlir_rl.compiler.cells import RegisterTile, origin_offset
from mlir_rl.compiler.emitter import Emitter, Integer, Value
from mlir_rl.compiler.faults import WORD_TYPE
from mlir_rl.compiler.memory import Buffer, View, advance
from mlir_rl.compiler.microkernel import Microkernel
from mlir_rl.compiler.packing import PackedLayout
from mlir_rl.compiler.place import LoopWriter, Place
from mlir_rl.compiler.widening import retyped, widen_group
from mlir_rl.compiler.workspace import ALIGNMENT, aligned
from mlir_rl.ir.expr import Access, Tensor, element_bytes, row_major_strides
from mlir_rl.schedule.nest import Level, Nest, Packing

_SCRATCH, _KEPT = "%scratch", "%kept"


class Target(NamedTuple):
    vector_bytes: int
    threads: int


class Function(NamedTuple):
    text: str
    scratch_bytes: int
    kept_bytes: int
    can_fault: bool


def write_function(
    name: str,
    group: Sequence[Nest],
    strides: Mapping[Tensor, tuple[int, ...] | None],
    in_place: Mapping[Tensor, Tensor],
    target: Target,
    kept_bytes: int,
) -> Function:
    """`group` is a nest and then the nests inside it, producers first.

    The function takes a pointer for each tensor in `strides` (the value itself where that has None), then one to
    scratch memory, and one to memory that is kept between calls, of which others use the first `kept_bytes`. If it can
    fault, it takes the word for that last. The keys of `in_place` are read from the outputs that they map to.
    """
    buffers: dict[Tensor, Buffer | Value] = {}
    arguments = []
    for number, (tensor, layout) in enumerate(strides.items()):
        argument = f"%a{number}"
        buffers[tensor] = Value(argument, tensor.element) if layout is None else Buffer(argument, layout)
        arguments.append(f"{argument}: {tensor.element if layout is None else '!llvm.ptr {llvm.noalias}'}")
    buffers |= {tensor: buffers[output] for tensor, output in in_place.items()}
    writer = _GroupWriter(group, target, kept_bytes)
    extents = group[0].compute.extents
    _NestWriter(writer, group[0]).write_all(Place((0,) * len(extents), extents, (1,) * len(extents), buffers))
    can_fault = any(nest.compute.can_trap for nest in group)
    signature = ", ".join([*arguments, *(f"{each}: !llvm.ptr {{llvm.noalias}}" for each in (_SCRATCH, _KEPT))])
    signature += f", %fault: {WORD_TYPE}" * can_fault
    # Inlined, a whole network would be one function, and LLVM's time grows faster than a function's length.
    text = f"func.func private @{name}({signature}) attributes {{no_inline}} {{\n{writer.emit.text()}\nreturn\n}}"
    return Function(text, writer.scratch_bytes, writer.kept_bytes, can_fault)


class _GroupWriter:
    def __init__(self, group: Sequence[Nest], target: Target, kept_bytes: int) -> None:
        self.emit = Emitter()
        self.group, self.target = group, target
        self.computes, self.chunks = widen_group(group)
        self.scratch_bytes, self.kept_bytes = 0, kept_bytes

    def allocate(self, size: int, place: Place) -> str:
        """Scratch memory; inside parallel loops, each thread has its own."""
        size = aligned(size)
        offset = self.emit.add(self.scratch_bytes, self.emit.scale(place.thread or 0, size))
        self.scratch_bytes += size * (1 if place.thread is None else self.target.threads)
        return advance(self.emit, _SCRATCH, offset, "i8")

    def keep(self, size: int) -> str:
        self.kept_bytes += aligned(size)
        return advance(self.emit, _KEPT, self.kept_bytes - aligned(size), "i8")


class _NestWriter:
    def __init__(self, group: _GroupWriter, nest: Nest) -> None:
        packings = tuple(each._replace(access=retyped(each.access, group.chunks)) for each in nest.packings)
        self.group, self.emit, self.nest = group, group.emit, replace(nest, packings=packings)
        self.compute = group.computes[nest.tag]
        """What the nest computes, with wide sums. The nest's own computation decides its loops."""
        self.partials = self.compute.outputs
        """Where unfinished accumulators wait while loops outside the microkernel go on."""
        self.levels = nest.levels()
        self.lanes = max(2, group.target.vector_bytes // nest.compute.widest_bytes)
        self.loops = LoopWriter(self.emit, nest.compute.extents, keep_as_written=nest.vector_loop is not None)
        self.layouts = {each.access: PackedLayout(self.emit, nest, each, self.lanes) for each in packings}

    def write_all(self, place: Place) -> None:
        outer, _ = self._split_levels()
        around = [level for level in self.levels if level.band is not None] + outer
        if self.nest.compute.can_spill and any(self.nest.is_reduction(level.loop) for level in around):
            self.partials = tuple(
                Access(Tensor(f"{output.tensor.name}.sums", output.tensor.shape, carried.type), output.indices)
                if carried.type != output.type
                else output
                for output, carried in zip(self.compute.outputs, self.compute.carried, strict=True)
            )
            place = self.with_tiles_of(
                [each for each in self.partials if each not in self.compute.outputs], place, place
            )
        self.write(place)

    def with_tiles_of(self, accesses: Sequence[Access], own: Place, place: Place) -> Place:
        """`place`, with scratch memory for the part of each tensor that this nest writes from its `own` place on."""
        buffers, nest = dict(place.buffers), self.nest
        for access in accesses:
            dims = zip(access.indices, access.tensor.shape, strict=True)
            shape = [nest.outer_tile[index.loop] if index.loop in nest.bound_loops else size for index, size in dims]
            pointer = self.group.allocate(math.prod(shape) * element_bytes(access.type), place)
            buffer = Buffer(pointer, row_major_strides(shape))
            first = origin_offset(self.emit, buffer.position(access).strides, own.starts)
            buffers[access.tensor] = buffer._replace(
                pointer=advance(self.emit, pointer, self.emit.scale(first, -1), access.type)
            )
        return replace(place, buffers=buffers)

    def write(self, place: Place, depth: int = 0) -> list[Value]:
        """Everything inside the first `depth` bands."""
        for member in self.group.group:
            if member.site and member.site[:2] == (self.nest.tag, depth):
                place = self._write_member(member, place)
        for packing in (packing for packing in self.nest.packings if packing.level == depth):
            place = replace(place, packed={**place.packed, packing.access: self._write_packing(packing, place)})
        if depth == len(self.nest.bands):
            self._write_inner_loops(place)
            return []
        levels = [level for level in self.levels if level.band == depth]
        if self.nest.bands[depth].parallel:
            self._write_parallel(levels, place, depth)
        else:
            self.loops.write(levels, place, [], lambda inside, _: self.write(inside, depth + 1))
        return []

    def _write_packing(self, packing: Packing, place: Place) -> str:
        emit, layout = self.emit, self.layouts[packing.access]
        if not packing.once:
            pointer = self.group.allocate(layout.bytes, place)
            layout.write_copy(pointer, place, self.loops)
            return pointer
        flag, pointer = self.group.keep(ALIGNMENT), self.group.keep(layout.bytes)

        def fill() -> list[Value]:
            layout.write_copy(pointer, place, self.loops)
            emit.statement(f"llvm.store {emit.integer(1)}, {flag} : i64, !llvm.ptr")
            return []

        emit.branch(emit.all_equal([(emit.op(f"llvm.load {flag} : !llvm.ptr -> i64"), 1)]), list, fill)
        return pointer

    def _write_member(self, member: Nest, place: Place) -> Place:
        """Compute a producer's tile into scratch memory, and make it stand for the producer's results."""
        assert member.site is not None
        extents = member.compute.extents
        starts: list[Integer] = [0] * len(extents)
        ends: list[Integer] = list(extents)
        for loop, host_loop, divisor in member.site.binding:
            starts[loop], ends[loop] = (self.emit.divide(at[host_loop], divisor) for at in (place.starts, place.ends))
        writer = _NestWriter(self.group, member)
        own = Place(tuple(starts), tuple(ends), (1,) * len(extents), {}, thread=place.thread)
        place = writer.with_tiles_of(writer.compute.outputs, own, place)
        with self.emit.scope():
            writer.write_all(replace(own, buffers=place.buffers))
        return place

    def _write_parallel(self, levels: Sequence[Level], place: Place, depth: int) -> None:
        emit = self.emit
        trips = [level.trips for level in levels]
        tiles = math.prod(trips)
        threads = min(self.group.target.threads, tiles)

        def body(number: Integer, _: list[Value]) -> list[Value]:
            inside = replace(place, thread=thread)
            for level, divisor in zip(levels, row_major_strides(trips), strict=True):
                start = emit.scale(emit.divide(number, divisor, level.trips), level.step)
                inside = self.loops.tile_at(level, inside, start)
            return self.write(inside, depth + 1)

        with emit.threads(threads) as thread:
            first, end = (emit.divide(emit.scale(emit.add(thread, next_), tiles), threads) for next_ in (0, 1))
            emit.loop(first, end, 1, [], body, self.loops.keep_as_written)

    def _split_levels(self) -> tuple[list[Level], list[Level]]:
        """The inner loops around the microkernel, and the reductions inside it."""
        outer = [level for level in self.levels if level.band is None]
        reductions: list[Level] = []
        while outer and self.nest.is_reduction(outer[-1].loop):
            reductions.insert(0, outer.pop())
        return outer, reductions

    def _write_inner_loops(self, place: Place) -> None:
        outer, reductions = self._split_levels()
        microkernel = Microkernel(self.emit, self.nest, self.compute, self.partials, self.loops, self.lanes, self._view)

        def body(inside: Place, _: list[Value]) -> list[Value]:
            microkernel.write(reductions, inside)
            return []

        self.loops.write(outer, place, [], body)

    def _view(self, access: Access, place: Place, tile: RegisterTile) -> View | Value:
        if access in place.packed:
            return self.layouts[access].view(place.packed[access], place, tile)
        buffer = place.buffers[access.tensor]
        return buffer if isinstance(buffer, Value) else View.of(self.emit, tile, buffer, access)
