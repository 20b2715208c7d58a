from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

from mlir_rl.errors import ScheduleError
from mlir_rl.ir.compute import MAX_LOOPS, Compute, Loop
from mlir_rl.ir.expr import Access, Expr, Tensor
from mlir_rl.ir.index import loop_index
from mlir_rl.ir.views import Join
from mlir_rl.schedule.actions.flatten import TOUCHED
from mlir_rl.schedule.actions.fold import operand_at
from mlir_rl.schedule.nest import Nest, Site
from mlir_rl.schedule.state import State
from mlir_rl.schedule.storage import Border, Embedding, Shape, borders_around
from mlir_rl.schedule.transformation import (
    WHOLE,
    Choice,
    Decisions,
    Menu,
    Transformation,
    check_loops,
    parse_loop,
    parse_number,
    parse_one_size,
    require,
)

BLOCKS = (4, 8, 16, 32, 64)
MAX_COPIED_BYTES = 1 << 30


class _Order(NamedTuple):
    """Dimension `dim` goes last: all of it, or blocks of it."""

    dim: int
    block: int

    def shape(self, sizes: Shape) -> Shape:
        before, size, after = sizes[: self.dim], sizes[self.dim], sizes[self.dim + 1 :]
        return (*before, size // self.block, *after, self.block) if self.block else (*before, *after, size)

    def offsets(self, corner: Shape) -> Shape:
        return (*self.shape(corner)[:-1], 0) if self.block else self.shape(corner)

    def tensor(self, old: Tensor, prefix: str = "") -> Tensor:
        return Tensor(f"{prefix}{old.name}'", self.shape(old.shape), old.element)

    def access(self, old: Access, prefix: str, extents: Shape) -> Access:
        tensor = self.tensor(old.tensor, prefix)
        before, index, after = old.indices[: self.dim], old.indices[self.dim], old.indices[self.dim + 1 :]
        if not self.block:
            return Access(tensor, (*before, *after, index))
        return Access(
            tensor, (*before, index.digit(self.block, 0, extents), *after, index.digit(1, self.block, extents))
        )


@lru_cache(maxsize=4096)
def _rewritten(old: Compute, order: _Order, tensors: frozenset[Tensor], prefix: str = "") -> Compute:
    def moved(access: Access) -> Access:
        return order.access(access, prefix, old.extents) if access.tensor in tensors else access

    def change(node: Expr) -> Expr:
        return moved(node) if isinstance(node, Access) else node

    return replace(old.rewritten(change), outputs=tuple(map(moved, old.outputs)))


@lru_cache(maxsize=4096)
def _copy(source: Tensor, order: _Order, prefix: str) -> Compute:
    element = Access(source, tuple(map(loop_index, range(len(source.shape))))).simplified(source.shape)
    loops = tuple(Loop(size, False) for size in source.shape)
    return Compute(loops, (order.access(element, prefix, source.shape),), (element,))


Family = dict[Tensor, Shape]
"""Tensors that can share a buffer, each with its place in the first one."""


@dataclass(frozen=True)
class Layout(Transformation):
    """Store an operand with the dimension that a loop indexes innermost, whole or in blocks.

    Its producer writes it that way, straight into any pad or concatenation of it, and its other readers follow. Where
    that cannot be, a new op, `<tag>.copy`, makes a copy for this op alone.
    """

    name = "layout"
    operand: int
    loop: int
    block: int = WHOLE

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        if len(arguments) != 2:
            raise ScheduleError("expected the number of an operand and a loop, such as 0, d4, or 0, d4=16 for blocks")
        place = parse_one_size(arguments[1:]) if "=" in arguments[1] else (parse_loop(arguments[1]),)
        return cls(parse_number(arguments[0], 0), *place)

    def arguments(self) -> list[str]:
        return [str(self.operand), f"d{self.loop}={self.block}" if self.block else f"d{self.loop}"]

    @classmethod
    def refusal(cls, state: State) -> str | None:
        return None if state.nest.untouched else TOUCHED

    @classmethod
    def offered(cls, state: State, menu: Menu) -> bool:
        return next(_operands(state, menu), None) is not None

    @classmethod
    def decide(cls, state: State, menu: Menu) -> Decisions[Self]:
        operand = yield Choice("operand", tuple(_operands(state, menu)))
        access = state.nest.compute.reads[operand]
        loop = yield Choice("loop", tuple(_loops(state, access)))
        blocks = (size for size in menu.sizes if size in BLOCKS and not _block_refusal(state, access, loop, size))
        return cls(operand, loop, (yield Choice("size", (WHOLE, *blocks), loop)))

    def answer(self, choice: Choice, state: State) -> int:
        return {"operand": self.operand, "loop": self.loop}.get(choice.kind, self.block)

    def canonical(self, state: State) -> Self | None:
        check_loops(state, [self.loop])
        access, reads = operand_at(state.nest, self.operand), state.nest.compute.reads
        if (dim := _dims(access).get(self.loop)) is None:
            raise ScheduleError(f"d{self.loop} must index exactly one dimension of {access}")
        loop = min(loop for loop, other in _dims(access).items() if other == dim)
        block = self.block if self.block < access.tensor.shape[dim] else WHOLE
        first = next(each for each in reads if each.tensor == access.tensor)
        if first != access:
            raise ScheduleError(f"name that tensor by its first operand, {reads.index(first)}")
        return type(self)(self.operand, loop, block) if _changes(state, access.tensor, dim) else None

    def copies(self, state: State) -> bool:
        return not _family(state, operand_at(state.nest, self.operand).tensor)

    def rewrites(self, state: State) -> set[str]:
        """The tags of the ops whose reads change with it."""
        family = _family(state, operand_at(state.nest, self.operand).tensor)
        return {tag for tensor in family for tag in state.readers.get(tensor, ())}

    def apply(self, state: State) -> State:
        access = operand_at(state.nest, self.operand)
        require(_block_refusal(state, access, self.loop, self.block) if self.block else None)
        order = _Order(_dims(access)[self.loop], self.block)
        if family := _family(state, access.tensor):
            return _in_place(state, family, order)
        require(_copy_refusal(state, access.tensor))
        return _copied(state, access.tensor, order)


def _operands(state: State, menu: Menu) -> Iterator[int]:
    seen = set()
    for position, access in enumerate(state.nest.compute.reads[: menu.max_operands]):
        tensor = access.tensor
        is_open = tensor not in seen and _loops(state, access)
        if is_open and (not _copy_refusal(state, tensor) or _family(state, tensor)):
            yield position
        seen.add(tensor)


@lru_cache(maxsize=4096)
def _dims(access: Access) -> dict[int, int]:
    """The dimension of each loop that indexes only one."""
    pairs = [(loop, dim) for dim, index in enumerate(access.indices) for loop in index.loops]
    loops = [loop for loop, _ in pairs]
    return {loop: dim for loop, dim in sorted(pairs) if loops.count(loop) == 1 and access.tensor.shape[dim] > 1}


def _loops(state: State, access: Access) -> list[int]:
    firsts = {dim: loop for loop, dim in reversed(_dims(access).items())}
    return sorted(loop for dim, loop in firsts.items() if _changes(state, access.tensor, dim))


def _changes(state: State, tensor: Tensor, dim: int) -> bool:
    """A dimension that is innermost already may still be named, to save the copy that a pad or concatenation makes."""
    if max(tensor.shape[dim + 1 :], default=1) > 1:
        return True
    if isinstance(view := state.storage.views.get(tensor), Join) and view.border:
        return True
    return len(_family(state, tensor)) > 1


def _block_refusal(state: State, access: Access, loop: int, block: int) -> str | None:
    dim, tensor = _dims(access)[loop], access.tensor
    if access.indices[dim].loop != loop or not block < state.nest.tile[loop] == tensor.shape[dim]:
        return f"d{loop} must run over a whole dimension of more than {block} elements"
    members = _family(state, tensor) or _padded(state, tensor)
    if block < 2 or any(each.shape[dim] % block or corner[dim] % block for each, corner in members.items()):
        return f"blocks of {block} do not divide that dimension"
    return None


def _family(state: State, tensor: Tensor) -> Family:
    """The tensor, with the pads and concatenations around and inside it. Empty if any of them must stay as it is."""
    program, storage = state.program, state.storage
    while len(views := storage.views_of(tensor, program)) == 1 and isinstance(storage.views[views[0]], Join):
        tensor = views[0]
    family, pending = dict[Tensor, Shape](), [(tensor, (0,) * len(tensor.shape), 0)]
    while pending:
        tensor, corner, viewers = pending.pop()
        readers = (state.nests[tag] for tag in state.readers.get(tensor, ()))
        is_free = tensor not in program.pinned and tensor not in storage.embedded and tensor not in family
        if (
            not is_free
            or len(storage.views_of(tensor, program)) > viewers
            or not all(each.untouched for each in readers)
        ):
            return {}
        family[tensor] = corner
        if isinstance(view := storage.views.get(tensor), Join):
            corners = (tuple(map(sum, zip(corner, offsets, strict=True))) for offsets in view.offsets)
            pending += ((source, inner, 1) for source, inner in zip(view.sources, corners, strict=True))
            continue
        producer = state.nests.get(state.producers.get(tensor, ""))
        if not producer or producer.helper or producer.site or not producer.untouched or tensor in program.constants:
            return {}
    return family


def _in_place(state: State, family: Family, order: _Order) -> State:
    storage, tensors = state.storage, {each: order.tensor(each) for each in family}
    made = {each: state.producers[each] for each in family if each not in storage.views}
    tags = {*made.values(), *(tag for each in family for tag in state.readers.get(each, ()))}
    nests = [
        nest._replace(compute=_rewritten(nest.compute, order, frozenset(family)))
        for nest in map(state.nests.__getitem__, tags)
    ]
    embedded = _embeddings(state, family, order, tensors, next(iter(made)))
    views = {each: view for each, view in storage.views.items() if each not in family}
    storage = storage._replace(escaping=storage.escaping.union(embedded), views=views)
    return replace(
        state.rewired(nests),
        producers=state.producers | {tensors[each]: tag for each, tag in made.items()},
        storage=storage._replace(embedded={**storage.embedded, **embedded}),
    )


def _embeddings(
    state: State, family: Family, order: _Order, tensors: dict[Tensor, Tensor], bordered: Tensor
) -> dict[Tensor, Embedding]:
    """The producer of `bordered` writes all the borders."""
    whole, *parts = family
    borders = []
    for tensor, corner in family.items():
        if isinstance(view := state.storage.views.get(tensor), Join) and view.border and view.sources[0] in family:
            inner, outer = (order.shape(each.shape) for each in (view.sources[0], tensor))
            for offsets, shape, value in borders_around(order.offsets(view.offsets[0]), inner, outer, view.border):
                moved = tuple(map(sum, zip(offsets, order.offsets(corner), strict=True)))
                borders.append(Border(moved, shape, value))
    return {
        tensors[part]: Embedding(tensors[whole], order.offsets(family[part]), tuple(borders) * (part == bordered))
        for part in parts
    }


def _padded(state: State, tensor: Tensor) -> Family:
    """What a copy holds: the tensor, and inside it the source if it is a pad."""
    family = {tensor: (0,) * len(tensor.shape)}
    if isinstance(view := state.storage.views.get(tensor), Join) and view.border:
        family[view.sources[0]] = view.offsets[0]
    return family


def _copy_refusal(state: State, tensor: Tensor) -> str | None:
    nest = state.nest
    if nest.site or nest.helped or not state.program.operations[nest.source].on_tensors:
        return "it takes a copy, which only an op on tensors can make, once, outside other ops, before img2col or split"
    if len(tensor.shape) > MAX_LOOPS or tensor.bytes > MAX_COPIED_BYTES:
        return f"the copy would take more than {MAX_LOOPS} loops or {MAX_COPIED_BYTES >> 30} GiB"
    return None


def _copied(state: State, tensor: Tensor, order: _Order) -> State:
    nest, family, prefix = state.nest, _padded(state, tensor), f"{state.nest.tag}."
    tensors, source = {each: order.tensor(each, prefix) for each in family}, list(family)[-1]
    helper = Nest.of(nest.source, _copy(source, order, prefix), "copy").confined_to(Site(nest.tag, 0), nest)
    embedded, storage = _embeddings(state, family, order, tensors, source), state.storage
    storage = storage._replace(escaping=storage.escaping.union(embedded), embedded={**storage.embedded, **embedded})
    reading = nest._replace(compute=_rewritten(nest.compute, order, frozenset([tensor]), prefix))
    return replace(state.with_helper(reading, helper), storage=storage).without_unread(tensor)
