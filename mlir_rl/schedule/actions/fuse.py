from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from mlir_rl.errors import ScheduleError
from mlir_rl.ir.fusion import inlined, loop_map, reads_of, with_epilogue
from mlir_rl.schedule.actions.flatten import TOUCHED
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Choice, Decisions, Menu, Transformation, require

MAX_FUSED_NODES = 512


@dataclass(frozen=True)
class Fuse(Transformation):
    """Compute a producer inside the body, with no buffer between.

    An elementwise producer is evaluated where it is read; a fill becomes the accumulators' starting value. A
    reduction takes over the loops, and the current op becomes its epilogue.
    """

    name = "fuse"
    commutes_within = "fuse"
    producer: str

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        if len(arguments) != 1:
            raise ScheduleError("expected one producer, such as operation_0")
        return cls(arguments[0])

    def arguments(self) -> list[str]:
        return [self.producer]

    @classmethod
    def refusal(cls, state: State) -> str | None:
        return None if state.nest.untouched else TOUCHED

    @classmethod
    def producer_refusal(cls, state: State, producer: Nest) -> str | None:
        nest = state.nest
        if producer.confined:
            return f"{producer.tag} is already computed tile by tile"
        if producer.helper == "copy":
            return f"that would undo the layout that {producer.tag} makes"
        reads = len(reads_of(nest.compute, producer.compute))
        if len(nest.compute.nodes) + reads * len(producer.compute.nodes) > MAX_FUSED_NODES:
            return f"the fused body would have more than {MAX_FUSED_NODES} ops"
        if not producer.compute.updates:
            is_plain = all(output.is_plain for output in producer.compute.outputs)
            return None if is_plain else f"{producer.tag} writes blocks or several elements at a time"
        if nest.compute.updates:
            return "both ops are reductions"
        if state.readers_of(producer) != frozenset([nest.tag]):
            return f"{producer.tag} is a reduction that other ops use too"
        loops = loop_map(nest.compute, producer.compute, nest.folded)
        if loops is None or any(loops[loop].loop is None for loop in nest.bound_loops):
            return f"the op does not read each element of {producer.tag} exactly once"
        return None

    @classmethod
    def decide(cls, state: State, menu: Menu) -> Decisions[Self]:
        offers: dict[str, int] = {}
        for position, access in enumerate(state.nest.compute.reads[: menu.max_operands]):
            producer = state.producer_of(access.tensor)
            if producer and len(producer.tile) <= menu.max_loops and not cls.producer_refusal(state, producer):
                offers.setdefault(producer.tag, position)
        chosen = yield Choice("operand", tuple(offers.values()))
        return cls(next(tag for tag, position in offers.items() if position == chosen))

    def answer(self, choice: Choice, state: State) -> int | None:
        producers = (
            (position, state.producer_of(state.nest.compute.reads[position].tensor)) for position in choice.options
        )
        return next((position for position, nest in producers if nest and nest.tag == self.producer), None)

    def find_producer(self, state: State) -> Nest:
        found = (state.producer_of(tensor) for tensor in state.nest.compute.read_tensors)
        producers = {producer.tag: producer for producer in found if producer}
        if self.producer not in producers:
            raise ScheduleError(f"the producers within reach are: {', '.join(producers) or 'none'}")
        require(self.producer_refusal(state, producers[self.producer]))
        return producers[self.producer]

    def apply(self, state: State) -> State:
        nest, producer = state.nest, self.find_producer(state)
        if producer.compute.updates:
            fused = _as_epilogue(state, producer)
        else:
            fused = nest.computing(inlined(nest.compute, producer.compute))
        unused = state.readers_of(producer) == frozenset([nest.tag])
        return state.rewired([fused._replace(fused=(*nest.fused, producer.tag))], [producer.tag] if unused else [])


def _as_epilogue(state: State, producer: Nest) -> Nest:
    nest = state.nest
    fused = Nest.of(nest.source, with_epilogue(nest.compute, producer.compute), nest.helper)
    fused = fused._replace(folded=nest.folded, helped=nest.helped)
    if nest.site is None:
        return fused
    loops = loop_map(nest.compute, producer.compute, nest.folded) or {}
    binding = tuple(each._replace(loop=own) for each in nest.site.binding for own in loops[each.loop].loops)
    return fused.confined_to(nest.site._replace(binding=binding), state.nests[nest.site.host])
