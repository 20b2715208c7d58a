"""Cutting a large program into blocks whose ops may fuse, and putting their schedules together again."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from mlir_rl.errors import ProgramError, ScheduleError
from mlir_rl.ir.excerpts import excerpts
from mlir_rl.ir.operation import Operation
from mlir_rl.ir.program import Program
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.schedule.state import State

_MOST_OPS_IN_BLOCK = 12
_MOST_OPS_TUNED_WHOLE = 16
_MOST_HEAVY_OPS_TUNED_WHOLE = 2


@dataclass(frozen=True, eq=False)
class Block:
    program: Program
    places: list[list[str]] = field(default_factory=list)
    """For each time that it occurs, the tags of its ops in the whole program."""


def is_large(program: Program) -> bool:
    operations = program.operations.values()
    return len(operations) > _MOST_OPS_TUNED_WHOLE or sum(map(_is_heavy, operations)) > _MOST_HEAVY_OPS_TUNED_WHOLE


def cut(program: Program) -> list[Block]:
    """The distinct blocks, each as a program of its own."""
    groups = _groups(State.start(program))
    blocks: dict[str, Block] = {}
    for tags, text in zip(groups, excerpts(program, groups), strict=True):
        with suppress(ProgramError):  # such as on a type that NumPy lacks; those ops run as they are
            if text not in blocks:
                blocks[text] = Block(Program.from_text(text, name=f"{program.origin}: the block of {tags[-1]}"))
            blocks[text].places.append(tags)
    return list(blocks.values())


def assemble(program: Program, schedules: Mapping[Block, Schedule]) -> Plan:
    """A step that fits a block but not the whole, such as a second one on a fill that blocks share, is left out."""
    texts = [_renamed(schedule, tags) for block, schedule in schedules.items() for tags in block.places]
    plan = Plan.of(program)
    for tag, transformation in Schedule.parse(" ".join(texts)).steps:
        with suppress(ScheduleError):
            plan = plan.at(tag).then(transformation)
    return plan


def _renamed(schedule: Schedule, tags: Sequence[str]) -> str:
    text = " ".join(f"{tag}: {transformation}" for tag, transformation in schedule.steps)
    return re.sub("operation_([0-9]+)", lambda match: tags[int(match[1])], text)


def _groups(state: State) -> list[list[str]]:
    """From last to first, an op joins its readers if they are all in one group. A fill joins each reader's group."""
    operations = state.program.operations
    group_of: dict[str, int] = {}
    groups: list[list[Operation]] = []
    for tag, nest in reversed(list(state.nests.items())):
        operation, readers = operations[tag], state.readers_of(nest) if operations[tag].on_tensors else None
        near = [operations[reader] for reader in readers or ()]
        homes = {group_of[reader.tag] for reader in near} if all(r.block == operation.block for r in near) else set()
        is_fill = not nest.compute.reads and not operation.flops
        if not is_fill and (len(homes) != 1 or not _joins(operation, near, groups[min(homes)])):
            homes = set()
        if not homes:
            homes = {len(groups)}
            groups.append([])
        group_of[tag] = min(homes)
        for home in homes:
            groups[home].append(operation)
    return [[operation.tag for operation in reversed(group)] for group in reversed(groups)]


def _joins(operation: Operation, readers: Iterable[Operation], group: Sequence[Operation]) -> bool:
    """A block is one heavy op, with what only moves data into it and its elementwise epilogue; or light ops alone."""
    if len(group) >= _MOST_OPS_IN_BLOCK:
        return False
    if _is_heavy(operation):
        return all(member.family == "elementwise" for member in group)
    if any(map(_is_heavy, readers)):
        return not operation.flops
    return operation.family == "elementwise" or not any(map(_is_heavy, group))


def _is_heavy(operation: Operation) -> bool:
    return operation.family not in ("elementwise", "reduction")
