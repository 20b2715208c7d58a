"""A schedule and its text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from typing import TYPE_CHECKING

from mlir_rl.errors import ScheduleError
from mlir_rl.schedule.actions import ACTIONS, CUSTOM
from mlir_rl.schedule.equivalence import equivalent
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Transformation, require

if TYPE_CHECKING:
    from mlir_rl.ir.program import Program

GRAMMAR_VERSION = 1
MAX_TEXT_LENGTH = 10_000_000

_VERSION = re.compile(r"\s*v([0-9]{1,9})\b")
_GAP = re.compile(r"[\s;,]*")
_TAG = re.compile(r"(operation_[0-9]{1,9}(?:\.[a-z]+)*)\s*:")
_CALL = re.compile(r"([a-z][a-z0-9_]*)(?:\s*\(([^()]*)\))?")

Step = tuple[str, Transformation]


@dataclass(frozen=True)
class Schedule:
    """An immutable list of transformations on tagged ops. `str` gives the text that `parse` reads."""

    steps: tuple[Step, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Schedule:
        steps = []
        for tag, transformation in scan(text):
            if tag is None:
                raise ScheduleError(f"schedule: name the op first, as in 'operation_0: {transformation}'")
            steps.append((tag, transformation))
        return cls(tuple(sorted(steps, key=lambda step: _visiting_order(step[0]))))

    def __str__(self) -> str:
        words, current = [f"v{GRAMMAR_VERSION}"], None
        for tag, transformation in self.steps:
            if tag != current:
                words[-1] += ";"
                words.append(f"{tag}:")
                current = tag
            words.append(str(transformation))
        return " ".join(words)


def scan(text: str) -> Iterator[tuple[str | None, Transformation]]:
    """Each transformation in `text`, with the tag that came last before it."""
    if len(text) > MAX_TEXT_LENGTH:
        raise ScheduleError(f"schedule: longer than the limit of {MAX_TEXT_LENGTH} characters")
    text = text.lower().replace("\ufeff", " ")
    position, tag = 0, None
    if version := _VERSION.match(text):
        if int(version[1]) != GRAMMAR_VERSION:
            raise ScheduleError(f"schedule: it is in grammar v{version[1]}, and this release reads v{GRAMMAR_VERSION}")
        position = version.end()
    while (gap := _GAP.match(text, position)) and (position := gap.end()) < len(text):
        if match := _TAG.match(text, position):
            tag = match[1]
        elif (match := _CALL.match(text, position)) and (kind := ACTIONS.get(match[1]) or CUSTOM.get(match[1])):
            arguments = [argument.strip() for argument in match[2].split(",")] if (match[2] or "").strip() else []
            try:
                transformation = (kind if arguments else CUSTOM.get(match[1], kind)).parse(arguments)
            except ScheduleError as error:
                raise ScheduleError(f"schedule, character {position + 1}: {match[1]}: {error}") from None
            yield tag, transformation
        else:
            raise ScheduleError(
                f"schedule, character {position + 1}: cannot read {text[position : position + 24]!r}; "
                f"expected 'operation_N:' or one of {', '.join(ACTIONS)}"
            )
        position = match.end()


@lru_cache(maxsize=4096)
def canonical_order(step: Transformation) -> tuple[str, list[int]]:
    """Among neighbours that commute. Later ops come first, since fusing one can bring its own producer within reach."""
    return step.name, [-int(number) for number in re.findall("[0-9]+", str(step))]


def _visiting_order(tag: str) -> tuple[int, int]:
    base, *helpers = tag.split(".")
    return -int(base.removeprefix("operation_")), len(helpers)


@dataclass(frozen=True, eq=False)
class Plan:
    """A state together with the canonical schedule that leads to it."""

    state: State
    earlier: Schedule = Schedule()
    latest: tuple[Step, ...] = ()
    """The steps after `earlier`. They are held apart so that a step does not copy those of a whole network."""
    history: tuple[State, ...] = ()
    """The state before each of the current op's steps, from which another order of them can be tried."""

    @classmethod
    def of(cls, program: Program, schedule: Schedule | None = None) -> Plan:
        plan = cls(State.start(program))
        for tag, transformation in schedule.steps if schedule else ():
            plan = plan.at(tag).then(transformation)
        return plan

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.earlier.steps + self.latest) if self.latest else self.earlier

    def at(self, tag: str) -> Plan:
        """Leave ops as they are until `tag` is the current one."""
        state = self.state
        if tag not in state.nests or tag not in state.pending[::-1]:
            raise ScheduleError(f"{state.program.origin}: cannot schedule {tag}: {self._absence(tag)}")
        while state.nest.tag != tag:
            state = state.advanced()
        return self if state is self.state else Plan(state, self.schedule)

    def then(self, transformation: Transformation) -> Plan:
        state = self.state
        if state.done:
            raise ScheduleError(f"{state.program.origin}: {transformation}: every op has been scheduled")
        tag = state.nest.tag
        if (parts := transformation.parts(state)) is not None:
            return reduce(lambda plan, part: plan.at(tag).then(part), parts, self)
        try:
            canonical = transformation.canonical(state)
            if canonical is None:
                return self
            after = _applied(state, canonical)
        except ScheduleError as error:
            raise ScheduleError(f"{state.program.origin}: {tag}: {transformation}: {error}") from None
        if after.nests is state.nests:
            return Plan(after, self.schedule)
        return self._reordered(canonical, after) or self._recorded(canonical, after)

    def _recorded(self, step: Transformation, after: State) -> Plan:
        tag = self.state.nest.tag
        history = (*self.history, self.state) if not after.done and after.nest.tag == tag else ()
        return Plan(after, self.earlier, (*self.latest, (tag, step)), history)

    def _reordered(self, new: Transformation, after: State) -> Plan | None:
        """With `new` sorted in among its like; None if it goes last anyway, or if the order matters here."""
        steps, count = self.latest, 0
        while new.commutes_within and count < len(self.history):
            if steps[-1 - count][1].commutes_within != new.commutes_within:
                break
            count += 1
        if not count:
            return None
        played = [step for _, step in steps[len(steps) - count :]]
        run = [old for old in played if not (new.overrides_itself and old.name == new.name)]
        run += [] if new.cancels(self.state) else [new]
        run.sort(key=canonical_order)
        if run == [*played, new]:
            return None
        plan = Plan(self.history[-count], self.earlier, steps[:-count], self.history[:-count])
        try:
            for step in run:
                if step.canonical(plan.state) != step:
                    return None
                plan = plan._recorded(step, _applied(plan.state, step))
        except ScheduleError:
            return None
        return replace(plan, state=after) if equivalent(plan.state, after) else None

    def _absence(self, tag: str) -> str:
        operations = self.state.program.operations
        if tag in self.state.nests:
            return "it is finished (vectorize and stop end an op, and ops are visited last to first)"
        if tag not in operations:
            return f"there is no such op; the last is {next(reversed(list(operations)))}"
        return operations[tag].obstacle or "it was fused away, or nothing uses its result"


def _applied(state: State, canonical: Transformation) -> State:
    require(canonical.refusal(state))
    return canonical.apply(state)
