"""Scheduling an op from the inside out: its structure, its register tile, then tiles that are multiples of that.

Every prefix is then a decent kernel. The schedule's text runs the other way, so each change writes it anew.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

from mlir_rl.schedule.actions.fuse_tile import FuseTile
from mlir_rl.schedule.actions.interchange import Interchange
from mlir_rl.schedule.actions.parallelize import Parallelize
from mlir_rl.schedule.actions.prefetch import Prefetch
from mlir_rl.schedule.actions.stop import Stop
from mlir_rl.schedule.actions.tile import MAX_BANDS, Tile
from mlir_rl.schedule.actions.vectorize import Vectorize
from mlir_rl.schedule.draft import Draft
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.schedule import Plan, canonical_order
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Stage, Transformation

_TILINGS = (Tile, Parallelize)
_TOO_LATE = {
    Stage.STRUCTURE: "it must come before the register tile, and before cache tiles, packing and interchange",
    Stage.REGISTERS: "the register tile must come before cache tiles, packing and interchange",
}


class Level(NamedTuple):
    """The loops that step from one tile to the next."""

    band: Tile | None
    """What makes that tile. None for the loops that step over register tiles."""
    order: tuple[int, ...]
    reordered: bool = False
    steps: tuple[Transformation, ...] = ()
    """What is done for each of the band's tiles, or without a band for the whole op."""


@dataclass(frozen=True, eq=False)
class InsideOut(Draft):
    plan: Plan
    base: Plan
    """With the op's structure decided, and nothing else."""
    levels: tuple[Level, ...] = ()
    """Innermost first. The last runs over the whole op."""
    registers: tuple[Transformation, ...] = ()
    stage: Stage = Stage.STRUCTURE
    origin: InsideOut | None = None
    """The draft of `base`, if this is a later one."""

    @classmethod
    def start(cls, plan: Plan) -> InsideOut:
        return cls(plan, plan, () if plan.state.done else (Level(None, plan.state.nest.order),))

    @cached_property
    def state(self) -> State:
        state, pending = self.plan.state, self.base.state.pending
        return state if state.pending is pending else state.visiting(pending)

    @cached_property
    def inner_tile(self) -> tuple[int, ...]:
        """The latest tile, which the next one is a multiple of."""
        band = self.levels[-1].band
        return _tile_of(band, self.base.state.nest) if band else self.state.nest.registers

    def refusal(self, action: type[Transformation]) -> str | None:
        if action.stage < self.stage:
            return _TOO_LATE[action.stage]
        if action is Vectorize and self.state.nest.vector_loop is not None:
            return "the op has its register tile already"
        if action is Prefetch and self.state.nest.vector_loop is None:
            return "it fetches for a register tile, and the op has none"
        if action not in _TILINGS:
            return action.refusal(self.view(action))
        if (band := self.levels[-1].band) and band.parallel:
            return "the tiles that run in parallel are the outermost"
        if len(self.state.nest.bands) >= MAX_BANDS:
            return f"an op has at most {MAX_BANDS} levels of tiles"
        return action.refusal(self.base.state)

    def view(self, action: type[Transformation]) -> State:
        if action in _TILINGS:
            return self._to_tile
        if action is Interchange:
            return self._to_reorder
        return self._inside_latest_tile if self.levels[-1].band else self.state

    def then(self, transformation: Transformation) -> InsideOut:
        if isinstance(transformation, Stop):
            return self.start(Plan(self.state.advanced(), self.plan.schedule))
        if transformation.stage == Stage.STRUCTURE:
            return self.start(self.base.then(transformation))
        (*levels, last), registers = self.levels, self.registers
        if transformation.stage == Stage.REGISTERS:
            # In the text, `vectorize` ends the op.
            registers = tuple(sorted((*registers, transformation), key=canonical_order))
            levels.append(last)
        elif isinstance(transformation, Interchange):
            rest = (loop for loop in last.order if loop not in transformation.order)
            levels.append(last._replace(order=(*transformation.order, *rest), reordered=True))
        elif not isinstance(transformation, Tile):
            levels.append(last._replace(steps=(*last.steps, transformation)))
        elif last.band and last.band.sizes == transformation.sizes:
            levels.append(last._replace(band=transformation))
        else:
            levels += [last, Level(transformation, last.order)]
        plan = _outside_in(self.base, levels, registers)
        return InsideOut(plan, self.base, tuple(levels), registers, transformation.stage, self.origin or self)

    def steps_to(self, goal: Plan) -> list[Transformation]:
        tag = self.state.nest.tag
        own = [step for owner, step in goal.schedule.steps if owner == tag]
        if not own:
            return [Stop()]
        nest = goal.state.nests[tag]
        inside: list[list[Transformation]] = [[]]
        for step in (step for step in own if step.stage == Stage.CACHES and not isinstance(step, Interchange)):
            inside += [[]] if isinstance(step, Tile) else []
            inside[-1].append(step)
        steps = [step for step in own if step.stage == Stage.STRUCTURE]
        steps += [step for step in own[::-1] if step.stage == Stage.REGISTERS]
        steps += [*inside[0], Interchange(tuple(_as_run(nest, nest.order)))]
        for level in range(len(nest.bands), 0, -1):
            band, *others = inside[level]
            assert isinstance(band, Tile)
            sizes = tuple(pair for pair in enumerate(nest.tile_at(level)) if pair[1] < nest.outer_tile[pair[0]])
            orders = (loop for each in nest.bands[:level][::-1] for loop, _ in each.steps)
            steps += [replace(band, sizes=sizes), Interchange(tuple(dict.fromkeys(orders))), *others]
        return [*steps, Stop()]

    @cached_property
    def _inside_latest_tile(self) -> State:
        nest, count = self.state.nest, len(self.base.state.nest.bands) + 1
        return self.state.with_nest(nest._replace(tile=self.inner_tile, bands=nest.bands[:count]))

    @cached_property
    def _to_tile(self) -> State:
        """Reductions are asked for first, since their tile decides how much of the other loops fits a cache."""
        base, last = self.base.state.nest, self.levels[-1]
        order = tuple(sorted(last.order, key=base.is_reduction)[::-1])
        inner = self.inner_tile if last.band else ()
        return self.state.with_nest(base._replace(order=order, registers=self.state.nest.registers, inner_tile=inner))

    @cached_property
    def _to_reorder(self) -> State:
        """The outermost loops, as if they were all that the nest has."""
        base, last = self.base.state.nest, self.levels[-1]
        trips = tuple(-(-span // step) for span, step in zip(base.tile, self.inner_tile, strict=True))
        lanes = None if last.band else self.state.nest.vector_loop
        order = last.order if lanes is None else tuple(sorted(last.order, key=base.is_reduction))
        done = len(base.bands) if last.reordered else None
        return self.state.with_nest(base._replace(tile=trips, order=order, vector_loop=lanes, reordered_at=done))


def _outside_in(base: Plan, levels: list[Level], registers: tuple[Transformation, ...]) -> Plan:
    plan, steps = base, levels[0].steps
    for level in reversed(levels):
        # In the order of the canonical text, which would otherwise be sorted out step by step.
        plan = reduce(Plan.then, (each for each in steps if isinstance(each, FuseTile)), plan)
        others = sorted((each for each in steps if not isinstance(each, FuseTile)), key=canonical_order)
        interchange = _interchange(plan.state.nest, level, bool(registers))
        plan = reduce(Plan.then, (*interchange, *others, *([level.band] if level.band else registers)), plan)
        steps = level.steps
    return plan


def _interchange(nest: Nest, level: Level, in_registers: bool) -> tuple[Interchange, ...]:
    """One, if the level's loops would not run in its order without it."""
    if level.order == nest.order:
        return ()
    sizes = dict(level.band.sizes) if level.band else dict.fromkeys(nest.order, 1)
    wanted, present = (
        [loop for loop in order if sizes.get(loop, nest.tile[loop]) < nest.tile[loop]]
        for order in (level.order, nest.order)
    )
    if in_registers and not level.band:
        wanted, present = (sorted(loops, key=nest.is_reduction) for loops in (wanted, present))
    return () if wanted == present else (Interchange(tuple(wanted)),)


def _tile_of(band: Tile, nest: Nest) -> tuple[int, ...]:
    sizes = dict(band.sizes)
    return tuple(sizes.get(loop, size) for loop, size in enumerate(nest.tile))


def _as_run(nest: Nest, order: tuple[int, ...]) -> list[int]:
    """A register tile keeps its accumulators in registers, so the reductions around it run innermost."""
    return sorted(order, key=nest.is_reduction) if nest.vector_loop is not None else list(order)
