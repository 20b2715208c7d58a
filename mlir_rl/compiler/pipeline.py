"""From a scheduled program to LLVM-dialect MLIR. The root and every schedule take this one path."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

from mlir import ir

from mlir_rl.compiler.bufferize import bufferize
from mlir_rl.compiler.expansion import expand_arithmetic
from mlir_rl.compiler.nests import Function, Target, write_function
from mlir_rl.compiler.placeholders import Group, create_generic, insert_placeholders
from mlir_rl.compiler.pointers import pointer_to, widen_booleans
from mlir_rl.compiler.workspace import ALIGNMENT, aligned, bytes_type, place_allocations
from mlir_rl.errors import CompileError
from mlir_rl.ir.bindings import TAG, body_of, create, has_static_strides, linalg_ops, run_passes, walk
from mlir_rl.ir.convention import KERNEL
from mlir_rl.schedule.state import State

PIPELINE_VERSION = 3
"""Part of the cache key. Raise it when a change gives the same schedule another speed, or another verdict."""

ENTRY = "mlir_rl_kernel"

_TO_LOOPS = "cse,canonicalize,convert-linalg-to-loops,convert-vector-to-scf,lower-affine"
_TO_LLVM = (
    "convert-math-to-funcs,convert-scf-to-cf,convert-math-to-llvm,convert-math-to-libm,convert-vector-to-llvm,"
    "finalize-memref-to-llvm,convert-func-to-llvm{use-bare-ptr-memref-call-conv},convert-arith-to-llvm,"
    "convert-cf-to-llvm,convert-index-to-llvm,convert-ub-to-llvm,reconcile-unrealized-casts"
)


@dataclass(frozen=True)
class Scheduled:
    """A bufferized program that calls a generated function for each scheduled op."""

    module: ir.Module
    kernel: ir.Operation
    functions: list[ir.Operation]
    workspace_bytes: int
    keeps_weights: bool
    """Whether the first call packs weights into the workspace, which must then start as zeros."""


def apply_schedule(state: State, target: Target) -> Scheduled:
    """Needs a current MLIR context."""
    module = ir.Module.parse(state.program.kernel_code)
    kernel = ir.SymbolTable(module.operation)[KERNEL].operation
    block = body_of(kernel)
    buffer_types = [argument.type for argument in block.arguments]
    groups = insert_placeholders(kernel, state)
    bufferize(module, kernel)
    slots = place_allocations(block)
    scratch, kept = (block.add_argument(bytes_type(ALIGNMENT), kernel.location) for _ in range(2))
    _update_signature(kernel)
    names = {op.name for op in walk(kernel)}
    if "memref.alloc" in names and "memref.dealloc" not in names:
        run_passes(module, "buffer-deallocation-pipeline,convert-bufferization-to-memref")

    texts, scratch_bytes, kept_bytes = [], ALIGNMENT, 0
    calls: Counter[str] = Counter()
    for placeholder in linalg_ops(kernel):
        if TAG in placeholder.attributes and (tag := placeholder.attributes[TAG].value) in groups:
            name = f"{tag}.{calls[tag]}" if calls[tag] else tag  # a shared fill stands in several places
            calls[tag] += 1
            function = _replace_by_call(placeholder, name, groups[tag], [scratch, kept], target, kept_bytes)
            texts.append(function.text)
            scratch_bytes, kept_bytes = max(scratch_bytes, function.scratch_bytes), function.kept_bytes
    for memory, size in ((scratch, scratch_bytes), (kept, max(kept_bytes, ALIGNMENT))):
        slots.append(aligned(size))
        memory.set_type(bytes_type(slots[-1]))
    _update_signature(kernel)
    _copy_strided_with_loops(kernel)

    declaration = f"func.func private @{KERNEL}({', '.join(str(argument.type) for argument in block.arguments)})"
    parsed = ir.Module.parse("\n".join([declaration, *texts, _entry(buffer_types, slots)]))
    functions = [op.operation for op in parsed.body.operations][1:]
    for op in functions:
        module.body.append(op)
    return Scheduled(module, kernel, functions, sum(slots), kept_bytes > 0)


def lower(scheduled: Scheduled) -> ir.Module:
    run_passes(scheduled.kernel, _TO_LOOPS)
    expand_arithmetic(scheduled.kernel)
    widen_booleans(scheduled.kernel)
    run_passes(scheduled.kernel, "expand-strided-metadata,lower-affine")
    run_passes(scheduled.module, _TO_LLVM)
    return scheduled.module


def _update_signature(kernel: ir.Operation) -> None:
    types = [argument.type for argument in body_of(kernel).arguments]
    kernel.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
    kernel.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.Attribute.parse("{llvm.noalias}")] * len(types))


def _replace_by_call(
    placeholder: ir.Operation, name: str, group: Group, memories: list[ir.Value], target: Target, kept_bytes: int
) -> Function:
    operands = list(placeholder.operands)
    strides = {}
    for tensor, operand in zip(group.operands, operands, strict=True):
        if isinstance(operand.type, ir.MemRefType) and not has_static_strides(operand.type):
            raise CompileError(f"{name} has an operand with dynamic strides: {operand.type}")
        is_memref = isinstance(operand.type, ir.MemRefType)
        strides[tensor] = tuple(operand.type.get_strides_and_offset()[0]) if is_memref else None
    function = write_function(name, group.nests, strides, group.in_place, target, kept_bytes)
    with ir.InsertionPoint(placeholder):
        arguments = [pointer_to(v) if isinstance(v.type, ir.MemRefType) else v for v in (*operands, *memories)]
        create("func.call", arguments, callee=ir.FlatSymbolRefAttr.get(name))
    placeholder.erase()
    return function


def _copy_strided_with_loops(kernel: ir.Operation) -> None:
    """Upstream hands a strided copy to a runtime routine that moves one element at a time."""
    for op in walk(kernel):
        if op.name == "memref.copy":
            source, target = op.operands
            dense = ir.MemRefType.get(source.type.shape, source.type.element_type)
            if source.type != dense or target.type != dense:
                with ir.InsertionPoint(op):
                    maps = [ir.AffineMap.get_identity(dense.rank)] * 2
                    create_generic([source], [target], maps, lambda arguments: arguments[:1])
                op.erase()


def _entry(buffer_types: list[ir.Type], slots: list[int]) -> str:
    """The function that callers see, which cuts the workspace into the kernel's slots."""
    workspace = f"memref<{sum(slots)}xi8>"
    buffers = {f"%b{number}": str(type_) for number, type_ in enumerate(buffer_types)}
    views = {f"%s{number}": f"memref<{size}xi8>" for number, size in enumerate(slots)}
    lines = [
        f"func.func @{ENTRY}({''.join(f'{name}: {type_}, ' for name, type_ in buffers.items())}%w: {workspace}) {{"
    ]
    for (name, type_), offset in zip(views.items(), accumulate(slots, initial=0), strict=False):
        lines.append(f"{name}_at = arith.constant {offset} : index")
        lines.append(f"{name} = memref.view %w[{name}_at][] : {workspace} to {type_}")
    passed = buffers | views
    return "\n".join(
        [*lines, f"call @{KERNEL}({', '.join(passed)}) : ({', '.join(passed.values())}) -> ()", "return\n}"]
    )
