"""Raw pointers into memrefs, for calls to generated code and for accesses that upstream cannot lower."""

from collections.abc import Sequence

from mlir import ir

from mlir_rl.ir.bindings import create, integer, walk
from mlir_rl.ir.expr import element_bytes


def pointer_to(memref: ir.Value, indices: Sequence[ir.Value] = ()) -> ir.Value:
    """Insert ops that give the address of an element; without `indices`, of the first."""
    index, type_ = ir.IndexType.get(), memref.type
    base_type = ir.MemRefType.get([], type_.element_type)
    metadata = ir.Operation.create(
        "memref.extract_strided_metadata", [base_type, *[index] * (1 + 2 * type_.rank)], [memref]
    )
    base, offset, *sizes_and_strides = metadata.results
    for position, stride in zip(indices, sizes_and_strides[type_.rank :], strict=False):
        offset = create("arith.addi", [offset, create("arith.muli", [position, stride], index)], index)
    distance = create("arith.muli", [offset, integer(element_bytes(str(type_.element_type)), index)], index)
    address = create("arith.addi", [create("memref.extract_aligned_pointer_as_index", [base], index), distance], index)
    as_integer = create("arith.index_cast", [address], ir.IntegerType.get_signless(64))
    return create("llvm.inttoptr", [as_integer], ir.Type.parse("!llvm.ptr"))


def widen_booleans(function: ir.Operation) -> None:
    """Load and store each `i1` as the byte that holds it: lowering those ops themselves aborts this build of MLIR."""
    boolean, byte = ir.IntegerType.get_signless(1), ir.IntegerType.get_signless(8)
    for op in walk(function):
        if op.name == "memref.store" and op.operands[0].type == boolean:
            value, memref, *indices = op.operands
            with ir.InsertionPoint(op):
                create("llvm.store", [create("arith.extui", [value], byte), pointer_to(memref, indices)])
            op.erase()
        elif op.name == "memref.load" and op.result.type == boolean:
            memref, *indices = op.operands
            with ir.InsertionPoint(op):
                loaded = create("llvm.load", [pointer_to(memref, indices)], byte)
                op.result.replace_all_uses_with(create("arith.trunci", [loaded], boolean))
            op.erase()
