"""Cutting a large program into blocks whose ops may share tiles, and putting their schedules together again."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from mlir_rl.errors import ProgramError, ScheduleError
from mlir_rl.ir.excerpts import excerpt
from mlir_rl.ir.operation import Operation
from mlir_rl.ir.program import Program
from mlir_rl.machine import Machine
from mlir_rl.schedule.actions.fuse_tile import FuseTile
from mlir_rl.schedule.actions.stop import Stop
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Stage, Transformation

_MOST_NESTS_IN_BLOCK = 8
_CACHED_SHARE = 0.5
"""Of the last cache. Weights that take more come from memory on every call."""
_MOST_OPS_TUNED_WHOLE = 16
_MOST_HEAVY_OPS_TUNED_WHOLE = 2


@dataclass(frozen=True, eq=False)
class Block:
    program: Program
    places: list[dict[str, str]] = field(default_factory=list)
    """For each time that it occurs, the tag that each of its nests has in the whole program."""


def is_large(program: Program) -> bool:
    operations = program.operations.values()
    return len(operations) > _MOST_OPS_TUNED_WHOLE or sum(map(_is_heavy, operations)) > _MOST_HEAVY_OPS_TUNED_WHOLE


def cut(structure: Plan, machine: Machine) -> list[Block]:
    """The distinct blocks, each as a program of its own, with the fusions and layouts of `structure`."""
    state, blocks = structure.state, dict[str, Block]()
    cold = sum(each.bytes for each in state.program.signature.weights) > _CACHED_SHARE * machine.caches[2]
    for nests in _groups(state):
        text, tags = excerpt([nest.compute for nest in nests], state.program.constants, cold)
        with suppress(ProgramError):  # such as on a type that NumPy lacks; those ops run as they are
            if text not in blocks:
                name = f"{state.program.origin}: the block of {nests[-1].tag}"
                blocks[text] = Block(Program.from_text(text, name=name))
            blocks[text].places.append(dict(zip(tags, (nest.tag for nest in nests), strict=True)))
    return list(blocks.values())


def assemble(structure: Plan, schedules: Mapping[Block, Schedule]) -> Plan:
    """Each op takes its structure and then its block's steps. One that fits the block but not the whole is left out."""
    steps: dict[str, list[Transformation]] = defaultdict(list)
    for tag, step in structure.schedule.steps:
        steps[tag].append(step)
    counts = {tag: len(own) for tag, own in steps.items()}
    for block, schedule in schedules.items():
        for tags in block.places:
            for tag, step in _renamed(schedule, tags).steps:
                steps[tag].append(step)
    plan, waiting = Plan.of(structure.state.program), list[Transformation]()
    while not plan.state.done:
        tag = plan.state.nest.tag
        own, count = steps.get(tag, []), counts.get(tag, 0)
        while count < len(own) and own[count].stage == Stage.STRUCTURE:
            count += 1
        # A producer can join a tile only once its readers there have been fused, as they were in the block.
        retried, waiting = (waiting, []) if plan.state.nest.confined else ([], waiting)
        for step in (*own[:count], *retried, *own[count:]):
            try:
                plan = plan.at(tag).then(step)
            except ScheduleError:
                waiting += [step] * isinstance(step, FuseTile)
        if not plan.state.done and plan.state.nest.tag == tag:
            plan = plan.then(Stop())
    return plan


def _renamed(schedule: Schedule, tags: Mapping[str, str]) -> Schedule:
    return Schedule.parse(re.sub("operation_[0-9]+", lambda match: tags[match[0]], str(schedule)))


def _groups(state: State) -> list[list[Nest]]:
    """From last to first, a nest joins its readers if they are all in one group."""
    group_of: dict[str, list[Nest]] = {}
    groups: list[list[Nest]] = []
    for nest in reversed(state.producers_first(list(state.nests.values()))):
        readers = state.readers_of(nest) if state.program.operations[nest.source].on_tensors else None
        homes = {id(group_of[tag]): group_of[tag] for tag in readers or ()}
        if len(homes) == 1 and _joins(state, nest, group := homes.popitem()[1]):
            group.append(nest)
        else:
            groups.append(group := [nest])
        group_of[nest.tag] = group
    return [group[::-1] for group in reversed(groups)]


def _joins(state: State, nest: Nest, group: Sequence[Nest]) -> bool:
    """A block is one heavy nest, or light ones, or attention: two products of activations, and light nests between."""
    operations = state.program.operations
    own, last = operations[nest.source], operations[group[0].source]
    if len(group) >= _MOST_NESTS_IN_BLOCK or nest.helper or group[0].helper or own.block != last.block:
        return False
    if not last.on_tensors or not all(each.is_plain for each in nest.compute.outputs):
        return False
    heavy = [each for each in (*group, nest) if _is_heavy_nest(state, each)]
    if not heavy:
        return True
    has_weights = any(each.tensor in state.program.constants for member in heavy for each in member.compute.inputs)
    is_between = heavy[0] is group[0] and heavy[1:] in ([], [nest]) and (len(group) > 1 or len(heavy) == 1)
    return is_between and not has_weights


def _is_heavy_nest(state: State, nest: Nest) -> bool:
    members = (state.program.operations.get(tag) for tag in (nest.source, *nest.fused))
    return bool(nest.compute.updates) and any(each and _is_heavy(each) for each in members)


def _is_heavy(operation: Operation) -> bool:
    return operation.family not in ("elementwise", "reduction")
