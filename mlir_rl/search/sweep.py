"""Other register tiles for a schedule that ran fast.

Where memory is the limit, a tile's shape sets how many rows stream at once. No estimate knows what a CPU likes there,
and mutations take many measurements to find out.
"""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import reduce

from mlir_rl.errors import ScheduleError
from mlir_rl.schedule.actions.tile import Tile
from mlir_rl.schedule.actions.unroll import Unroll
from mlir_rl.schedule.actions.vectorize import Vectorize
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.transformation import Transformation
from mlir_rl.search.space import Space
from mlir_rl.search.tilings import Steps, register_tiles


def with_other_register_tiles(space: Space, plan: Plan) -> list[Plan]:
    """For its heaviest op: one for each width and each loop that the rows may run along, the most promising first."""
    vectorized = [nest for nest in plan.state.nests.values() if nest.vector_loop is not None]
    if not vectorized:
        return []
    nest = max(vectorized, key=lambda each: each.compute.iterations * each.compute.hot_cost)
    by_shape: dict[Hashable, list[Plan]] = {}
    for other in _retiled(space, plan, nest):
        new = other.state.nests[nest.tag]
        rows = frozenset(loop for loop, size in enumerate(new.registers) if size > 1 and not new.is_reduction(loop))
        by_shape.setdefault((new.vector_loop, new.registers[new.vector_loop or 0], rows), []).append(other)
    return sorted((min(plans, key=space.estimate) for plans in by_shape.values()), key=space.estimate)


def _retiled(space: Space, plan: Plan, nest: Nest) -> Iterator[Plan]:
    steps = plan.schedule.steps
    own = [number for number, (tag, _) in enumerate(steps) if tag == nest.tag]
    start = next(number for number in own if type(steps[number][1]) in (Tile, Unroll, Vectorize))
    before, loops = space.prefix(steps[:start], nest.tag), [step for _, step in steps[start : own[-1]]]
    if sum(map(nest.is_reduction, range(len(nest.registers)))) > 1:  # a window's unrolling is part of its tile
        loops = [step for step in loops if not isinstance(step, Unroll)]
    for tile in register_tiles(before.state, space.target, along_any_loop=True):
        if not all(type(step) in space.menu.actions for step in tile):
            continue
        with suppress(ScheduleError):
            retiled = reduce(Plan.then, (*(_rounded(step, tile) for step in loops), *tile), before)
            yield space.replayed(retiled, steps[own[-1] + 1 :])


def _rounded(step: Transformation, tile: Steps) -> Transformation:
    """A cache tile holds a whole number of register tiles."""
    if type(step) is not Tile:
        return step
    units = {loop: size for each in tile if isinstance(each, Vectorize) for loop, size in each.sizes}
    sizes = ((loop, size, units.get(loop, 1)) for loop, size in step.sizes)
    return Tile(tuple((loop, unit * max(1, round(size / unit))) for loop, size, unit in sizes))
