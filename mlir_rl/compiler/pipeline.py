"""From a scheduled program to LLVM-dialect MLIR. The root and every schedule take this one path."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from mlir import ir

from mlir_rl.compiler.atomics import make_atomics_plain
from mlir_rl.compiler.bufferize import bufferize
from mlir_rl.compiler.builtins import add_builtins, half_types
from mlir_rl.compiler.expansion import expand_arithmetic
from mlir_rl.compiler.groups import Group, groups_of
from mlir_rl.compiler.guards import insert_guards
from mlir_rl.compiler.memory import Strides
from mlir_rl.compiler.nests import Function, parameters_of, write_function
from mlir_rl.compiler.outlining import outline
from mlir_rl.compiler.placeholders import create_copy, insert_placeholders
from mlir_rl.compiler.pointers import pointer_to, widen_booleans
from mlir_rl.compiler.widening import widen_generic
from mlir_rl.compiler.workspace import aligned, bytes_type, plan_memory, update_signature
from mlir_rl.errors import CompileError
from mlir_rl.ir.bindings import (
    TAG,
    body_of,
    create,
    has_static_strides,
    linalg_ops,
    run_passes,
    segments,
    tagged_ops,
    walk,
)
from mlir_rl.ir.convention import KERNEL
from mlir_rl.machine import Target
from mlir_rl.runtime.buffers import ALIGNMENT
from mlir_rl.runtime.faults import WORD_TYPE, Faults
from mlir_rl.runtime.linking import Memory
from mlir_rl.schedule.state import State

PIPELINE_VERSION = 8
"""Part of the cache key. Raise it when a change gives the same schedule another speed, or another verdict."""

ENTRY = "mlir_rl_kernel"

_SEQUENTIALLY_CONSISTENT = 7
_TO_LOOPS = "convert-linalg-to-loops,convert-vector-to-scf,lower-affine"
_TO_LLVM = (
    "convert-math-to-funcs,convert-scf-to-cf,convert-math-to-llvm,convert-math-to-libm,convert-vector-to-llvm,"
    "finalize-memref-to-llvm,convert-func-to-llvm{use-bare-ptr-memref-call-conv},convert-arith-to-llvm,"
    "convert-cf-to-llvm,convert-index-to-llvm,convert-ub-to-llvm,reconcile-unrealized-casts"
)


class Call(NamedTuple):
    """The kernel's call of a generated function."""

    name: str
    tag: str
    strides: Strides


@dataclass(frozen=True)
class Scheduled:
    """A bufferized program that calls a generated function for each scheduled op."""

    module: ir.Module
    kernel: ir.Operation
    calls: list[Call]
    guarded: list[ir.Operation]
    """The functions that can fault, whose codes depend on the rest of the module. It only declares the others."""
    slots: list[int]
    """The bytes of the arguments for intermediates."""


def memory_of(slots: Sequence[int], functions: Collection[Function]) -> Memory:
    scratch = max([ALIGNMENT, *(each.scratch_bytes for each in functions)])
    return Memory([*slots, aligned(scratch)], [each.kept_bytes for each in functions if each.kept_bytes])


def apply_schedule(state: State, groups: Mapping[str, Group], target: Target) -> Scheduled:
    """Needs a current MLIR context."""
    module = ir.Module.parse(state.program.kernel_code)
    kernel = ir.SymbolTable(module.operation)[KERNEL].operation
    block = body_of(kernel)
    _replace_empty_buffers(block)
    update_signature(kernel)
    insert_placeholders(kernel, state.program, groups)
    for tag, op in tagged_ops(kernel).items():
        if tag not in groups:
            widen_generic(op, state.program.operations[tag])
    bufferize(module, kernel)
    slots = plan_memory(module, kernel)

    placeholders = [(op, op.attributes[TAG].value) for op in linalg_ops(kernel) if TAG in op.attributes]
    placeholders = [(op, tag) for op, tag in placeholders if tag in groups]
    count = 1 + sum(groups[tag].interface.keeps_weights for _, tag in placeholders)
    scratch, *kept = (block.add_argument(bytes_type(ALIGNMENT), kernel.location) for _ in range(count))
    fault = block.add_argument(ir.Type.parse(WORD_TYPE), kernel.location)
    calls, counts, guarded, declarations = [], Counter[str](), [], []
    for placeholder, tag in placeholders:
        name, group = f"{tag}.{counts[tag]}" if counts[tag] else tag, groups[tag]  # a shared fill has several places
        counts[tag] += 1
        memories = [scratch, kept.pop(0)] if group.interface.keeps_weights else [scratch]
        calls.append(Call(name, tag, strides := _replace_by_call(placeholder, name, group, memories, fault)))
        if group.can_fault:
            guarded.append(write_function(group, strides, target).text(name))
        else:
            declarations.append(f"func.func private @{name}({parameters_of(group, strides)})")
    update_signature(kernel)
    kernel.attributes["no_inline"] = ir.UnitAttr.get()  # its arguments then stay `noalias`
    scheduled = Scheduled(module, kernel, calls, _append(module, guarded), slots)
    _append(module, declarations)
    return scheduled


def with_entry(state: State, target: Target) -> tuple[Scheduled, dict[str, Function], Memory]:
    """With the function that C calls. Also gives the functions that the module only declares, by name."""
    groups = groups_of(state)
    scheduled = apply_schedule(state, groups, target)
    add_builtins(scheduled.module, half_types(state.program.kernel_code))
    functions = {call: write_function(groups[tag], strides, target) for call, tag, strides in scheduled.calls}
    memory = memory_of(scheduled.slots, functions.values())
    arguments, sizes = list(body_of(scheduled.kernel).arguments), memory.workspace + memory.kept
    for argument, size in zip(arguments[-1 - len(sizes) : -1], sizes, strict=True):
        argument.set_type(bytes_type(size))
    update_signature(scheduled.kernel)
    types = [argument.type for argument in arguments]
    declaration = f"func.func private @{KERNEL}({', '.join(map(str, types))})"
    _append(scheduled.module, [declaration, _entry(types[: -1 - len(sizes)], sizes)])[0].erase()
    return scheduled, {name: functions[name] for name, tag, _ in scheduled.calls if not groups[tag].can_fault}, memory


def whole_module(state: State, target: Target) -> ir.Module:
    """With the entry and every function, for people to read."""
    scheduled, functions, _ = with_entry(state, target)
    for name in functions:
        ir.SymbolTable(scheduled.module.operation)[name].operation.erase()
    _append(scheduled.module, [function.text(name) for name, function in functions.items()])
    return scheduled.module


def _append(module: ir.Module, texts: Sequence[str]) -> list[ir.Operation]:
    parsed = ir.Module.parse("\n".join(texts))  # its ops do not keep it alive
    ops = [op.operation for op in parsed.body.operations]
    for op in ops:
        module.body.append(op)
    return ops


def lower_function(function: Function, name: str) -> ir.Module:
    module = ir.Module.parse(function.text(name))
    passes = _TO_LLVM if "math." in function.body else "convert-scf-to-cf,convert-to-llvm"
    run_passes(module, passes, verify=False)  # parsing has verified it, and LLVM reads the result
    return module


def lower_builtins(types: Collection[str]) -> ir.Module:
    add_builtins(module := ir.Module.create(), types)
    run_passes(module, _TO_LLVM)
    return module


def lower(scheduled: Scheduled) -> Faults:
    """Bring the module to the LLVM dialect, and give the faults that it can report."""
    module, kernel = scheduled.module, scheduled.kernel
    run_passes(kernel, "cse,canonicalize,lower-affine")
    make_atomics_plain(kernel)
    faults = insert_guards(kernel, {each.attributes["sym_name"].value: each for each in scheduled.guarded})
    _copy_strided_with_loops(kernel)
    expand_arithmetic(kernel)
    run_passes(kernel, _TO_LOOPS)
    widen_booleans(kernel)
    run_passes(kernel, "expand-strided-metadata,lower-affine")
    _separate_nests(kernel)
    outline(module, kernel)
    run_passes(module, _TO_LLVM)
    return faults


def _separate_nests(kernel: ir.Operation) -> None:
    """Keep LLVM from forwarding one unrolled nest's stores to the next, by a fence that costs no instruction.

    Its SLP vectorizer picks wrong lanes when the scalars of a small transpose also feed a vectorized loop.
    """
    nests = [op for op in body_of(kernel).operations if len(op.regions)]
    ordering = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), _SEQUENTIALLY_CONSISTENT)
    for nest in nests[1:]:
        with ir.InsertionPoint(nest):
            create("llvm.fence", ordering=ordering, syncscope=ir.StringAttr.get("singlethread"))


def _replace_empty_buffers(block: ir.Block) -> None:
    """Upstream cannot pass a memref without elements as a pointer, since it takes its strides to be unknown."""
    for argument in block.arguments:
        if 0 in argument.type.shape:
            with ir.InsertionPoint.at_block_begin(block):
                argument.replace_all_uses_with(create("memref.alloc", result=argument.type, **segments(0, 0)))
            argument.set_type(bytes_type(1))


def _replace_by_call(
    placeholder: ir.Operation, name: str, group: Group, memories: list[ir.Value], fault: ir.Value
) -> Strides:
    operands, strides = list(placeholder.operands), {}
    for tensor, operand in zip((*group.interface.inputs, *group.interface.outputs), operands, strict=True):
        if isinstance(operand.type, ir.MemRefType) and not has_static_strides(operand.type):
            raise CompileError(f"{name} has an operand with dynamic strides: {operand.type}")
        is_memref = isinstance(operand.type, ir.MemRefType)
        strides[tensor] = tuple(operand.type.get_strides_and_offset()[0]) if is_memref else None
    with ir.InsertionPoint(placeholder):
        arguments = [pointer_to(v) if isinstance(v.type, ir.MemRefType) else v for v in (*operands, *memories)]
        create("func.call", arguments + [fault] * group.can_fault, callee=ir.FlatSymbolRefAttr.get(name))
    placeholder.erase()
    return strides


def _copy_strided_with_loops(kernel: ir.Operation) -> None:
    """Upstream hands a strided copy to a runtime routine that moves one element at a time."""
    for op in walk(kernel):
        if op.name == "memref.copy":
            source, target = op.operands
            dense = ir.MemRefType.get(source.type.shape, source.type.element_type)
            if source.type != dense or target.type != dense:
                with ir.InsertionPoint(op):
                    create_copy(source, target)
                op.erase()


def _entry(buffer_types: list[ir.Type], slots: list[int]) -> str:
    """The function that callers see, which cuts the workspace into the kernel's slots and its word for faults."""
    workspace = f"memref<{sum(slots) + ALIGNMENT}xi8>"
    buffers = {f"%b{number}": str(type_) for number, type_ in enumerate(buffer_types)}
    views = {f"%s{number}": f"memref<{size}xi8>" for number, size in enumerate(slots)} | {"%fault": WORD_TYPE}
    lines = [
        f"func.func @{ENTRY}({''.join(f'{name}: {type_}, ' for name, type_ in buffers.items())}%w: {workspace}) {{"
    ]
    for (name, type_), offset in zip(views.items(), accumulate(slots, initial=0), strict=True):
        lines.append(f"{name}_at = arith.constant {offset} : index")
        lines.append(f"{name} = memref.view %w[{name}_at][] : {workspace} to {type_}")
    lines += ["%none = arith.constant 0 : i32", f"memref.store %none, %fault[] : {WORD_TYPE}"]
    passed = buffers | views
    return "\n".join(
        [*lines, f"call @{KERNEL}({', '.join(passed)}) : ({', '.join(passed.values())}) -> ()", "return\n}"]
    )
