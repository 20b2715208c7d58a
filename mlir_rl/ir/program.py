"""A linalg program, read once into plain data."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from mlir import ir

from mlir_rl.errors import ProgramError
from mlir_rl.files import AnyPath, read_text, write_text
from mlir_rl.ir.bindings import (
    ANY_OP,
    COLD,
    describe,
    fresh_context,
    linalg_ops,
    parse,
    place,
    run_passes,
    run_transform,
    tagged_ops,
)
from mlir_rl.ir.bounds import check_constant_operands
from mlir_rl.ir.convention import KERNEL, adopt_convention
from mlir_rl.ir.entry import isolate_entry, tag_ops
from mlir_rl.ir.expr import Tensor
from mlir_rl.ir.graph import read_graph
from mlir_rl.ir.operation import Operation
from mlir_rl.ir.screening import Generated
from mlir_rl.ir.signless import without_signs
from mlir_rl.ir.size import check_loops
from mlir_rl.ir.support import check_supported, check_types, keep_needed_globals
from mlir_rl.ir.views import View
from mlir_rl.ir.weights import (
    Example,
    Weights,
    check_resources,
    example_arrays,
    file_beside,
    load_example,
    load_weights,
    write_weights,
)
from mlir_rl.runtime.signature import Signature


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A static-shaped linalg program. Make one with `from_file` or `from_text`."""

    name: str
    origin: str
    """What error messages call it: its path, or else its name."""
    code: str
    """The entry function as written, with calls inlined and a `tag` on each linalg op."""
    operations: Mapping[str, Operation]
    """By tag, in program order."""
    signature: Signature
    kernel_code: str = field(repr=False)
    """The program as `@kernel`, with generic ops and signless integers."""
    hash: str
    """Equal for programs that differ only in names, comments, layout on the page, weights or timing harness."""
    escaping: frozenset[Tensor]
    """The results that something other than a schedulable op uses."""
    constants: frozenset[Tensor]
    """The tensors that are the same on every call."""
    views: Mapping[Tensor, View]
    """Reshapes, slices, pads and concatenations by their results, from the last to the first."""
    pinned: frozenset[Tensor]
    """The tensors that keep their layout, since something other than a view or a schedulable op needs them."""
    weight_source: Weights | Path = field(default_factory=dict)
    """Only a kernel needs the values, so a file of them is read when one is compiled."""

    @classmethod
    def from_file(cls, path: AnyPath, entry: str | None = None) -> Program:
        return _read(read_text(path), entry, Path(path).stem, str(path), file_beside(Path(path).absolute()))

    @classmethod
    def from_text(cls, code: str, entry: str | None = None, name: str = "program") -> Program:
        return _read(code, entry, name, name, {})

    def save(self, path: AnyPath) -> None:
        """Write the text, and beside it any weights, for `from_file`."""
        if stored := {**self.load_weights(), **example_arrays(self.load_example())}:
            write_weights(file_beside(Path(path)), stored)
        write_text(Path(path), self.code)

    def load_weights(self) -> Weights:
        return load_weights(self.weight_source, self.signature, self.origin)

    def load_example(self) -> Example | None:
        return load_example(self.weight_source, self.signature, self.origin)

    @cached_property
    def cold_weights(self) -> bool:
        """Whether it is a block of a network whose weights outgrow the caches, so that each call finds its own gone."""
        return f"attributes {{{COLD}}}" in self.kernel_code

    @cached_property
    def viewed_as(self) -> Mapping[Tensor, list[Tensor]]:
        """The results of the views of each tensor."""
        results: dict[Tensor, list[Tensor]] = {}
        for result, view in self.views.items():
            for source in view.sources:
                results.setdefault(source, []).append(result)
        return results

    @cached_property
    def family(self) -> str:
        """The family of the op that does the most arithmetic."""
        return max(self.operations.values(), key=lambda operation: operation.flops).family

    @cached_property
    def flops(self) -> int:
        return sum(operation.flops for operation in self.operations.values())

    def __repr__(self) -> str:
        return f"<Program {self.name}: {len(self.operations)} linalg ops>"

    def __reduce__(self) -> tuple[object, ...]:
        # Reading the text again is quick, and pickle would recurse through deep bodies.
        return _read, (Generated(self.code), None, self.name, self.origin, self.weight_source)

    def __deepcopy__(self, memo: object) -> Program:
        return self


def _read(text: str, entry: str | None, name: str, origin: str, weights: Weights | Path) -> Program:
    with fresh_context():
        module = parse(text, origin)
        try:
            function = isolate_entry(module, entry, origin)
            code = str(module)
            check_resources(module, code, origin)
            names = {tag: op.name for tag, op in tagged_ops(function).items()}
            check_types(function, _boundary_types(function), origin)
            _generalize(function, origin)
            check_loops(linalg_ops(function), origin)
            signature = adopt_convention(function, origin)
            _drop_names(module, function)
            digest = hashlib.sha256(str(module).encode()).hexdigest()
            check_supported(function, names, origin)
            check_constant_operands(function, origin)
            keep_needed_globals(module, function, origin)
            module = without_signs(module)
            kernel = ir.SymbolTable(module.operation)[KERNEL].operation
            operations, *tensors = read_graph(kernel, signature, names, origin)
        except ir.MLIRError as error:
            raise ProgramError(describe(error, origin)) from None
        return Program(name, origin, code, operations, signature, str(module), digest, *tensors, weights)  # type: ignore[call-arg, arg-type]


def _boundary_types(function: ir.Operation) -> list[ir.Type]:
    type_ = function.attributes["function_type"].value
    return [*type_.inputs, *type_.results]


def _generalize(function: ir.Operation, origin: str) -> None:
    """Spell every named op as the generic that it stands for, which has the same loops."""
    # Unlike the pass, the transform op erases no dead op, so the tags stay where they were.
    run_transform(
        function,
        f"%ops = transform.structured.match interface{{LinalgOp}} in %root : ({ANY_OP}) -> {ANY_OP}\n"
        f"transform.structured.generalize %ops : ({ANY_OP}) -> {ANY_OP}",
    )
    for op in linalg_ops(function):
        if op.name != "linalg.generic":
            raise ProgramError(f"{place(op.location, origin)}: {op.name} is not supported: it is no loop nest")
    tag_ops(function)


def _drop_names(module: ir.Module, function: ir.Operation) -> None:
    """Remove what does not change the computation, so that the hash sees content alone."""
    for name in list(module.operation.attributes):
        del module.operation.attributes[name]
    run_passes(module, "symbol-dce")
    function.attributes["sym_name"] = ir.StringAttr.get(KERNEL)
