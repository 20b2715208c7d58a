"""Reading a function's linalg ops, and which of them feeds which."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from mlir import ir

from mlir_rl.errors import ProgramError
from mlir_rl.ir.aliasing import allocation_of
from mlir_rl.ir.bindings import FUSED, TAG, body_of, defining_op, place, shape_and_element, tagged_ops, users
from mlir_rl.ir.bounds import access_refusal
from mlir_rl.ir.expr import Tensor
from mlir_rl.ir.generic import Generic, UnschedulableError, outer_values
from mlir_rl.ir.operation import Operation
from mlir_rl.ir.views import View, read_view
from mlir_rl.runtime.signature import Signature


class Graph(NamedTuple):
    operations: dict[str, Operation]
    escaping: frozenset[Tensor]
    constants: frozenset[Tensor]
    views: dict[Tensor, View]
    pinned: frozenset[Tensor]


def read_graph(function: ir.Operation, signature: Signature, names: Mapping[str, str], origin: str) -> Graph:
    tensors: dict[ir.Value, Tensor] = {}

    def tensor_of(value: ir.Value) -> Tensor:
        if value not in tensors:
            shape, element = shape_and_element(value.type)
            tensors[value] = Tensor(f"t{len(tensors)}", shape, str(element))
        return tensors[value]

    ops = tagged_ops(function)
    blocks: dict[ir.Block, int] = {}
    writers: dict[object, dict[str, None]] = defaultdict(dict)
    operations = {}
    for tag, op in ops.items():
        try:
            generic = Generic(op, tensor_of)
        except UnschedulableError as error:
            raise ProgramError(f"{place(op.location, origin)}: {error}") from None
        if cause := access_refusal(generic):
            raise ProgramError(f"{place(op.location, origin)}: {names[tag]}: {cause}")
        try:
            compute, obstacle = generic.compute(), None
        except UnschedulableError as error:
            compute, obstacle = None, str(error)
        values = outer_values(op)
        producers = {producer: None for value in values for producer in _writers_of(value, writers)}
        for value in generic.written:
            writers[_storage(value)] = {tag: None}
        operations[tag] = Operation(
            tag=tag,
            operation_name=names[tag],
            loops=generic.loops,
            loads=generic.loads,
            stores=generic.stores,
            op_count=generic.arithmetic(),
            producers=tuple(producers),
            consumers=(),
            operands=tuple(map(tensor_of, values)),
            inits=tuple(access.tensor for access in generic.accesses[generic.input_count :]),
            block=blocks.setdefault(op.block, len(blocks)),
            on_tensors=len(op.results) > 0,
            compute=compute,
            obstacle=obstacle,
            fused=FUSED in op.attributes,
        )

    consumers = defaultdict(list)
    for operation in operations.values():
        for producer in operation.producers:
            consumers[producer].append(operation.tag)
    schedulable = {ops[tag] for tag, operation in operations.items() if operation.compute}
    escaping = frozenset(
        tensor_of(result) for op in ops.values() for result in op.results if not schedulable.issuperset(users(result))
    )
    views = {}
    for op in reversed([each.operation for each in body_of(function).operations]):
        if len(op.results) == 1 and op.result in tensors and (view := read_view(op, tensor_of)):
            views[op] = view
    reads = {
        ops[tag]: {*operation.compute.read_tensors}
        for tag, operation in operations.items()
        if operation.compute and ops[tag].block == body_of(function)
    }

    def is_pinned(value: ir.Value) -> bool:
        if (op := defining_op(value)) is None or op.block != body_of(function):
            return True
        return any(user not in views and tensors[value] not in reads.get(user, ()) for user in users(value))

    pinned = frozenset(tensor for value, tensor in tensors.items() if is_pinned(value))
    constants = frozenset(tensors[value] for value in _constant_values(function, signature) if value in tensors)
    operations = {tag: replace(op, consumers=tuple(consumers[tag])) for tag, op in operations.items()}
    return Graph(operations, escaping, constants, {tensors[op.result]: view for op, view in views.items()}, pinned)


def _constant_values(function: ir.Operation, signature: Signature) -> set[ir.Value]:
    """Those that follow from weights and literals alone."""
    block = body_of(function)
    found = set(list(block.arguments)[len(signature.arguments) : len(signature.inputs)])
    for op in (each.operation for each in block.operations):
        is_pure = op.name.startswith(("arith.", "linalg.", "tensor.", "bufferization.to_tensor"))
        if is_pure and found.issuperset(op.operands) and (not len(op.regions) or found.issuperset(outer_values(op))):
            found.update(op.results)
    return found


def _storage(value: ir.Value) -> object:
    return allocation_of(value) if isinstance(value.type, ir.MemRefType) else value


def _writers_of(value: ir.Value, writers: dict[object, dict[str, None]]) -> dict[str, None]:
    """The tags of the ops whose output reaches `value`, through any reshapes, pads and slices."""
    found: dict[str, None] = {}
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        op = defining_op(value)
        if _storage(value) in writers:
            found |= writers[_storage(value)]
        elif op is not None and TAG not in op.attributes:
            fresh = [operand for operand in op.operands if operand not in seen]
            seen.update(fresh)
            pending.extend(fresh)
    return found
