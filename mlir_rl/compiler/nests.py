"""Writing a loop tree, and the producers fused into its tiles, as one MLIR function."""

import math
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from typing import NamedTuple

from mlir_rl.compiler.cells import RegisterTile, origin_offset
from mlir_rl.compiler.emitter import AS_WRITTEN, Emitter, Integer, Value
from mlir_rl.compiler.groups import Group
from mlir_rl.compiler.memory import StridedPointer, Strides, View, advance
from mlir_rl.compiler.microkernel import MicrokernelWriter
from mlir_rl.compiler.packing import PackedLayout
from mlir_rl.compiler.place import Buffers, LoopWriter, Place
from mlir_rl.compiler.streams import streaming_hints, streams
from mlir_rl.compiler.widening import retyped, widen_group
from mlir_rl.compiler.workspace import aligned
from mlir_rl.cost.windows import is_reloaded
from mlir_rl.ir.expr import Access, Tensor, element_bytes, row_major_strides
from mlir_rl.machine import Target
from mlir_rl.runtime.buffers import ALIGNMENT
from mlir_rl.runtime.faults import WORD_TYPE
from mlir_rl.schedule.tree import Copy, For, LoopTree, Node, Prefetch, Producer, border_tree

_SCRATCH, _KEPT = "%scratch", "%kept"
_POINTER = "!llvm.ptr {llvm.noalias}"


class Function(NamedTuple):
    """It has no name of its own, so that equal layers of a network are compiled once."""

    parameters: str
    body: str
    vectorized: bool
    """Whether every nest in it has a register tile."""
    scratch_bytes: int
    kept_bytes: int

    @property
    def symbol(self) -> str:
        return f"nest.{sha256(f'{self.parameters}{self.body}'.encode()).hexdigest()}"

    def text(self, name: str) -> str:
        # Inlined, a whole network would be one function, and LLVM's time grows faster than a function's length.
        return f"func.func private @{name}({self.parameters}) attributes {{no_inline}} {{\n{self.body}\nreturn\n}}"


def parameters_of(group: Group, strides: Strides) -> str:
    """A pointer or a value for each operand, and a pointer to scratch memory.

    A group that packs weights also takes memory that is kept between calls, and one that can fault the word for that.
    """
    types = [tensor.element if layout is None else _POINTER for tensor, layout in strides.items()]
    parameters = [*(f"%a{number}: {type_}" for number, type_ in enumerate(types)), f"{_SCRATCH}: {_POINTER}"]
    parameters += [f"{_KEPT}: {_POINTER}"] * group.interface.keeps_weights
    return ", ".join(parameters + [f"%fault: {WORD_TYPE}"] * group.can_fault)


def write_function(group: Group, strides: Strides, target: Target) -> Function:
    buffers: dict[Tensor, StridedPointer | Value] = {
        tensor: Value(f"%a{number}", tensor.element) if layout is None else StridedPointer(f"%a{number}", layout)
        for number, (tensor, layout) in enumerate(strides.items())
    }
    pairs = zip(group.interface.in_place, group.interface.outputs, strict=True)
    buffers |= {read: buffers[output] for read, output in pairs if read}
    writer, extents = _GroupWriter(group, strides, target), group.tree.compute.extents
    _TreeWriter(writer, group.tree).write_all(Place.around(extents, writer.with_parts(buffers)))
    vectorized = all(nest.vector_loop is not None for nest in group.nests)
    body = writer.emit.text()
    return Function(parameters_of(group, strides), body, vectorized, writer.scratch_bytes, writer.kept_bytes)


class _GroupWriter:
    def __init__(self, group: Group, strides: Strides, target: Target) -> None:
        self.emit, self.strides, self.target, self.embedded = Emitter(), strides, target, group.embedded
        self.computes, self.chunks = widen_group(group.nests)
        self.scratch_bytes = self.kept_bytes = 0

    def with_parts(self, buffers: Buffers) -> Buffers:
        """With the tensors that are stored inside those."""
        wholes = {tensor: buffers.get(each.whole) for tensor, each in self.embedded.items()}
        parts = {
            t: whole.at(self.embedded[t].offsets) for t, whole in wholes.items() if isinstance(whole, StridedPointer)
        }
        return {**buffers, **parts}

    def allocate(self, size: int, place: Place) -> str:
        """Scratch memory; inside parallel loops, each thread has its own."""
        size = aligned(size)
        offset = self.emit.add(self.scratch_bytes, self.emit.scale(place.thread or 0, size))
        self.scratch_bytes += size * (1 if place.thread is None else self.target.threads)
        return advance(self.emit, _SCRATCH, offset, "i8")

    def keep(self, size: int) -> str:
        self.kept_bytes += aligned(size)
        return advance(self.emit, _KEPT, self.kept_bytes - aligned(size), "i8")


class _TreeWriter:
    def __init__(self, group: _GroupWriter, tree: LoopTree) -> None:
        self.group, self.emit, self.tree = group, group.emit, tree
        self.compute = group.computes.get(tree.tag, tree.compute)
        """What the tree computes, with wide sums. The tree's own computation decides its loops."""
        self.partials = self.compute.outputs
        """Where unfinished accumulators wait while loops outside the microkernel go on."""
        self.lanes = max(2, group.target.machine.vector_bytes // tree.compute.widest_bytes)
        hints = AS_WRITTEN if tree.kernel.vector_loop is not None else streaming_hints(tree, group.target.machine)
        self.loops = LoopWriter(self.emit, tree.compute.extents, hints)
        self.layouts: dict[Access, PackedLayout] = {}
        self.constants: dict[Tensor, LoopTree] = {}
        """Producers that wait for the copy which alone reads them."""

    def write_all(self, place: Place) -> None:
        for tensor in dict.fromkeys(output.tensor for output in self.compute.outputs):
            if embedding := self.group.embedded.get(tensor):
                for tree in (border_tree(embedding.whole, each, self.lanes) for each in embedding.borders):
                    _TreeWriter(self.group, tree).write_all(Place.around(tree.tile, place.buffers))
        if self.tree.compute.can_spill and any(each.reduction and not each.accumulating for each in self.tree.loops):
            self.partials = tuple(
                Access(Tensor(f"{output.tensor.name}.sums", output.tensor.shape, carried.type), output.indices)
                if carried.type != output.type
                else output
                for output, carried in zip(self.compute.outputs, self.compute.carried, strict=True)
            )
            place = self.with_tiles_of(
                [each for each in self.partials if each not in self.compute.outputs], place, place
            )
        self.write(self.tree.nodes, place)

    def with_tiles_of(self, accesses: Sequence[Access], own: Place, place: Place) -> Place:
        """`place`, with scratch memory for the part of each tensor that this nest writes from its `own` place on."""
        buffers, tree = dict(place.buffers), self.tree
        bound: dict[int | None, int] = (
            {each.loop: tree.tile[each.loop] for each in tree.site.binding} if tree.site else {}
        )
        for access in {each.tensor: each for each in accesses}.values():
            if embedding := self.group.embedded.get(access.tensor):
                whole = embedding.whole
                buffers[whole] = StridedPointer(self.group.allocate(whole.bytes, place), row_major_strides(whole.shape))
                continue
            dims = zip(access.indices, access.tensor.shape, strict=True)
            shape = [bound.get(index.loop, size) for index, size in dims]
            pointer = self.group.allocate(math.prod(shape) * element_bytes(access.type), place)
            buffer = StridedPointer(pointer, row_major_strides(shape))
            first = origin_offset(self.emit, buffer.position(access).strides, own.starts)
            buffers[access.tensor] = buffer._replace(
                pointer=advance(self.emit, pointer, self.emit.scale(first, -1), access.type)
            )
        return replace(place, buffers=self.group.with_parts(buffers))

    def write(self, nodes: Sequence[Node], place: Place) -> list[Value]:
        match nodes[0]:
            case Producer(tree) if tree.once:
                self.constants[tree.compute.outputs[0].tensor] = tree
                return self.write(nodes[1:], place)
            case Producer(tree):
                return self.write(nodes[1:], self._write_producer(tree, place))
            case Copy() as copy:
                access = retyped(copy.access, self.group.chunks)
                layout = PackedLayout(self.emit, access, self.tree.loops_after(copy), self.tree.kernel, self.lanes)
                self.layouts[access], pointer = layout, self._write_copy(layout, copy, place)
                return self.write(nodes[1:], replace(place, packed={**place.packed, access: pointer}))
            case For(parallel=True):
                levels = [node for node in nodes if isinstance(node, For) and node.parallel]
                self._write_parallel(levels, nodes[len(levels) :], place)
            case For(accumulating=False) as level:
                self.loops.write([level], place, [], lambda inside, _: self.write(nodes[1:], inside))
            case _:
                self._write_microkernel(nodes, place)
        return []

    def _write_microkernel(self, nodes: Sequence[Node], place: Place) -> None:
        prefetches = [
            node._replace(access=retyped(node.access, self.group.chunks))
            for node in nodes
            if isinstance(node, Prefetch)
        ]
        reloaded = [each for each in self.tree.compute.inputs if is_reloaded(self.tree, each, self.lanes)]
        writer = MicrokernelWriter(
            self.emit,
            self.tree.kernel,
            prefetches,
            streams(self.tree, self.group.strides, self.group.target.machine),
            self.compute,
            self.partials,
            self.loops,
            self.lanes,
            self._view,
            self.layouts,
            [retyped(each, self.group.chunks) for each in reloaded],
        )
        writer.write([node for node in nodes if isinstance(node, For)], place)

    def _write_copy(self, layout: PackedLayout, copy: Copy, place: Place) -> str:
        emit = self.emit
        if not copy.once:
            pointer = self.group.allocate(layout.bytes, place)
            layout.write_copy(pointer, place, self.loops)
            return pointer
        flag, pointer = self.group.keep(ALIGNMENT), self.group.keep(layout.bytes)

        def fill() -> list[Value]:
            producer = self.constants.get(copy.access.tensor)
            layout.write_copy(pointer, self._write_producer(producer, place) if producer else place, self.loops)
            emit.statement(f"llvm.store {emit.integer(1)}, {flag} atomic release {{alignment = 8}} : i64, !llvm.ptr")
            return []

        # Calls that run at once may both fill it, with the same values.
        filled = emit.op(f"llvm.load {flag} atomic acquire {{alignment = 8}} : !llvm.ptr -> i64")
        emit.branch(emit.all_equal([(filled, 1)]), list, fill)
        return pointer

    def _write_producer(self, member: LoopTree, place: Place) -> Place:
        """Compute a producer's tile into scratch memory, and make it stand for the producer's results."""
        assert member.site is not None
        extents = member.compute.extents
        starts: list[Integer] = [0] * len(extents)
        ends: list[Integer] = list(extents)
        for loop, host_loop, divisor in member.site.binding:
            starts[loop], ends[loop] = (self.emit.divide(at[host_loop], divisor) for at in (place.starts, place.ends))
        writer = _TreeWriter(self.group, member)
        own = Place(tuple(starts), tuple(ends), (1,) * len(extents), {}, thread=place.thread)
        place = writer.with_tiles_of(writer.compute.outputs, own, place)
        with self.emit.scope():
            writer.write_all(replace(own, buffers=place.buffers))
        return place

    def _write_parallel(self, levels: Sequence[For], rest: Sequence[Node], place: Place) -> None:
        emit = self.emit
        trips = [level.trips for level in levels]
        tiles = math.prod(trips)
        threads = min(self.group.target.threads, tiles)

        def body(number: Integer, _: list[Value]) -> list[Value]:
            inside = replace(place, thread=thread)
            for level, divisor in zip(levels, row_major_strides(trips), strict=True):
                start = emit.scale(emit.divide(number, divisor, level.trips), level.step)
                inside = self.loops.tile_at(level, inside, start)
            return self.write(rest, inside)

        with emit.threads(threads) as thread:
            first, end = (emit.divide(emit.scale(emit.add(thread, next_), tiles), threads) for next_ in (0, 1))
            self.loops.loop(first, end, 1, [], body)

    def _view(self, access: Access, place: Place, tile: RegisterTile) -> View | Value:
        if access in place.packed:
            return self.layouts[access].view(place.packed[access], place, tile)
        buffer = place.buffers[access.tensor]
        return buffer if isinstance(buffer, Value) else View.of(self.emit, tile, buffer, access)
