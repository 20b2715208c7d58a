"""What every transformation provides: its text, its legality, the decisions that pick it, and its effect."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import IntEnum
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, Self, TypeVar

from mlir_rl.errors import ScheduleError
from mlir_rl.schedule.state import State

if TYPE_CHECKING:
    from mlir_rl.schedule.draft import Draft

WHOLE = 0
"""The size that stands for all that is left of a loop."""

Sizes = tuple[tuple[int, int], ...]
"""`(loop, size)` pairs."""


class Stage(IntEnum):
    """An agent decides about an op in this order."""

    STRUCTURE = 0
    REGISTERS = 1
    CACHES = 2


@dataclass(frozen=True)
class Menu:
    """What an agent may choose from. A schedule's text is not limited to it."""

    actions: tuple[type[Transformation], ...]
    sizes: tuple[int, ...]
    max_loops: int
    max_operands: int
    feature_version: int
    draft: type[Draft]
    threads: int = 1
    order: tuple[frozenset[str], ...] | None = None
    """Stages that each op goes through. One may be skipped, or used for one of its transformations."""

    def on(self, threads: int) -> Menu:
        return replace(self, threads=threads)

    def stage_after(self, stage: int, name: str) -> int | None:
        """The next stage, once `name` has been chosen in `stage`. None if the order rules that out."""
        if self.order is None or name == "stop":
            return stage
        return next((number + 1 for number in range(stage, len(self.order)) if name in self.order[number]), None)


class Choice(NamedTuple):
    kind: Literal["transformation", "size", "loop", "operand"]
    options: tuple[int, ...]
    """Positions in `Menu.actions`, sizes, loop numbers, or positions in `Compute.reads`."""
    loop: int | None = None
    """The loop that a size is for."""
    unit: int = 1
    """A size counts this many iterations at a time."""


Decided = TypeVar("Decided")
Decisions = Generator[Choice, int, Decided]


class Transformation(ABC):
    """Subclasses are frozen dataclasses. `decide` and `apply` share their checks, which keeps masks exact."""

    name: ClassVar[str]
    stage: ClassVar[Stage] = Stage.STRUCTURE
    commutes_within: ClassVar[str | None] = None
    """The canonical text sorts neighbours with the same value here, wherever that leads to the same nests."""
    overrides_itself: ClassVar[bool] = False
    """Whether, of two among such neighbours, only the later counts."""

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        if arguments:
            raise ScheduleError("it takes no arguments")
        return cls()

    def arguments(self) -> list[str]:
        return []

    @classmethod
    def refusal(cls, state: State) -> str | None:
        """Why no transformation of this kind is legal on the current op, if so."""
        return None

    @classmethod
    def offered(cls, state: State, menu: Menu) -> bool:
        """Whether `decide` can finish, given that there is no refusal."""
        first = next(cls.decide(state, menu), None)
        return first is None or bool(first.options)

    @classmethod
    def decide(cls, state: State, menu: Menu) -> Decisions[Self]:
        """Yield one choice at a time. If the first has an option, every path must end in a legal transformation."""
        yield from ()
        return cls()

    def answer(self, choice: Choice, state: State) -> int | None:
        """What this transformation would say to one of `decide`'s choices, with a size in iterations."""
        return None

    def parts(self, state: State) -> Sequence[Transformation] | None:
        """The transformations that a schedule records in place of this one, if it stands for others."""
        return None

    def canonical(self, state: State) -> Self | None:
        """The one spelling of this transformation here; None if it changes nothing."""
        return self

    def cancels(self, state: State) -> bool:
        """Whether this only undoes the neighbour that it overrides, so that the canonical text has neither."""
        return False

    @abstractmethod
    def apply(self, state: State) -> State:
        """Transform the current op, or raise `ScheduleError`. Called on canonical forms, after `refusal`."""

    def __str__(self) -> str:
        arguments = self.arguments()
        return f"{self.name}({', '.join(arguments)})" if arguments else self.name


def parse_number(text: str, least: int) -> int:
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]{0,12})?(e\+?[0-9]{1,2})?", text):
        value = Decimal(text)
        if value == int(value) >= least:
            return int(value)
    raise ScheduleError(f"expected a whole number of at least {least}, not {text!r}")


def parse_loop(text: str) -> int:
    if not re.fullmatch(r"d[0-9]{1,3}", text):
        raise ScheduleError(f"expected a loop such as d0, not {text!r}")
    return int(text[1:])


def parse_sizes(arguments: Sequence[str]) -> Sizes:
    pairs = [argument.partition("=") for argument in arguments]
    if not pairs or not all(equals for _, equals, _ in pairs):
        raise ScheduleError("expected sizes such as d0=32, d1=64")
    sizes = tuple((parse_loop(loop.strip()), parse_number(size.strip(), 1)) for loop, _, size in pairs)
    if len(dict(sizes)) < len(sizes):
        raise ScheduleError("a loop is named twice")
    return sizes


def parse_one_size(arguments: Sequence[str]) -> tuple[int, int]:
    if len(arguments) != 1:
        raise ScheduleError("expected one size, such as d2=4")
    return parse_sizes(arguments)[0]


def format_sizes(sizes: Sizes) -> list[str]:
    return [f"d{loop}={size}" for loop, size in sizes]


def check_loops(state: State, loops: Sequence[int]) -> None:
    count = len(state.nest.tile)
    for loop in loops:
        if loop >= count:
            raise ScheduleError(f"there is no loop d{loop}: the op has {count} loops")


def require(refusal: str | None) -> None:
    if refusal:
        raise ScheduleError(refusal)
