"""Atomic updates as a load and a store. Unscheduled code has one thread, and upstream lowers only some of them."""

from mlir import ir
from mlir.dialects.arith import AtomicRMWKind

from mlir_rl.ir.bindings import body_of, create, walk

_OP_OF_KIND = {"maxs": "maxsi", "maxu": "maxui", "mins": "minsi", "minu": "minui"}


def make_atomics_plain(kernel: ir.Operation) -> None:
    for op in walk(kernel):
        if op.name in ("memref.atomic_rmw", "memref.generic_atomic_rmw"):
            place = list(op.operands)[0 if len(op.regions) else 1 :]
            with ir.InsertionPoint(op):
                old = create("memref.load", place, op.result.type)
                new = _inlined_body(op, old) if len(op.regions) else _update(op, old)
                create("memref.store", [new, *place])
            op.result.replace_all_uses_with(old)
            op.erase()


def _update(op: ir.Operation, old: ir.Value) -> ir.Value:
    kind = AtomicRMWKind(op.attributes["kind"].value).name
    if kind == "assign":
        return op.operands[0]
    return create(f"arith.{_OP_OF_KIND.get(kind, kind)}", [old, op.operands[0]], old.type)


def _inlined_body(op: ir.Operation, old: ir.Value) -> ir.Value:
    body_of(op).arguments[0].replace_all_uses_with(old)
    *steps, terminator = body_of(op).operations
    for step in steps:
        step.operation.move_before(op)
    return terminator.operands[0]
