"""Whole schedules built by rule, one for each structure that is worth a try. The estimate picks their sizes.

Search starts from these beside the policy's, and so reaches structures that pay only once every op in them is tuned.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce

from mlir_rl.errors import ScheduleError
from mlir_rl.machine import Target
from mlir_rl.schedule.actions.flatten import Flatten
from mlir_rl.schedule.actions.fuse_tile import FuseTile
from mlir_rl.schedule.actions.layout import Layout
from mlir_rl.schedule.actions.parallelize import Parallelize
from mlir_rl.schedule.actions.stop import Stop
from mlir_rl.schedule.actions.tile import Tile
from mlir_rl.schedule.actions.winograd import Winograd
from mlir_rl.schedule.cook_toom import POINTS
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.state import State
from mlir_rl.search.space import Space
from mlir_rl.search.structure import channels_of, with_structure
from mlir_rl.search.tilings import (
    Steps,
    finishing_touches,
    loops_around,
    register_tiles,
    streamed_matrix,
    streaming_loops,
)

_ROWS_IN_A_TILE = (24, 48, 192)
"""Most register tiles divide these."""
_Loops = Callable[[State, Steps, Target], Iterator[Steps]]


def sketches(space: Space, few: bool = False) -> list[Plan]:
    """`few` leaves out those that seldom win, for an answer that should come at once."""
    if (root := space.root.state).done:
        return []
    sketcher = _Sketcher(space, few)
    plans = [sketcher.finished(plan, loops_around) for plan in sketcher.openings()]
    if any(streamed_matrix(root, nest, space.target) for nest in root.nests.values()):
        plans.append(sketcher.finished(space.root, streaming_loops))
    return plans


class _Sketcher:
    def __init__(self, space: Space, few: bool) -> None:
        self._space, self._few, self._channels = space, few, channels_of(space.root.state.program)

    def openings(self) -> Iterator[Plan]:
        """The last op's structure, alone and with all that it reads computed tile by tile."""
        plain, tiling = self._structured(self._space.root), Parallelize if self._space.menu.threads > 1 else Tile
        tiles = [] if Winograd.refusal(plain.state) else list(POINTS)[: -1 if self._few else None]
        for plan in (plain, *self._legal(plain, ([*_channels_last(plain.state), Winograd(each)] for each in tiles))):
            sizes = dict.fromkeys(_rows(plan.state, count) for count in _ROWS_IN_A_TILE[self._few :])
            options = ([tiling(each)] for each in sizes)
            pairs = [(tiled, self._tile_fused(tiled)) for tiled in self._legal(plan, options)]
            yield from (plan, *(fused for tiled, fused in pairs if fused is not tiled and tiled.state.nest.bands))

    def finished(self, plan: Plan, loops: _Loops) -> Plan:
        while not plan.state.done:
            plan = self._tile_fused(self._structured(plan))
            plan = next(self._legal(plan, [[Flatten()]]), plan)
            # The register tile first, inside the plainest loops, and then the loops around it.
            target, state = self._space.target, plan.state
            tiles = {(*next(loops(state, tile, target)), *tile): tile for tile in register_tiles(state, target)}
            if (first := self._best(plan, tiles)) is None:
                plan = plan.then(Stop())
                continue
            options = ((*around, *tiles[first]) for around in loops(state, tiles[first], target))
            steps = self._best(plan, options) or first
            for touch in finishing_touches(state, steps):
                steps = self._best(plan, [steps, (*steps[:-1], touch, steps[-1])]) or steps
            plan = reduce(Plan.then, steps, plan)
        return plan

    def _best(self, plan: Plan, options: Iterable[Steps]) -> Steps | None:
        legal = {steps: each for steps in dict.fromkeys(options) for each in self._legal(plan, [steps])}
        if len(legal) < 2:
            return next(iter(legal), None)
        return min(legal, key=lambda steps: self._space.estimate(legal[steps]))

    def _structured(self, plan: Plan) -> Plan:
        longer = with_structure(plan, self._channels) if plan.state.nest.untouched else plan
        added = longer.schedule.steps[len(plan.schedule.steps) :]
        return longer if all(type(step) in self._space.menu.actions for _, step in added) else plan

    def _tile_fused(self, plan: Plan) -> Plan:
        state = plan.state
        producers = filter(None, map(state.producer_of, state.nest.compute.read_tensors))
        # A transformed filter serves every tile.
        options = ([FuseTile(each.tag)] for each in producers if each.helper != "filter")
        return self._tile_fused(longer) if (longer := next(self._legal(plan, options), None)) else plan

    def _legal(self, plan: Plan, options: Iterable[Sequence[object]]) -> Iterator[Plan]:
        for steps in options:
            if all(type(step) in self._space.menu.actions for step in steps):
                with suppress(ScheduleError):
                    yield reduce(Plan.then, steps, plan)  # type: ignore[arg-type]


def _channels_last(state: State) -> list[Layout]:
    """Winograd's transforms run across channels, which may take a copy."""
    nest, image = state.nest, state.nest.compute.inputs[0]
    channels = [each.loop for each in image.indices if each.loop is not None and nest.is_reduction(each.loop)]
    return [Layout(0, loop) for loop in channels[:1]]


def _rows(state: State, count: int) -> tuple[tuple[int, int], ...]:
    """The sizes of a tile with about that many rows of the output, from one matrix of a batch."""
    compute, sizes = state.nest.compute, dict[int, int]()
    for _, loop in compute.outputs[0].byte_strides[1:] or compute.outputs[0].byte_strides:
        if compute.updates and len(compute.inputs) > 1 and all(loop in each.loops for each in compute.inputs):
            sizes[loop] = 1
        else:
            sizes[loop], count = min(count, compute.extents[loop]), math.ceil(count / compute.extents[loop])
    return tuple(sorted(sizes.items()))
