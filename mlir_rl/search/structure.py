"""Rules for an op's structure: what it reads through, what it fuses, and how its operands are laid out.

A network is cut into blocks only after these, since a layout ties one block to the next.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

from mlir_rl.errors import ScheduleError
from mlir_rl.ir.compute import Compute
from mlir_rl.ir.expr import Access, Apply, Tensor
from mlir_rl.ir.fusion import reads_of
from mlir_rl.ir.program import Program
from mlir_rl.ir.views import Alias, Join
from mlir_rl.schedule.actions.fold import Fold
from mlir_rl.schedule.actions.fuse import Fuse
from mlir_rl.schedule.actions.layout import Layout
from mlir_rl.schedule.actions.stop import Stop
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Transformation

_CHEAP_OPS = 2
_LEAST_CHANNELS = 8

Channels = Mapping[Tensor, int]
"""The dimension that is best stored innermost."""


def structured(program: Program) -> Plan:
    plan, channels = Plan.of(program), channels_of(program)
    while not plan.state.done:
        plan = with_structure(plan, channels).then(Stop())
    return plan


def with_structure(plan: Plan, channels: Channels) -> Plan:
    """For the current op."""
    while longer := next(_improvements(plan), None):
        plan = longer
    for number in range(len(plan.state.nest.compute.reads)):
        access = plan.state.nest.compute.reads[number]
        if access.tensor in channels and (loops := access.indices[channels[access.tensor]].loops):
            layout = Layout(number, min(loops))
            with suppress(ScheduleError):
                plan = plan.then(layout) if _pays(layout, access.tensor, plan.state) else plan
    return plan


def _pays(layout: Layout, tensor: Tensor, state: State) -> bool:
    """A pad is a copy already. Ops that came before may have been scheduled, and keep the layout that they had."""
    if layout.copies(state):
        return isinstance(view := state.storage.views.get(tensor), Join) and view.border is not None
    return layout.rewrites(state) <= set(state.pending)


def _improvements(plan: Plan) -> Iterator[Plan]:
    """A step is passed over if it puts a division into the addresses of every iteration."""
    before = _divisions(plan.state.nest.compute)
    for step in _steps(plan.state):
        with suppress(ScheduleError):
            longer = plan.then(step)
            if _divisions(longer.state.nest.compute) <= before:
                yield longer


def _divisions(compute: Compute) -> int:
    return sum(bool(access.flat.digits) for access in compute.inputs)


def _steps(state: State) -> Iterator[Transformation]:
    """A reduction comes late, since it takes over the loops."""
    nest = state.nest
    yield from (
        Fold(n) for n, each in enumerate(nest.compute.reads) if isinstance(state.storage.views.get(each.tensor), Alias)
    )
    producers = [each for each in map(state.producer_of, nest.compute.read_tensors) if each]
    light = [each for each in producers if not each.compute.updates]
    for producer in light:
        is_private = state.readers_of(producer) == frozenset([nest.tag]) and _computes_once(nest, producer)
        if is_private or not _arithmetic(producer):
            yield Fuse(producer.tag)
    yield from (Fuse(each.tag) for each in light if _is_cheap_to_repeat(state, each))
    reductions = (each for each in producers if each.compute.updates)
    yield from (Fuse(each.tag) for each in sorted(reductions, key=lambda each: -each.compute.iterations))


def _arithmetic(nest: Nest) -> list[str]:
    return [node.name for node in nest.compute.nodes if isinstance(node, Apply)]


def _computes_once(consumer: Nest, producer: Nest) -> bool:
    compute = consumer.compute
    results = math.prod(loop.extent for loop in compute.loops if not loop.reduction)
    counts = (compute.iterations if each in compute.inputs else results for each in reads_of(compute, producer.compute))
    return sum(counts) <= producer.compute.iterations


def _is_cheap_to_repeat(state: State, producer: Nest) -> bool:
    """As when a mean is subtracted: each reader then loads the one large input, which is stored in any case."""
    readers, ops = state.readers_of(producer), _arithmetic(producer)
    if not readers or len(ops) > _CHEAP_OPS or any(name.startswith(("math.", "arith.div")) for name in ops):
        return False
    large = [
        each.tensor for each in producer.compute.reads if math.prod(each.tensor.shape) >= producer.compute.iterations
    ]
    is_stored = len(large) == 1 and len(state.readers[large[0]]) > 1
    return is_stored and all(_computes_once(state.nests[tag], producer) for tag in readers)


def channels_of(program: Program) -> Channels:
    """Windows run best across channels. What follows from their results keeps those last, so that nothing copies."""
    channels: dict[Tensor, int] = {}

    def note(access: Access, loop: int) -> None:
        if dims := [dim for dim, index in enumerate(access.indices) if index.loop == loop]:
            channels[access.tensor] = dims[0]

    def known(tensor: Tensor) -> int | None:
        if tensor not in channels and isinstance(view := program.views.get(tensor), Join):
            channels.update((tensor, channels[each]) for each in view.sources if known(each) is not None)
        return channels.get(tensor)

    for operation in (each for each in program.operations.values() if each.compute):
        assert operation.compute is not None
        compute, output = operation.compute, operation.compute.outputs[0]
        if image := _image(operation.compute, operation.operation_name):
            own, made = _channel_loops(compute, image)
            note(image, own)
            if compute.extents[made] >= _LEAST_CHANNELS:
                note(output, made)
            continue
        for access in compute.inputs:
            if (dim := known(access.tensor)) is not None and (loop := access.indices[dim].loop) is not None:
                note(output, loop)
                break
    # A pad or a concatenation decides for its sources, since their first reader is the one to lay them all out.
    for tensor, view in program.views.items():
        if isinstance(view, Join) and tensor in channels:
            channels |= dict.fromkeys(view.sources, channels[tensor])
    return channels


def _image(compute: Compute, name: str) -> Access | None:
    """The input that a window slides over. A window of one element shows in the op's name alone."""
    if not compute.updates:
        return None
    windowed = (each for each in compute.inputs if any(len(index.strides) > 1 for index in each.indices))
    image = next(windowed, compute.inputs[0] if "conv" in name and compute.inputs else None)
    return image if image and any(index.loop is not None for index in image.indices[1:]) else None


def _channel_loops(compute: Compute, image: Access) -> tuple[int, int]:
    """Those of the image and of the output."""
    plain = [index.loop for index in image.indices[1:] if index.loop is not None]
    filters = compute.outputs[0].loops - image.loops
    reduced = [loop for loop in plain if compute.loops[loop].reduction]
    own = max(reduced or plain, key=compute.extents.__getitem__)
    return own, max(filters, key=compute.extents.__getitem__, default=own)
