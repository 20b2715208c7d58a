import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple, Self

from mlir_rl.errors import ScheduleError
from mlir_rl.ir.compute import Compute, Loop, neutral
from mlir_rl.ir.expr import Access, Apply, Carried, Expr, Tensor, rewrite, row_major_strides, substitute_loops
from mlir_rl.ir.index import Index, loop_index, weighted_sum
from mlir_rl.schedule.actions.flatten import TOUCHED
from mlir_rl.schedule.cook_toom import POINTS, WINDOW, along_both_axes, transforms
from mlir_rl.schedule.nest import Nest, Packing, Site
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Choice, Decisions, Menu, Transformation, parse_number, require

LEAST_CHANNELS = 8
MAX_BODY_NODES = 64
"""The epilogue is repeated for each element of a tile."""
MAX_TRANSFORMED_BYTES = 1 << 30
_FILTER_LANES = 8
_SLACK = {2: 1, 4: 2, 6: 8}
_FIRST, _SECOND = loop_index(0), loop_index(1)


class _Convolution(NamedTuple):
    image: Access
    weights: Access
    batch: tuple[int, ...]
    positions: tuple[int, ...]
    windows: tuple[int, ...]
    """For each of the two axes, the loop that goes with the one in `positions`."""
    filter: int
    channel: int


class _Steps(NamedTuple):
    filter: Compute
    image: Compute
    product: Compute
    result: Compute


@dataclass(frozen=True)
class Winograd(Transformation):
    """Compute a 3x3 convolution in square tiles, with fewer multiplications and more rounding error.

    `<tag>.image` transforms each tile of the input and `<tag>.filter` each filter, `<tag>.product` multiplies them,
    and the current op transforms the result back. Its loops are then the tiles and the filters. Constant filters are
    transformed and packed once, and are no op to schedule.
    """

    name = "winograd"
    tile: int

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        if len(arguments) != 1 or (tile := parse_number(arguments[0], 1)) not in POINTS:
            raise ScheduleError(f"expected the side of a tile: {', '.join(map(str, POINTS))}")
        return cls(tile)

    def arguments(self) -> list[str]:
        return [str(self.tile)]

    @classmethod
    def refusal(cls, state: State) -> str | None:
        nest = state.nest
        if not nest.untouched:
            return TOUCHED
        if _convolution(nest.compute) is None:
            return f"the op is no 3x3 convolution of stride 1, on f32 or f64, with {LEAST_CHANNELS} channels or more"
        if nest.site or not state.program.operations[nest.source].on_tensors:
            return "the op is part of another, or works on memrefs"
        if len(nest.compute.nodes) > MAX_BODY_NODES:
            return f"the fused body has more than {MAX_BODY_NODES} ops"
        return None

    @classmethod
    def decide(cls, state: State, menu: Menu) -> Decisions[Self]:
        tiles = (tile for tile in POINTS if tile in menu.sizes and not _size_refusal(state.nest.compute, tile))
        return cls((yield Choice("size", tuple(tiles))))

    def answer(self, choice: Choice, state: State) -> int:
        return self.tile

    def apply(self, state: State) -> State:
        nest = state.nest
        require(_size_refusal(nest.compute, self.tile))
        steps, here = _rewritten(nest.tag, nest.compute, self.tile), Site(nest.tag, 0)
        host = nest.computing(steps.result)
        image = Nest.of(nest.source, steps.image, "image").confined_to(here, host)
        filters = Nest.of(nest.source, steps.filter, "filter").confined_to(here, host)
        products = Nest.of(nest.source, steps.product, "product").confined_to(here, host)
        if not state.program.constants.issuperset(steps.filter.read_tensors):
            return state.with_helper(host, filters).with_helper(host, image).with_helper(host, products)
        lanes = (1, min(_FILTER_LANES, filters.tile[1]))
        filters = filters._replace(site=Site(products.tag, 0), once=True, registers=lanes, vector_loop=1)
        products = products._replace(packings=(Packing(steps.product.inputs[1], 0, True),))
        return state.rewired([filters]).with_helper(host, image).with_helper(host, products)


def slack_of(state: State) -> float:
    """The factor by which a check widens its tolerance; 0 if no op uses Winograd's convolution."""
    products = (nest.compute.outputs[0].tensor for nest in state.nests.values() if nest.helper == "product")
    return max((_SLACK[math.isqrt(each.shape[1]) - WINDOW + 1] for each in products), default=0)


@lru_cache(maxsize=4096)
def _convolution(compute: Compute) -> _Convolution | None:
    if len(compute.outputs) != 1 or len(compute.inputs) != 2 or not compute.combiners:
        return None
    update, *others = compute.combiners
    term = next(each for each in update.operands if not isinstance(each, Carried))
    if others or update.name != "arith.addf" or update.type not in ("f32", "f64") or not isinstance(term, Apply):
        return None
    if term.name != "arith.mulf" or set(term.operands) != set(compute.inputs):
        return None
    return _roles(compute, *compute.inputs) or _roles(compute, *compute.inputs[::-1])


def _roles(compute: Compute, image: Access, weights: Access) -> _Convolution | None:
    reduced = {loop for loop, each in enumerate(compute.loops) if each.reduction and each.extent > 1}
    kept = {loop for loop, extent in enumerate(compute.extents) if extent > 1} - reduced
    # A position and its window are interchangeable: the same step in either reaches the same element.
    steps = {loop: [index.strides.get(loop, 0) for index in image.indices] for loop in image.loops}
    plain = {loop for loop in steps if not any(loop in index.digit_loops for index in image.indices)}
    windows = sorted(loop for loop in reduced & plain if compute.extents[loop] == WINDOW)
    axes = [(at, window) for window in windows for at in sorted(kept & plain) if steps[at] == steps[window]]
    positions, windows = [at for at, _ in axes], [window for _, window in axes]
    channels, filters = reduced.difference(windows), kept - image.loops
    if not len(axes) == len(set(positions)) == len(set(windows)) == 2 or len(channels) != 1 or len(filters) != 1:
        return None
    if weights.loops != reduced | filters or compute.extents[min(channels)] < LEAST_CHANNELS:
        return None
    batch = tuple(sorted(kept - filters - set(positions)))
    return _Convolution(image, weights, batch, tuple(positions), tuple(windows), min(filters), min(channels))


def _counts(compute: Compute, conv: _Convolution, tile: int) -> list[int]:
    """How many tiles there are along each batch loop and each axis."""
    return [
        *(compute.extents[loop] for loop in conv.batch),
        *(-(-compute.extents[at] // tile) for at in conv.positions),
    ]


def _size_refusal(compute: Compute, tile: int) -> str | None:
    conv = _convolution(compute)
    assert conv is not None
    filters, channels = compute.extents[conv.filter], compute.extents[conv.channel]
    elements = math.prod(_counts(compute, conv, tile)) * (filters + channels) + filters * channels
    if elements * (tile + WINDOW - 1) ** 2 * conv.image.element_bytes > MAX_TRANSFORMED_BYTES:
        return f"the transformed tensors would take more than {MAX_TRANSFORMED_BYTES >> 30} GiB"
    return None


@lru_cache(maxsize=1024)
def _rewritten(tag: str, compute: Compute, tile: int) -> _Steps:
    conv = _convolution(compute)
    assert conv is not None and compute.combiners
    side, counts, maps, element = tile + WINDOW - 1, _counts(compute, conv, tile), transforms(tile), conv.image.type
    tiles, filters, channels = math.prod(counts), compute.extents[conv.filter], compute.extents[conv.channel]
    digits = [_FIRST.digit(*pair, (tiles,)) for pair in zip(row_major_strides(counts), counts, strict=True)]
    points = [Index((), point) for point in range(side * side)]

    def place(offsets: Sequence[int], margin: int) -> dict[int, Index]:
        """The last tile of an axis may reach past its end, and then stays on the last element."""
        loops = dict(zip(conv.batch, digits, strict=False))
        for at, offset, number, count in zip(conv.positions, offsets, digits[-2:], counts[-2:], strict=True):
            excess = max(0, (count - 1) * tile + offset - (compute.extents[at] + margin - 1))
            is_last = number.digit(count - 1, 0, (tiles,)) if count > 1 else Index((), 1)
            loops[at] = weighted_sum([(number, tile), (Index((), offset), 1), (is_last, -excess)])
        return loops

    def elementwise(extents: Sequence[int], outputs: Sequence[Access], values: Sequence[Expr]) -> Compute:
        loops = tuple(Loop(extent, False) for extent in extents)
        return Compute(loops, tuple(outputs), tuple(values)).without_unit_loops()

    def tap(row: int, column: int) -> Access:
        window = {loop: Index((), offset) for loop, offset in zip(conv.windows, (row, column), strict=True)}
        return conv.weights.substitute(window | {conv.channel: _FIRST, conv.filter: _SECOND})

    def pixel(row: int, column: int) -> Access:
        corner = dict.fromkeys(conv.windows, Index()) | {conv.channel: _SECOND}
        return conv.image.substitute(place((row, column), WINDOW - 1) | corner)

    transformed = Tensor(f"{tag}.filters", (side * side, channels, filters), element)
    taps = along_both_axes(maps.filter, [[tap(row, column) for column in range(WINDOW)] for row in range(WINDOW)])
    outputs = [Access(transformed, (point, _FIRST, _SECOND)) for point in points]
    filter_step = elementwise((channels, filters), outputs, [each for row in taps for each in row])

    images = Tensor(f"{tag}.images", (tiles, side * side, channels), element)
    pixels = along_both_axes(maps.image, [[pixel(row, column) for column in range(side)] for row in range(side)])
    outputs = [Access(images, (_FIRST, point, _SECOND)) for point in points]
    image_step = elementwise((tiles, channels), outputs, [each for row in pixels for each in row])

    sums, (p, t, k, c) = Tensor(f"{tag}.products", (tiles, side * side, filters), element), map(loop_index, range(4))
    total, term = (
        Carried(0, element),
        Apply("arith.mulf", (Access(images, (t, p, c)), Access(transformed, (p, c, k))), element),
    )
    loops = (Loop(side * side, False), Loop(tiles, False), Loop(filters, False), Loop(channels, True))
    update = Apply("arith.addf", (total, term), element)
    product_step = Compute(loops, (Access(sums, (t, p, k)),), (total,), (neutral(update),), (update,))

    read = [Access(sums, (_FIRST, point, _SECOND)) for point in points]
    values = along_both_axes(maps.result, [read[start : start + side] for start in range(0, len(read), side)])
    outputs, results = [], list[Expr]()
    # Backwards, so that the last element is written after those that stand in for the ones past it.
    for row, column in product(*(reversed(range(min(tile, compute.extents[at]))) for at in conv.positions)):
        loops_at = place((row, column), 0) | {conv.filter: _SECOND}
        start, result = substitute_loops((*compute.starts, *compute.results), loops_at)
        whole = Apply("arith.addf", (values[row][column], start), element)
        results += rewrite([result], lambda node, whole=whole: whole if node == total else node)  # type: ignore[misc]
        outputs.append(compute.outputs[0].substitute(loops_at))
    result_step = elementwise((tiles, filters), outputs, results)
    return _Steps(filter_step, image_step, product_step.without_unit_loops(), result_step)
