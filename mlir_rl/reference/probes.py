"""Whether a fault in each op would show: its results are disturbed, and the rest of the program is run again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from mlir_rl.ir.bindings import TAG
from mlir_rl.reference.frame import Frame, UndecidedError
from mlir_rl.reference.interval import Array, Interval, outside
from mlir_rl.reference.nodes import WEIGHT, Block, Node
from mlir_rl.reference.tensors import allocation_of

_SUBTLE, _GROSS = 1 / 8, 1024.0
_FAR = 16.0
"""Two elements move this far, since an argmax or a comparison of a few elements may see nothing less."""
_LARGEST_STEP = 1e6
_SAMPLED = 4096
_PATTERN = np.random.default_rng(0).integers(0, 2, 8191).astype(bool)
"""Its length is prime, so that it lines up with no row."""
_MOST_PROBES, _MOST_PROBES_IN_NETWORK, _MOST_NODES_OUTSIDE_NETWORK = 8, 2, 100
"""At once. Past that, the oldest but one is taken to reach the results, since it has come so far."""
_LINEAR = tuple(f"arith.{op}{kind}" for op in ("add", "sub", "mul") for kind in "fi")
_LOOPS = ("scf.while", "scf.for", "scf.forall", "scf.parallel")


class Influence(NamedTuple):
    hidden: tuple[str, ...] = ()
    """The tags of ops whose disturbance changes no result by more than its tolerance."""
    least_share: float = 1.0
    """The least part of a result's elements that one of the other disturbances changes."""


@dataclass
class _Probe:
    tags: list[str]
    """The ops that all of its disturbance has gone through, in order."""
    changed: dict[int, Interval] = field(default_factory=dict)
    """The values that are not as in the undisturbed run. It has a copy of every memref."""


class Probes:
    def __init__(self, frame: Frame, outputs: Sequence[int], enabled: bool) -> None:
        self._frame, self._outputs = frame, outputs
        body = frame.function.body
        enabled = enabled and not _is_one_linear_op(body)
        self._most = _MOST_PROBES if len(body.nodes) <= _MOST_NODES_OUTSIDE_NETWORK else _MOST_PROBES_IN_NETWORK
        self._varying = set(body.arguments) if enabled else set()
        self._enabled, self._probes, self._faded = enabled, list[_Probe](), list[_Probe]()
        # Disturbed arguments show whether the first ops pass anything on, and spare a chain any other probe.
        used = [value for value in body.arguments if any(value in node.reads for node in body.nodes)]
        if enabled and used and not frame.function.memrefs:
            self._probes.append(self._started([], used, _SUBTLE))

    def follow(self, node: Node, dead: Sequence[int]) -> None:
        """After the undisturbed run has taken `node`. Nothing later needs the values that are `dead`."""
        if self._enabled and (
            WEIGHT in node.attributes or node.writes_memory or not self._varying.isdisjoint(node.reads)
        ):
            self._varying.update(node.results)
            written = _written(node, self._frame)
            self._probes = [probe for probe in self._probes if self._advanced(probe, node, dead)]
            if written and (tag := _tag_of(node)):
                self._cover(tag, node, written)

    def influence(self) -> Influence:
        shares = [(probe, self._share(probe)) for probe in self._probes] + [(probe, 0.0) for probe in self._faded]
        # Where disturbed arguments alone change nothing, the results may be constant by nature.
        hidden = (probe.tags[0] for probe, share in shares if not share and probe.tags)
        least = min((share for probe, share in shares if share or not probe.tags), default=1.0)
        return Influence(tuple(hidden), least)

    def _cover(self, tag: str, node: Node, written: list[int]) -> None:
        """A disturbance that lives on in this op's results alone can only reach the program's through them."""
        if through := [probe for probe in self._probes if node.results and probe.changed.keys() <= set(written)]:
            through[0].tags.append(tag)
            return
        self._probes.append(self._started([tag], written, _GROSS if _only_picks(node) else _SUBTLE))
        if len(self._probes) > self._most:
            del self._probes[1]

    def _started(self, tags: list[str], values: Sequence[int], size: float) -> _Probe:
        frame, copies = self._frame, dict[int, Array]()
        memrefs = frame.function.memrefs & frame.values.keys()
        probe = _Probe(
            tags, {value: frame.values[value].moved(lambda view: _copied(view, copies)) for value in memrefs}
        )
        for value in values:
            disturbed = Interval(_disturbed(frame.values[value].value, size))
            if value in memrefs:
                probe.changed[value].write(..., disturbed)
            else:
                probe.changed[value] = disturbed
        return probe

    def _advanced(self, probe: _Probe, node: Node, dead: Sequence[int]) -> bool:
        """Whether it is still to be followed."""
        main, memrefs = self._frame, self._frame.function.memrefs
        if not node.reads.isdisjoint(probe.changed) or not memrefs.isdisjoint(node.results):
            if any(each.name in _LOOPS for each in node.walk()) and node.name != "linalg.generic":
                return False  # it may never end, on disturbed values
            values = {value: probe.changed.get(value) or Interval(main.values[value].value) for value in node.reads}
            frame = replace(main, values=values, globals={}, bounds_errors=False)
            try:
                frame.step(node)
            except UndecidedError:
                return False
            for value in node.results:
                if value in memrefs:
                    probe.changed[value] = values[value]
                elif _share_outside(values[value], main.values[value]):
                    probe.changed[value] = Interval(values[value].value)
        for value in dead:
            probe.changed.pop(value, None)
        if not probe.changed:
            self._faded.append(probe)
        return bool(probe.changed)

    def _share(self, probe: _Probe) -> float:
        changed = (value for value in self._outputs if value in probe.changed)
        return max((_share_outside(probe.changed[value], self._frame.values[value]) for value in changed), default=0.0)


def _is_one_linear_op(body: Block) -> bool:
    """Nothing can hide a fault in a lone sum or product of arguments, so probing one would only double its cost."""
    ops = [node for node in body.nodes if not node.reads.isdisjoint(body.arguments)]
    if len(ops) != 1 or ops[0].name != "linalg.generic" or ops[0] is not body.nodes[-1]:
        return False
    (block,) = ops[0].blocks
    return not block.captured and all(node.name in _LINEAR for node in block.nodes)


def _tag_of(node: Node) -> str | None:
    """A loop or a branch goes by the first linalg op in it."""
    return next((each.attributes[TAG] for each in node.walk() if each.name == "linalg.generic"), None)


def _written(node: Node, frame: Frame) -> list[int]:
    is_fill = node.name == "linalg.generic" and not any(
        frame.values[v].value.ndim for v in node.operands[node.groups()[0]]
    )
    on_memrefs = node.operands[node.groups()[1]] if node.name == "linalg.generic" and not is_fill else ()
    return [value for value in node.results or on_memrefs if frame.values[value].value.size]


def _only_picks(node: Node) -> bool:
    """A softmax subtracts its maximum only to stay finite, so that nothing but a gross fault there matters."""
    names = {each.name for each in node.walk()}
    return (
        node.name == "linalg.generic"
        and "reduction" in str(node.attributes["iterator_types"])
        and names.isdisjoint(("arith.addf", "arith.addi", "arith.mulf"))
    )


def _share_outside(disturbed: Interval, right: Interval) -> float:
    return float(np.mean(outside(np.asarray(disturbed.value), right))) if right.value.size else 0.0


def _disturbed(array: Array, size: float) -> Array:
    """Every element moves, and not all alike: a sum would hide moves that cancel, and a softmax equal ones."""
    flat = array.reshape(-1)
    chosen = np.resize(_PATTERN, flat.size)
    if array.dtype.kind == "b":
        return (flat ^ (chosen | (flat.size == 1))).reshape(array.shape)
    sample = np.abs(flat[:: flat.size // _SAMPLED + 1].astype(np.float64))
    sample = sample[np.isfinite(sample) & (sample > 0)]
    typical = float(np.quantile(sample, 0.25)) if sample.size else 1.0  # the large values of a mask are not typical
    moves = chosen * np.float32(size) + np.float32(size / 2)
    if flat.size > 1:
        moves[:2] = _FAR, -_FAR
    if array.dtype.kind == "i":
        return (flat + np.ceil(moves * min(typical, _LARGEST_STEP)).astype(flat.dtype) + chosen).reshape(array.shape)
    return (flat + moves * (np.abs(flat) + typical)).astype(flat.dtype, copy=False).reshape(array.shape)


def _copied(view: Array, copies: dict[int, Array]) -> Array:
    """The same view of a copy of its memory, which other views of that memory share."""
    memory = allocation_of(view)
    if id(memory) not in copies:
        copies[id(memory)] = memory.copy()
    offset = view.ctypes.data - memory.ctypes.data
    return np.ndarray(view.shape, view.dtype, copies[id(memory)].reshape(-1).view(np.uint8), offset, view.strides)
