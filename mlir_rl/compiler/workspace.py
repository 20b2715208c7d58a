"""Placing intermediates in one block of memory that the caller keeps, so that no call allocates or page-faults."""

import math
from dataclasses import dataclass

from mlir import ir

from mlir_rl.ir.bindings import body_of, create, integer, run_passes, users, walk
from mlir_rl.ir.expr import Tensor
from mlir_rl.runtime.buffers import ALIGNMENT

_MOST_STACK_ELEMENTS = 256
# Upstream's helper function takes memrefs of any size, which cannot be passed as pointers, so it is inlined.
_DEALLOCATE = "buffer-deallocation-pipeline,convert-bufferization-to-memref,inline{default-pipeline=},symbol-dce"


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def bytes_type(size: int) -> ir.Type:
    return ir.MemRefType.get([size], ir.IntegerType.get_signless(8))


def update_signature(kernel: ir.Operation) -> None:
    """After its arguments have changed. No two of them overlap."""
    types = [argument.type for argument in body_of(kernel).arguments]
    kernel.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
    kernel.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.Attribute.parse("{llvm.noalias}")] * len(types))


@dataclass
class _Slot:
    argument: ir.Value
    size: int = ALIGNMENT
    busy_until: int = -1


def plan_memory(module: ir.Module, kernel: ir.Operation) -> list[int]:
    """Move what allocations can be moved into new arguments, whose sizes this gives, and free the others."""
    run_passes(kernel, "convert-bufferization-to-memref")
    for op in walk(kernel):
        if op.name == "memref.dealloc":
            op.erase()
        elif op.name == "memref.alloca" and not (op.parent.operation == kernel and _fits_on_stack(op.result.type)):
            with ir.InsertionPoint(op):
                sizes = op.attributes["operandSegmentSizes"]
                op.result.replace_all_uses_with(
                    create("memref.alloc", op.operands, op.result.type, operandSegmentSizes=sizes)
                )
            op.erase()
    _hoist_allocations(kernel)
    slots = _place_allocations(body_of(kernel))
    if any(op.name == "memref.alloc" for op in walk(kernel)):
        update_signature(kernel)
        run_passes(module, _DEALLOCATE)
    return slots


def _hoist_allocations(kernel: ir.Operation) -> None:
    """Loops run on one thread, so their iterations can share each buffer that none of them passes on."""
    for outer in [op.operation for op in body_of(kernel).operations]:
        inner = [op for op in walk(outer)[1:] if op.name == "memref.alloc" and not len(op.operands)]
        for op in [op for op in inner if not any(map(_carries, _transitive_users(op.result)))]:
            op.move_before(outer)


def _carries(op: ir.Operation) -> bool:
    return op.name in ("scf.yield", "scf.condition") and op.parent.operation.name in ("scf.for", "scf.while")


def _fits_on_stack(type_: ir.MemRefType) -> bool:
    return type_.has_static_shape and math.prod(type_.shape) <= _MOST_STACK_ELEMENTS


def _place_allocations(block: ir.Block) -> list[int]:
    """Turn each top-level static allocation into a view of a new argument, and give those arguments' sizes.

    Allocations that are never live together share an argument. With one argument for all, LLVM could not tell that
    intermediates do not overlap, and unscheduled loops would run slower than they need to.
    """
    slots: list[_Slot] = []
    for op, born, dies in _allocations(block):
        size = aligned(Tensor("", tuple(op.result.type.shape), str(op.result.type.element_type)).bytes)
        free = [slot for slot in slots if slot.busy_until < born]
        if not free:
            free = [_Slot(block.add_argument(bytes_type(ALIGNMENT), op.location))]
            slots += free
        slot = min(free, key=lambda slot: (slot.size < size, abs(slot.size - size)))
        slot.size, slot.busy_until = max(slot.size, size), dies
        with ir.InsertionPoint(op):
            view = create("memref.view", [slot.argument, integer(0, ir.IndexType.get())], op.result.type)
        op.result.replace_all_uses_with(view)
        op.erase()
    for slot in slots:
        slot.argument.set_type(bytes_type(slot.size))
    return [slot.size for slot in slots]


def _allocations(block: ir.Block) -> list[tuple[ir.Operation, int, int]]:
    """Each allocation and its lifetime. An op's hash follows its operands, so this changes none."""
    top_level = [op.operation for op in block.operations]
    position = {op: number for number, outer in enumerate(top_level) for op in walk(outer)}
    found = []
    for born, op in enumerate(top_level):
        if op.name == "memref.alloc" and _is_dense(op.result.type):
            found.append((op, born, max((position[use] for use in _transitive_users(op.result)), default=born)))
    return found


def _is_dense(type_: ir.MemRefType) -> bool:
    plain = type_ == ir.MemRefType.get(type_.shape, type_.element_type)
    return (
        plain
        and type_.has_static_shape
        and 0 not in type_.shape
        and isinstance(type_.element_type, ir.FloatType | ir.IntegerType | ir.IndexType)
    )


def _transitive_users(memref: ir.Value) -> list[ir.Operation]:
    """The ops that use `memref`, or any memref that may be derived from it."""
    found: dict[ir.Operation, None] = {}
    pending = [memref]
    while pending:
        for op in users(pending.pop()):
            # What a region yields, its parent returns.
            for each in (op, op.parent.operation) if op.name in ("scf.yield", "scf.condition") else (op,):
                if each not in found:
                    found[each] = None
                    pending += [result for result in each.results if isinstance(result.type, ir.MemRefType)]
    return list(found)
