"""Drawing schedules, and making small changes to them. All of it goes through the transformations' own decisions."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from random import Random
from typing import Protocol

from mlir_rl.cost.estimate import estimated_cycles
from mlir_rl.errors import ScheduleError
from mlir_rl.ir.program import Program
from mlir_rl.machine import Machine, Target
from mlir_rl.schedule.actions.fuse import Fuse
from mlir_rl.schedule.actions.fuse_tile import FuseTile
from mlir_rl.schedule.actions.stop import Stop
from mlir_rl.schedule.actions.vectorize import Vectorize
from mlir_rl.schedule.actions.winograd import Winograd
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.schedule import Plan, Step
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import WHOLE, Choice, Menu, Stage, Transformation

TransformationKind = type[Transformation]
_Chooser = Callable[[Choice], int]
_FINISHES_TRIED = 4
_SAMPLES = 24
STEP_PENALTY = 1.004
"""Of two schedules that look as fast, the shorter wins."""


class Guide(Protocol):
    """What has been learned from other programs."""

    @property
    def fingerprint(self) -> str:
        """Equal for guides that have learned the same."""

    def on(self, machine: Machine) -> "Guide": ...

    def cycles(self, state: State, threads: int) -> float: ...

    def likeliest(self, root: Plan, threads: int) -> Plan: ...

    def samples(self, root: Plan, threads: int, count: int, seed: int) -> list[Plan]: ...


class Space:
    def __init__(self, program: Program, menu: Menu, seed: int, machine: Machine, guide: Guide | None = None) -> None:
        self.menu, self.random, self.target = menu, Random(seed), Target(machine, menu.threads)
        self.guide = guide and guide.on(machine)
        self.root = Plan.of(program)
        self._openers = [action for action in menu.actions if action not in (Stop, Vectorize)]

    @cached_property
    def likeliest(self) -> list[Plan]:
        """The guide's likeliest schedule, if there is a guide."""
        return [self.guide.likeliest(self.root, self.menu.threads)] if self.guide else []

    @cached_property
    def samples(self) -> list[Plan]:
        """The guide's, which a first guess and the search after it share."""
        guide = self.guide
        return guide.samples(self.root, self.menu.threads, _SAMPLES, self.random.getrandbits(32)) if guide else []

    def allows(self, plan: Plan) -> bool:
        """The cache and the policy do not know which transformations the user has turned off."""
        return Winograd in self.menu.actions or not any(isinstance(step, Winograd) for _, step in plan.schedule.steps)

    def estimate(self, plan: Plan) -> float:
        state, threads = plan.state, self.menu.threads
        cycles = self.guide.cycles(state, threads) if self.guide else estimated_cycles(state, self.target)
        return cycles * STEP_PENALTY ** len(plan.schedule.steps)

    def uniform(self) -> Plan:
        """A random masked episode."""
        return Cursor(self.root, self.menu).finish_randomly(self.random)

    def reachable(self, plan: Plan) -> list[Plan]:
        """The nearest plan that an episode can end in, if there is one. Search can choose sizes that it cannot."""
        try:
            return [Cursor(self.root, self.menu).approach(plan)]
        except ScheduleError:
            return []

    def extended(self, plan: Plan) -> Plan:
        """With one more transformation on the current op."""
        for action in self.random.sample(self.menu.actions, len(self.menu.actions)):
            if longer := self._decided(plan, action, self._fresh(plan, action)):
                return longer
        return plan

    def finished(self, plan: Plan) -> Plan:
        """With a register tile for each op that is still to be visited."""
        while not plan.state.done:
            plan = self._vectorized(plan)
        return plan

    def fused(self) -> Plan:
        """With most producers fused, which is where good schedules tend to start."""
        plan = self.root
        while not plan.state.done:
            plan = self._vectorized(self._repeated(plan, Fuse, chance=0.85))
        return plan

    def mutated(self, parent: Plan) -> Plan:
        """With a transformation changed, added or removed. Later ones are mended where they no longer fit."""
        steps, roll = parent.schedule.steps, self.random.random()
        position = self.random.randrange(len(steps)) if steps else 0
        if steps and roll < 0.1:
            return self.replayed(self.root, (*steps[:position], *steps[position + 1 :]))
        if steps and roll < 0.55:
            tag, old = steps[position]
            plan = self.prefix(steps[:position], tag)
            changed = self._decided(plan, type(old), self._changing(plan, old, parent))
            return self.replayed(changed or plan, steps[position + 1 :])
        return self._with_more(parent)

    def crossed(self, first: Plan, second: Plan) -> Plan:
        """The start of one schedule, then the rest of the other from the same kind of transformation on."""
        steps, others = first.schedule.steps, second.schedule.steps
        if not others:
            return first
        cut = self.random.randrange(len(others))
        kinds = [(tag, transformation.name) for tag, transformation in steps]
        kind = (others[cut][0], others[cut][1].name)
        kept = kinds.index(kind) if kind in kinds else self.random.randint(0, len(steps))
        return self.replayed(self.root, (*steps[:kept], *others[cut:]))

    def _with_more(self, parent: Plan) -> Plan:
        steps, nests = parent.schedule.steps, parent.state.nests
        if not nests:
            return parent
        tag = self.random.choice(list(nests))
        own = [number for number, (other, _) in enumerate(steps) if other == tag]
        if not own:
            visited = [*self.root.state.pending[::-1]]
            later = set(visited[visited.index(source) + 1 :]) if (source := nests[tag].source) in visited else set()
            own = [next((n for n, (other, _) in enumerate(steps) if nests[other].source in later), len(steps))]
        position = self.random.choice(own)
        try:
            plan = self.prefix(steps[:position], tag)
        except ScheduleError:
            return parent
        before = plan.state.nest.compute
        for _ in range(self.random.choice((1, 1, 2, 3))):
            for action in self.random.sample(self._openers, len(self._openers)):
                if longer := self._decided(plan, action, self._fresh(plan, action, parent)):
                    plan = longer
                    break
        rest, tiles_all = steps[position:], self.random.random() < 0.4
        if tiles_all:
            plan = self._repeated(plan, FuseTile)
        if plan.state.nest.compute.loops != before.loops and self.random.random() < 0.7:
            rest = tuple(step for step in rest if step[0] != tag or isinstance(step[1], Fuse))
        return self.replayed(plan, rest, tiles_all)

    def prefix(self, steps: Sequence[Step], tag: str) -> Plan:
        plan = self.root
        for step_tag, transformation in steps:
            plan = plan.at(step_tag).then(transformation)
        return plan.at(tag)

    def replayed(self, plan: Plan, steps: Sequence[Step], tiles_all: bool = False) -> Plan:
        """Each op that is passed without a register tile gets one.

        With `tiles_all`, an op inside a tile brings its producers in too. A chain only pays once all of it is in.
        """
        for tag, transformation in steps:
            if tag not in plan.state.nests or tag not in plan.state.pending:
                continue
            while plan.state.nest.tag != tag:
                plan = self._vectorized(plan)
            if tiles_all and plan.state.nest.confined and not isinstance(transformation, Fuse):
                plan = self._repeated(plan, FuseTile)
            try:
                plan = plan.then(transformation)
            except ScheduleError:
                with suppress(ScheduleError):
                    plan = self._decided(plan, type(transformation), self._following(plan, transformation)) or plan
        return self.finished(plan)

    def _repeated(self, plan: Plan, action: TransformationKind, chance: float = 1) -> Plan:
        while action in self.menu.actions and self.random.random() < chance:
            if not (longer := self._decided(plan, action, self._fresh(plan, action))):
                break
            plan = longer
        return plan

    def _vectorized(self, plan: Plan) -> Plan:
        tries = range(_FINISHES_TRIED if Vectorize in self.menu.actions else 0)
        found = [each for _ in tries if (each := self._decided(plan, Vectorize, self._fresh(plan, Vectorize)))]
        return min(found, key=self.estimate) if found else plan.then(Stop())

    def _decided(self, plan: Plan, action: TransformationKind, choose: _Chooser) -> Plan | None:
        if action.refusal(plan.state) or not action.offered(plan.state, self.menu):
            return None
        decisions = action.decide(plan.state, self.menu)
        try:
            choice = next(decisions)
            while True:
                choice = decisions.send(choose(choice))
        except StopIteration as finished:
            return plan.then(finished.value)

    def _fresh(self, plan: Plan, action: TransformationKind, parent: Plan | None = None) -> _Chooser:
        """Mostly leaves loops alone, and prefers tiles that the parent's register tile divides."""
        in_registers = action.stage == Stage.REGISTERS
        nest, neutral = plan.state.nest, 1 if in_registers else WHOLE
        final = parent and parent.state.nests.get(nest.tag)
        registers = final.registers if final and final.compute is nest.compute and not in_registers else None

        def choose(choice: Choice) -> int:
            options = choice.options
            if choice.loop is not None and neutral in options and self.random.random() < 0.55:
                return neutral
            if choice.loop is not None and registers and self.random.random() < 0.85:
                options = tuple(size for size in options if size % registers[choice.loop] == 0) or options
            return self.random.choice(options)

        return choose

    def _following(self, plan: Plan, old: Transformation) -> _Chooser:
        """Answers as `old` would, or as nearly as the options allow."""

        def choose(choice: Choice) -> int:
            wanted = old.answer(choice, plan.state)
            if wanted is not None and wanted in choice.options:
                return wanted
            if wanted is None or choice.loop is None:
                return self.random.choice(choice.options)
            whole = plan.state.nest.tile[choice.loop]
            return min(choice.options, key=lambda size: abs(math.log((size or whole) / (wanted or whole))))

        return choose

    def _changing(self, plan: Plan, old: Transformation, parent: Plan) -> _Chooser:
        follow, fresh = self._following(plan, old), self._fresh(plan, type(old), parent)
        chance, has_new_loop = 1 / (len(old.arguments()) + 1), False

        def choose(choice: Choice) -> int:
            nonlocal has_new_loop
            same = follow(choice)
            if has_new_loop and choice.loop is not None:
                return fresh(choice)
            if self.random.random() > chance * (0.5 if choice.kind == "loop" else 1):
                return same
            if choice.loop is None or self.random.random() < 0.5:
                option = self.random.choice(choice.options) if choice.loop is None else fresh(choice)
                has_new_loop = choice.kind == "loop" and option != same
                return option
            ordered = sorted(choice.options, key=lambda size: size or math.inf)
            place = ordered.index(same) + self.random.choice((-2, -1, -1, 1, 1, 2))
            return ordered[min(max(place, 0), len(ordered) - 1)]

        return choose


def structure_key(plan: Plan) -> Hashable:
    """Equal for schedules that differ only in sizes and loop order."""
    return frozenset(
        (
            nest.tag,
            nest.compute.extents,
            frozenset(nest.fused),
            nest.vector_loop,
            frozenset(packing.access for packing in nest.packings),
            nest.confined,
            bool(nest.bands) and nest.bands[0].parallel,
        )
        for nest in plan.state.nests.values()
    )
