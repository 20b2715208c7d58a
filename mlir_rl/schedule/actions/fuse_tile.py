from collections.abc import Iterator
from dataclasses import dataclass

from mlir_rl.ir.expr import Access
from mlir_rl.ir.index import digit, loop_index
from mlir_rl.schedule.actions.fuse import Fuse
from mlir_rl.schedule.nest import BoundLoop, Nest, Site
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import Stage


@dataclass(frozen=True)
class FuseTile(Fuse):
    """Compute a producer one tile at a time, in a small buffer, just before that tile is read.

    The producer stays an op of its own, and is scheduled within the tile when its turn comes.
    """

    name = "fuse_tile"
    stage = Stage.CACHES
    commutes_within = "fuse_tile"

    @classmethod
    def refusal(cls, state: State) -> str | None:
        return None if state.nest.bands or state.nest.confined else "tile the op first"

    @classmethod
    def producer_refusal(cls, state: State, producer: Nest) -> str | None:
        site = _site(state, producer)
        return site if isinstance(site, str) else None

    def apply(self, state: State) -> State:
        producer = self.find_producer(state)
        site = _site(state, producer)
        assert isinstance(site, Site)
        return state.with_nest(producer.confined_to(site, state.nests[site.host]))


def _site(state: State, producer: Nest) -> Site | str:
    """Where `producer` would go, or why it cannot."""
    nest = state.nest
    place = nest.site[:2] if nest.site and not nest.bands else (nest.tag, len(nest.bands))
    host, level = state.nests[place[0]], place[1]
    readers = state.readers_of(producer)
    if producer.confined:
        return f"{producer.tag} is already computed tile by tile"
    if readers is None:
        return f"{producer.tag} is used outside linalg"
    outputs = {output.tensor: output for output in producer.compute.outputs}
    if any(packing.access.tensor in outputs and packing.level < level for packing in host.packings):
        return f"{producer.tag} is packed outside this tile"

    sizes = host.tile_at(level)
    tiled = [loop for loop, size in enumerate(sizes) if size < host.compute.extents[loop]]
    candidates: dict[int, list[set[BoundLoop]]] = {loop: [] for loop in tiled}
    for reader in (state.nests[tag] for tag in readers):
        if reader is host:
            followed = [BoundLoop(loop, loop) for loop in tiled]
        elif reader.site and reader.site[:2] == place:
            followed = list(reader.site.binding)
        else:
            return f"{reader.tag} reads {producer.tag} too, outside this tile"
        for access in (access for access in reader.compute.reads if access.tensor in outputs):
            for binding in followed:
                found = _bindings(binding, reader.compute.extents[binding.loop], access, outputs[access.tensor])
                candidates[binding.host_loop].append(
                    {each for each in found if sizes[each.host_loop] % each.divisor == 0}
                )
    agreed = [set.intersection(*found) for found in candidates.values()]
    if not all(agreed):
        return f"tiles would overlap in {producer.tag}: each tiled loop must index it directly, or by whole rows"
    bound = tuple(sorted(map(min, agreed)))
    if any(each.loop in packing.access.loops for each in bound for packing in producer.packings):
        return f"{producer.tag} packs the whole of an input, which these tiles would cut"
    return Site(*place, bound)


def _bindings(reader: BoundLoop, extent: int, read: Access, written: Access) -> Iterator[BoundLoop]:
    """The producer's loops that follow the reader's: directly, or as the leading digit of a flattened loop."""
    for index, own, size in zip(read.indices, written.indices, read.tensor.shape, strict=True):
        divisor, rest = divmod(extent, size)
        if own.loop is not None and not rest and index == digit(loop_index(reader.loop), divisor, 0):
            yield BoundLoop(own.loop, reader.host_loop, reader.divisor * divisor)
