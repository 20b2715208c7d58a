"""A StableHLO module as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from mlir_rl.errors import ProgramError
from mlir_rl.importers.isolation import call_isolated, require_extra

COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "collective_permute", "collective_broadcast")


@dataclass(frozen=True)
class Collective:
    name: str
    replica_groups: list[list[int]]
    """For `collective_permute`, its pairs of source and target."""
    comm_bytes: int
    """The size of its results, on one device."""


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    input_types: tuple[str, ...]
    output_types: tuple[str, ...]
    operands: tuple[str, ...]
    """The values that it or its regions read, named like `arg0` and `v3`."""
    results: tuple[str, ...]
    callee: str | None = None
    collective: Collective | None = None
    body: tuple[Operation, ...] = ()
    """The ops in a loop, a branch or a sharded region. A reduction's scalar body is left out."""

    def walk(self) -> Iterator[Operation]:
        yield self
        for inner in self.body:
            yield from inner.walk()

    @property
    def communicates(self) -> bool:
        return any(op.collective for op in self.walk())


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    input_types: tuple[str, ...]
    output_types: tuple[str, ...]
    operations: tuple[Operation, ...]
    """Without the return."""
    returned: tuple[str, ...]

    @property
    def callees(self) -> tuple[str, ...]:
        return callees_of(self.operations)


def callees_of(operations: Iterable[Operation]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(op.callee for outer in operations for op in outer.walk() if op.callee))


def callees_first(functions: Mapping[str, Function], origin: str) -> list[Function]:
    try:
        order = list(TopologicalSorter({name: function.callees for name, function in functions.items()}).static_order())
    except CycleError as error:
        raise ProgramError(f"{origin}: @{error.args[1][0]} calls itself, and recursion is not supported") from None
    return [functions[name] for name in order if name in functions]


def count(operations: Iterable[Operation], expansions: Mapping[str, Counter[str]], by_types: bool) -> Counter[str]:
    """A call to one of `expansions` counts as what that holds."""
    counts: Counter[str] = Counter()
    for op in (op for outer in operations for op in outer.walk()):
        if op.name == "func.call" and op.callee and op.callee in expansions:
            counts.update(expansions[op.callee])
        else:
            counts[f"{op.name}({', '.join(op.input_types)})" if by_types else op.name] += 1
    return counts


def expansions_of(functions: Mapping[str, Function], origin: str, by_types: bool) -> dict[str, Counter[str]]:
    expansions: dict[str, Counter[str]] = {}
    for function in callees_first(functions, origin):
        expansions[function.name] = count(function.operations, expansions, by_types)
    return expansions


def ask_jaxlib(request: str, origin: str, text: str, *arguments: object) -> Any:
    """Call a function of `service.py`."""
    require_extra("stablehlo")
    if not isinstance(text, str):
        raise ProgramError(f"{origin}: expected StableHLO as text, as from .as_text(), not a {type(text).__name__}")
    return call_isolated(
        f"mlir_rl.importers.stablehlo.service:{request}", origin, text.removeprefix("\ufeff"), *arguments
    )
