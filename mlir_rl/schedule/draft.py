"""The order in which an op's transformations are chosen, which need not be the order of the schedule's text."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, MutableMapping
from typing import TYPE_CHECKING, Any, Self, TypeVar
from weakref import WeakValueDictionary

from mlir_rl.errors import ScheduleError
from mlir_rl.schedule.transformation import WHOLE, Choice, Decisions, Menu, Transformation, require

if TYPE_CHECKING:
    from mlir_rl.schedule.schedule import Plan
    from mlir_rl.schedule.state import State

_Value = TypeVar("_Value")


class Draft(ABC):
    """An immutable record of what has been chosen. Episodes that choose alike share one, and what follows from it."""

    plan: Plan
    """All of it, as a schedule that can be measured."""

    @classmethod
    @abstractmethod
    def start(cls, plan: Plan) -> Self:
        """At the plan's current op."""

    @property
    @abstractmethod
    def state(self) -> State:
        """The plan's state, with the op that is being decided as its current one."""

    @abstractmethod
    def refusal(self, action: type[Transformation]) -> str | None:
        """Why no transformation of this kind can come now, if so."""

    @abstractmethod
    def view(self, action: type[Transformation]) -> State:
        """The state on which this kind of transformation makes its decisions."""

    @abstractmethod
    def then(self, transformation: Transformation) -> Self:
        """After a transformation that `decide` gave."""

    @abstractmethod
    def steps_to(self, goal: Plan) -> list[Transformation]:
        """The transformations that schedule a fresh op as `goal` does, in this draft's order."""

    def after(self, transformation: Transformation) -> Self:
        """As `then`, but the very same draft for as long as another episode holds it.

        Those that a program's first step leads to are kept, if it has no sizes, since most episodes pass through one.
        """
        is_first = len(self.state.pending) == len(self.state.nests) and not self.plan.schedule.steps
        kind = dict if is_first and "=" not in str(transformation) else WeakValueDictionary
        known: MutableMapping[Transformation, Self] = self.kept(kind.__name__, None, kind)
        if (draft := known.get(transformation)) is None:
            draft = known[transformation] = self.then(transformation)
        return draft

    def kept(self, name: str, key: object, compute: Callable[[], _Value]) -> _Value:
        """What `compute` gives. It runs only if `key` is not the one that `name` last came with."""
        memo = vars(self).setdefault("_memo", {})
        if (found := memo.get(name)) is None or found[0] != key:
            found = memo[name] = (key, compute())
        return found[1]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_memo"}

    def offers(self, action: type[Transformation], menu: Menu) -> bool:
        return not self.refusal(action) and action.offered(self.view(action), menu)

    def written(self, transformation: Transformation, menu: Menu) -> Self:
        """After a transformation that came as text. It must be one that the decisions could have led to."""
        self.options_for(transformation, menu)
        return self.then(transformation.canonical(self.view(type(transformation))) or transformation)

    def options_for(self, transformation: Transformation, menu: Menu) -> list[int]:
        """The answer to each decision of a transformation that has more than one option."""
        action = type(transformation)
        try:
            require(self.refusal(action))
            view = self.view(action)
            require(None if action.offered(view, menu) else "it is not on offer here")
            if (wanted := transformation.canonical(view)) is None:
                raise ScheduleError("it changes nothing")
            return _answers(action.decide(view, menu), wanted, view)
        except ScheduleError as error:
            raise ScheduleError(f"{self.state.nest.tag}: {transformation}: {error}") from None


def _answers(decisions: Decisions[Transformation], wanted: Transformation, view: State) -> list[int]:
    options = []
    try:
        choice = next(decisions)
        while True:
            option = _option(choice, wanted, view)
            options += [option] * (len(choice.options) > 1)
            choice = decisions.send(option)
    except StopIteration as finished:
        require(None if finished.value == wanted else f"the nearest that is on offer is {finished.value}")
    return options


def _option(choice: Choice, wanted: Transformation, view: State) -> int:
    answer, offers = _offers(choice, wanted, view)
    if answer not in offers:
        subject = f"the {choice.kind}s" if choice.loop is None else f"the sizes of d{choice.loop}"
        raise ScheduleError(f"{subject} on offer are {', '.join(map(str, sorted(offers)))}")
    return offers[answer]


def nearest_option(choice: Choice, wanted: Transformation, view: State) -> int:
    """Only sizes can be near one another. For any other choice, it is the wanted option or else the first."""
    answer, offers = _offers(choice, wanted, view)
    if answer is None or choice.loop is None:
        return answer if answer in choice.options else choice.options[0]
    return offers[min(offers, key=lambda size: abs(math.log(size / answer)))]


def _offers(choice: Choice, wanted: Transformation, view: State) -> tuple[int | None, dict[int, int]]:
    """The answer that `wanted` gives, and the option for each answer that is on offer."""
    answer = wanted.answer(choice, view)
    if choice.loop is None:
        return answer, {option: option for option in choice.options}
    whole = view.nest.tile[choice.loop]
    return whole if answer == WHOLE else answer, {option * choice.unit or whole: option for option in choice.options}
