"""`linalg.generic`: which of its loops may run at once, and where its results go."""

from collections.abc import Sequence

import numpy as np

from mlir_rl.reference.attributes import IndexMap
from mlir_rl.reference.frame import Frame, Rule, UndecidedError
from mlir_rl.reference.interval import Interval
from mlir_rl.reference.nodes import Node
from mlir_rl.reference.reductions import Work, method_for
from mlir_rl.reference.tensors import allocation_of
from mlir_rl.reference.tiles import Formula, Tile, cut, read, write


def _generic(frame: Frame, op: Node, *operands: Interval) -> list[Interval]:
    maps: list[IndexMap] = op.attributes["indexing_maps"]
    extents = {
        loop: size
        for index_map, operand in zip(maps, operands, strict=True)
        for loop, size in zip(index_map.plain_loops, operand.value.shape, strict=True)
    }
    whole = [range(extents[loop]) for loop in range(maps[0].loop_count)]
    slots = range(len(operands))[op.groups()[1]]
    if not all(whole):
        return [operands[slot] for slot in slots] if op.results else []
    if op.writes_memory and frame.active is not None and not frame.active.all():
        raise UndecidedError
    outer_positions, results = frame.positions, dict[int, Interval]()
    in_order = _depends_on_order(frame, op, operands)
    for group in [list(slots)] if in_order or not op.results else _independent_groups(op, slots):
        results |= _compute(frame, op, operands, group, whole, in_order)
    frame.positions = outer_positions
    frame.forget(list(op.blocks[0].defined))
    return [results[slot] for slot in slots] if op.results else []


def _compute(
    frame: Frame, op: Node, operands: Sequence[Interval], slots: list[int], whole: Tile, in_order: bool
) -> dict[int, Interval]:
    maps: list[IndexMap] = op.attributes["indexing_maps"]
    loops = [loop for loop, each in enumerate(whole) if len(each) > 1]
    kept = [loop for loop in loops if all(loop in maps[slot].plain_loops for slot in slots)]
    reduced = [loop for loop in loops if all(loop not in maps[slot].loops for slot in slots)]
    if in_order:
        kept, reduced = [], []
    # Two points of any other loop may write the same element, so those take turns.
    turns = [loop for loop in loops if loop not in kept and loop not in reduced]
    if turns:
        turns, reduced = [loop for loop in loops if loop not in kept], []
    method = method_for(Work(frame, op, operands, reduced), slots, whole)

    is_blank = bool(op.results) and not turns and all(_covers(maps[slot], operands[slot], kept) for slot in slots)
    targets = {slot: _target(operands[slot], is_blank) if op.results else operands[slot] for slot in slots}
    sizes = method.tile_sizes(whole, kept)
    sources: frozenset[int] = frozenset()
    for tile in cut(whole, {loop: sizes[loop] for loop in kept} | dict.fromkeys(turns, 1)):
        starts = [
            read((operands if is_blank else targets)[slot], maps[slot], tile) for slot in slots if method.needs_starts
        ]
        results = method.on(tile, starts, sizes)
        # One output's new values may be a view of another's old ones.
        for slot, result in zip(
            slots, [each.moved(np.array) for each in results] if len(slots) > 1 else results, strict=True
        ):
            write(targets[slot], maps[slot], tile, result, is_blank)
            sources |= result.sources
    return {slot: target._replace(sources=sources).tidied() for slot, target in targets.items() if op.results}


def _covers(index_map: IndexMap, output: Interval, kept: list[int]) -> bool:
    spanned = [loop for loop, size in zip(index_map.plain_loops, output.value.shape, strict=True) if size > 1]
    return len(spanned) == len(kept) and set(spanned) == set(kept)


def _target(start: Interval, is_blank: bool) -> Interval:
    return (
        Interval(np.empty(start.value.shape, start.value.dtype), np.zeros(start.value.shape))
        if is_blank
        else start.writable()
    )


def _independent_groups(op: Node, slots: range) -> list[list[int]]:
    """Each output alone, unless one needs another's running value."""
    yielded = zip(slots, op.blocks[0].terminator.operands, strict=True)
    if len(slots) > 1 and any(set(Formula(op, [value]).operands) & (set(slots) - {slot}) for slot, value in yielded):
        return [list(slots)]
    return [[slot] for slot in slots]


def _depends_on_order(frame: Frame, op: Node, operands: Sequence[Interval]) -> bool:
    """Whether one point may read what another writes, other than through an output's running value."""
    if any(node.writes_memory for node in op.blocks[0].nodes):
        return True
    if op.results:
        return False
    maps, first = op.attributes["indexing_maps"], op.groups()[1].start
    captured = [frame.values[value] for value in op.blocks[0].captured]
    for slot, output in list(enumerate(operands))[first:]:
        is_elementwise = len(maps[slot].loops) == maps[slot].loop_count and None not in maps[slot].plain_loops
        for number, other in enumerate([*operands, *captured]):
            same = number < first and op.operands[number] == op.operands[slot] and maps[number] is maps[slot]
            harmless = number == slot or (same and is_elementwise)
            if (
                not harmless
                and allocation_of(other.value) is allocation_of(output.value)
                and np.shares_memory(other.value, output.value)
            ):
                return True
    return False


RULES: dict[str, Rule] = {
    "linalg.generic": _generic,
    "linalg.index": lambda frame, node: Interval(frame.positions[node.attributes["dim"]]),
}
