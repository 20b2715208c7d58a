"""The whole program as a graph, for a policy that passes messages."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance

from mlir_rl.env.columns import log_scale
from mlir_rl.env.environment import MlirRLEnv
from mlir_rl.errors import MlirRLError
from mlir_rl.ir.operation import ARITHMETIC, FAMILIES, Operation
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.state import State

_OP_COLUMNS = ("pending", "fused_away", "helper", *(f"is_{family}" for family in FAMILIES))
_COUNTS = dict(zip(ARITHMETIC, ("adds", "subtracts", "multiplies", "divides", "exps", "other_ops"), strict=True))
_LOOP_COLUMNS = ("reduction", "contiguous", "vector", "registers", "tile", "parallel")
NODE_COLUMNS = ("is_op", "is_loop", "current", "iterations", *_OP_COLUMNS, *_COUNTS.values(), *_LOOP_COLUMNS)
EDGE_KINDS = ("feeds", "has_loop", "encloses", "same_dimension", "fused_into")


class _Node(NamedTuple):
    tag: str
    loop: int | None = None


class GraphObservation(gymnasium.ObservationWrapper[dict[str, Any], int, dict[str, Any]]):
    """Adds the key `graph`, with a node for each op and each loop. `docs/observations.md` names its columns.

    The current op's loops come first, so node `n` is what the action `loop_n` picks.
    """

    node_columns, edge_kinds = NODE_COLUMNS, EDGE_KINDS

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        if not isinstance(env.unwrapped, MlirRLEnv) or not isinstance(env.observation_space, Dict):
            raise MlirRLError("GraphObservation wraps an environment whose observations are arrays, such as MlirRL-v1")
        self._env = env.unwrapped
        graph = Graph(Box(0.0, 1.0, (len(NODE_COLUMNS),), np.float32), Discrete(len(EDGE_KINDS)))
        self.observation_space = Dict({**env.observation_space.spaces, "graph": graph})
        self._last: tuple[State, GraphInstance] | None = None

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        state = self._env.cursor.draft.state
        if self._last is None or self._last[0] is not state:  # most steps change only the pending decision
            self._last = state, _graph(state)
        return observation | {"graph": GraphInstance(*(each.copy() for each in self._last[1]))}  # type: ignore[union-attr]


def _graph(state: State) -> GraphInstance:
    operations, current = state.program.operations, None if state.done else state.nest.tag
    pending, nodes = set(state.pending), dict[_Node, dict[str, float]]()
    for tag in dict.fromkeys(filter(None, [current, *operations, *state.nests])):
        nest = state.nests.get(tag)
        operation, is_current = operations[nest.source if nest else tag], tag == current
        loops = nest.compute.loops if nest else operation.loops
        for number, loop in enumerate(loops):
            facts = {
                "is_loop": 1,
                "current": is_current,
                "iterations": log_scale(loop.extent),
                "reduction": loop.reduction,
            }
            nodes[_Node(tag, number)] = facts | (_loop_schedule(nest, number) if nest else {})
        iterations = log_scale(math.sqrt(math.prod(loop.extent for loop in loops)))
        facts = {"is_op": 1, "current": is_current, "iterations": iterations, "pending": tag in pending and bool(nest)}
        nodes[_Node(tag)] = facts | _op_facts(operation, nest)
    numbers, edges = {node: number for number, node in enumerate(nodes)}, list(dict.fromkeys(_edges(state)))
    return GraphInstance(
        np.array([[facts.get(name, 0) for name in NODE_COLUMNS] for facts in nodes.values()], np.float32),
        np.array([EDGE_KINDS.index(kind) for kind, _, _ in edges], np.int64),
        np.array([(numbers[source], numbers[end]) for _, source, end in edges], np.int64).reshape(-1, 2),
    )


def _op_facts(operation: Operation, nest: Nest | None) -> dict[str, float]:
    counts = {name: log_scale(1 + operation.op_count[key]) for key, name in _COUNTS.items()}
    state = {"fused_away": nest is None and operation.compute is not None, "helper": bool(nest and nest.helper)}
    return {**counts, **state, f"is_{operation.family}": 1}


def _loop_schedule(nest: Nest, loop: int) -> dict[str, float]:
    accesses = (*nest.compute.outputs, *nest.compute.inputs)
    return {
        "contiguous": sum(each.strides.get(loop) == 1 for each in accesses) / len(accesses),
        "vector": nest.vector_loop == loop,
        "registers": log_scale(nest.registers[loop]),
        "tile": log_scale(nest.tile[loop]),
        "parallel": any(band.parallel and loop in dict(band.steps) for band in nest.bands),
    }


def _edges(state: State) -> Iterator[tuple[str, _Node, _Node]]:
    operations = state.program.operations
    for tag, operation in operations.items():
        yield from (("feeds", _Node(producer), _Node(tag)) for producer in operation.producers)
    for tag in dict.fromkeys([*operations, *state.nests]):
        nest = state.nests.get(tag)
        order = nest.order if nest else range(len(operations[tag].loops))
        yield from (("has_loop", _Node(tag), _Node(tag, loop)) for loop in order)
        yield from (("encloses", _Node(tag, outer), _Node(tag, inner)) for outer, inner in pairwise(order))
        if nest:
            hosted = [nest.site.host] if nest.site else []
            yield from (("fused_into", _Node(each), _Node(tag)) for each in nest.fused if each in operations)
            yield from (("fused_into", _Node(tag), _Node(host)) for host in hosted if host in state.nests)
            yield from _from_producers(state, nest)


def _from_producers(state: State, nest: Nest) -> Iterator[tuple[str, _Node, _Node]]:
    for read in nest.compute.reads:
        if (producer := state.nests.get(state.producers.get(read.tensor, ""))) is None:
            continue
        yield "feeds", _Node(producer.tag), _Node(nest.tag)
        for written in (each for each in producer.compute.outputs if each.tensor == read.tensor):
            for theirs, ours in zip(written.indices, read.indices, strict=True):
                pairs = ((source, end) for source in sorted(theirs.loops) for end in sorted(ours.loops))
                yield from (("same_dimension", _Node(producer.tag, a), _Node(nest.tag, b)) for a, b in pairs)
