"""The innermost code of a nest: one register tile, with its reduction loops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

from mlir_rl.compiler.body import Body, combine, fold
from mlir_rl.compiler.cells import Cell, RegisterTile, power_of_two_above
from mlir_rl.compiler.emitter import Emitter, Value
from mlir_rl.compiler.memory import View
from mlir_rl.compiler.packing import PackedLayout
from mlir_rl.compiler.place import LoopWriter, Place
from mlir_rl.compiler.streams import Stream
from mlir_rl.compiler.summation import is_blocked, sum_in_blocks
from mlir_rl.ir.compute import Compute, neutral
from mlir_rl.ir.expr import Access, Apply, Expr
from mlir_rl.schedule.tree import For, Microkernel, Prefetch

Viewer = Callable[[Access, Place, RegisterTile], View | Value]


@dataclass(frozen=True)
class MicrokernelWriter:
    emit: Emitter
    kernel: Microkernel
    prefetches: Sequence[Prefetch]
    streams: Sequence[Stream]
    compute: Compute
    partials: tuple[Access, ...]
    loops: LoopWriter
    lanes: int
    view: Viewer
    layouts: Mapping[Access, PackedLayout]
    reloaded: Sequence[Access]

    def write(self, reductions: Sequence[For], place: Place) -> None:
        """`reductions` are the innermost levels. Any other reduction level passes partial results through memory."""
        emit, compute = self.emit, self.compute
        reduced = [loop for loop in self.kernel.order if compute.loops[loop].reduction]
        cells = self._tile(place).cells([loop for loop in self.kernel.order if loop not in reduced])
        first = emit.all_equal([(place.starts[loop], 0) for loop in reduced])
        last = emit.all_equal([(place.ends[loop], compute.extents[loop]) for loop in reduced])

        def evaluate(roots: tuple[Expr, ...]) -> list[Value]:
            body = self._body(place, {})
            return [value for cell in cells for value in body.evaluate(roots, cell)]

        def begin() -> list[Value]:
            return emit.branch(first, lambda: evaluate(compute.starts), lambda: evaluate(self.partials))

        with emit.scope():
            if not reduced:
                self._prefetch(place)
            if self.kernel.vector_loop in reduced:
                carried = self._reduce_across_lanes(reductions, place, cells, begin)
            else:
                carried = self._reduce(reductions, place, cells, begin) if reduced else []
            per_cell = _split(carried, len(cells))

            def finish() -> list[Value]:
                body = self._body(place, {})
                results = [body.evaluate(compute.results, *pair) for pair in zip(cells, per_cell, strict=True)]
                return self._store(compute.outputs, place, cells, results)

            has_epilogue = compute.results != compute.carried
            emit.branch(
                last if has_epilogue else True, finish, lambda: self._store(self.partials, place, cells, per_cell)
            )

    def _tile(self, place: Place) -> RegisterTile:
        sizes, loop, _ = self.kernel
        return RegisterTile(place.starts, place.sizes, loop, self.lanes, 0 if loop is None else sizes[loop])

    def _prefetch(self, place: Place) -> None:
        for access, along, distance, reuses in self.prefetches:
            if reuses:
                self.layouts[access].prefetch_next_panel(place.packed[access], place, reuses)
                continue
            later = place.ahead(self.emit, along, distance)
            view = self.view(access, later, self._tile(later))
            assert isinstance(view, View)
            view.prefetch(view.tile.cells(sorted(access.loops)))
        for stream in self.streams:
            view = self.view(stream.access, place, self._tile(place))
            assert isinstance(view, View)
            stream.prefetch(view)

    def _body(self, place: Place, views: dict[Access, View | Value]) -> Body:
        """`views` gains each operand when it is first loaded."""
        tile = self._tile(place)

        def load(access: Access, cell: Cell) -> Value:
            if access not in views:
                views[access] = self.view(access, place, tile)
            view = views[access]
            return view if isinstance(view, Value) else view.load(cell)

        return Body(self.emit, tile, load)

    def _store(
        self, outputs: Sequence[Access], place: Place, cells: Sequence[Cell], values: Sequence[Sequence[Value]]
    ) -> list[Value]:
        for number, output in enumerate(outputs):
            view = self.view(output, place, self._tile(place))
            assert isinstance(view, View)
            view.store({cell: each[number] for cell, each in zip(cells, values, strict=True)})
        return []

    def _reduce(
        self, levels: Sequence[For], place: Place, cells: list[Cell], begin: Callable[[], list[Value]]
    ) -> list[Value]:
        # The operands along the tile's shorter side stay in registers, and those along the longer pass through one.
        order, loop = list(enumerate(cells)), self.kernel.vector_loop
        if loop is not None and len({cell.offsets[loop] for cell in cells}) ** 2 > len(cells):
            order.sort(key=lambda pair: pair[1].offsets[loop])

        def update(place: Place, carried: list[Value]) -> list[Value]:
            self._prefetch(place)
            views: dict[Access, View | Value] = {}
            body, accumulators = self._body(place, views), _split(carried, len(cells))
            for step in self._tile(place).cells([level.loop for level in levels]):
                for access in self.reloaded:
                    if isinstance(view := views.get(access), View):
                        views[access] = view.disguised()
                for number, cell in order:
                    moved = cell._replace(offsets=tuple(map(sum, zip(cell.offsets, step.offsets, strict=True))))
                    accumulators[number] = body.evaluate(self.compute.updates, moved, accumulators[number])
            return [value for each in accumulators for value in each]

        if loop is None or not is_blocked(self.compute, levels):
            return self.loops.write(levels, place, begin(), update)
        zeros = [zero for cell in cells for zero in self._neutrals(cell.width)]
        sums = sum_in_blocks(self.loops, levels, place, zeros, update, self._combined)
        return self._combined(begin(), sums)

    def _neutrals(self, width: int) -> list[Value]:
        scalars = (Value(self.emit.constant(neutral(each).attribute), each.type) for each in self._combiners)
        return [self.emit.broadcast(value, width) for value in scalars]

    def _combined(self, some: list[Value], others: list[Value]) -> list[Value]:
        return [combine(self.emit, combiner, pair) for combiner, *pair in zip(cycle(self._combiners), some, others)]

    @property
    def _combiners(self) -> tuple[Apply, ...]:
        assert self.compute.combiners is not None
        return self.compute.combiners

    def _reduce_across_lanes(
        self, levels: Sequence[For], place: Place, cells: list[Cell], begin: Callable[[], list[Value]]
    ) -> list[Value]:
        """Keep vectors of partial results for each cell, and combine their lanes at the end."""
        emit, compute, loop = self.emit, self.compute, self.kernel.vector_loop
        assert loop is not None
        size = self.kernel.sizes[loop]
        width = min(self.lanes, power_of_two_above(size))
        vectors = -(-size // width)

        def update(place: Place, carried: list[Value]) -> list[Value]:
            self._prefetch(place)
            body, partials = self._body(place, {}), _split(carried, len(cells) * vectors)
            for number, cell in enumerate(cells):
                for step in self._tile(place).cells([level.loop for level in levels], cell, width):
                    slot = number * vectors + step.offsets[loop] // width
                    new = body.evaluate(compute.updates, step, partials[slot])
                    partials[slot] = [self._masked(step, *pair) for pair in zip(new, partials[slot], strict=True)]
            return [value for each in partials for value in each]

        empty = self._neutrals(width) * (len(cells) * vectors)
        totals = []
        partials = _split(self.loops.write(levels, place, empty, update), len(cells))
        for starts, own in zip(_split(begin(), len(cells)), partials, strict=True):
            for slot, combiner in enumerate(self._combiners):
                totals.append(combine(emit, combiner, [starts[slot], fold(emit, combiner, own[slot :: len(starts)])]))
        return totals

    def _masked(self, cell: Cell, new: Value, old: Value) -> Value:
        if cell.lanes == cell.width:
            return new
        mask = self.emit.mask(cell.lanes, cell.width)
        name = self.emit.op(f"arith.select {mask.name}, {new.name}, {old.name} : {mask.type}, {new.type}")
        return new._replace(name=name)


def _split(values: list[Value], parts: int) -> list[list[Value]]:
    size = len(values) // parts
    return [values[part * size : (part + 1) * size] for part in range(parts)]
