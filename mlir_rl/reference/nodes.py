"""A function as plain data, without the ops that nothing depends on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from mlir import ir

from mlir_rl.ir.bindings import ANY_OP, TAG, body_of, fresh_context, linalg_ops, run_passes, run_transform
from mlir_rl.ir.program import Program
from mlir_rl.reference.attributes import dtype_of, plain
from mlir_rl.reference.interval import Dtype

WEIGHT = "weight_number"
_IGNORED = (
    "cf.assert",
    "func.call",
    "vector.print",
    "memref.dealloc",
    "memref.prefetch",
    "bufferization.dealloc_tensor",
)
"""Only timers and printers are left to call, once a program has loaded."""
_UPDATES, _LOOKUPS = ("tensor.insert", "tensor.insert_slice"), ("tensor.extract", "tensor.extract_slice")
_UNTERMINATED = "scf.forall.in_parallel"
_INDEX_OPS = {
    **{f"index.{name}": f"arith.{name}i" for name in ("add", "sub", "mul", "and", "or", "xor", "shl", "cmp")},
    **{f"index.{op}{sign}": f"arith.{op}{sign}i" for op in ("div", "ceildiv", "rem", "max", "min") for sign in "su"},
    **{f"index.{name}": f"arith.{name}i" for name in ("floordivs", "shrs", "shru")},
    **dict.fromkeys(("index.constant", "index.bool.constant"), "arith.constant"),
    "index.casts": "arith.index_cast",
    "index.castu": "arith.index_castui",
}


class NoRuleError(Exception):
    """The interpreter cannot run what the message names."""


class Type(NamedTuple):
    shape: tuple[int, ...]
    """Negative where a size is dynamic."""
    dtype: Dtype
    is_memref: bool


@dataclass(eq=False)
class Node:
    """An op. Values are numbered throughout the function."""

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    types: tuple[Type, ...]
    attributes: dict[str, Any]
    blocks: tuple[Block, ...]

    @cached_property
    def reads(self) -> frozenset[int]:
        """Its operands, and what its regions use from outside."""
        return frozenset(self.operands).union(*(block.captured for block in self.blocks))

    @cached_property
    def writes_memory(self) -> bool:
        is_store = "atomic" in self.name or (not self.results and (not self.blocks or self.name == "linalg.generic"))
        return is_store or any(node.writes_memory for block in self.blocks for node in block.nodes)

    def walk(self) -> Iterator[Node]:
        yield self
        for block in self.blocks:
            for node in block.nodes:
                yield from node.walk()

    def groups(self) -> list[slice]:
        """Where each of its named groups of operands lies."""
        sizes = self.attributes["operandSegmentSizes"]
        return [slice(sum(sizes[:number]), sum(sizes[: number + 1])) for number in range(len(sizes))]


@dataclass(eq=False)
class Block:
    arguments: tuple[int, ...]
    nodes: tuple[Node, ...]
    terminator: Node

    @cached_property
    def defined(self) -> frozenset[int]:
        return frozenset(self.arguments).union(*(node.results for node in self.nodes))

    @cached_property
    def captured(self) -> frozenset[int]:
        return self.terminator.reads.union(*(node.reads for node in self.nodes)) - self.defined

    @cached_property
    def last_uses(self) -> dict[Node, list[int]]:
        """The values of this block that are no longer needed once each node has run."""
        found, needed = {}, set(self.terminator.reads)
        for node in reversed(self.nodes):
            found[node] = [value for value in node.reads - needed if value in self.defined]
            needed |= node.reads
        return found

    @cached_property
    def updates_in_place(self) -> dict[int, list[Node]]:
        """Of a for loop's body: for each carried tensor whose old contents no step needs, the nodes that touch it."""
        found = {}
        for position, value in enumerate(self.arguments[1:]):
            chain, older = [], set[int]()
            for node in self.nodes:
                if not older.isdisjoint(node.reads):
                    break
                if value in node.reads:
                    chain.append(node)
                    if node.name in _UPDATES and node.operands[1] == value != node.operands[0]:
                        older.add(value)
                        (value,) = node.results
                    elif node.name not in _LOOKUPS:
                        break
            else:
                yielded = self.terminator.operands
                if older and older.isdisjoint(yielded) and yielded.count(value) == 1 and yielded[position] == value:
                    found[position] = chain
        return found

    def leading_to(self, values: set[int] | frozenset[int]) -> list[Node]:
        """The nodes that write memory, or that `values` depend on."""
        kept, needed = [], set(values)
        for node in reversed(self.nodes):
            if node.writes_memory or not needed.isdisjoint(node.results):
                kept.append(node)
                needed |= node.reads
        return kept[::-1]


class Function(NamedTuple):
    body: Block
    globals: dict[str, Node]
    memrefs: frozenset[int]
    """The values that are memrefs."""


def read_function(program: Program) -> Function:
    """From the program as written, before it is given a calling convention."""
    with fresh_context():
        module = ir.Module.parse(program.code)
        ops = [op.operation for op in module.body.operations]
        function = next(op for op in ops if op.name == "func.func" and len(op.regions[0].blocks))
        top_level = list(body_of(function).operations)
        for number, weight in enumerate(program.signature.weights):
            top_level[weight.site or 0].attributes[WEIGHT] = ir.Attribute.parse(str(number))
        _simplify(function)
        reader = _Reader(program.code)
        globals_ = {op.attributes["sym_name"].value: reader.node(op) for op in ops if op.name == "memref.global"}
        return Function(reader.block(body_of(function)), globals_, frozenset(reader.memrefs))


def _simplify(function: ir.Operation) -> None:
    """Let upstream say what named linalg ops and affine ops mean."""
    tags = [op.attributes[TAG] for op in linalg_ops(function)]
    run_transform(
        function,
        f"%ops = transform.structured.match interface{{LinalgOp}} in %root : ({ANY_OP}) -> {ANY_OP}\n"
        f"transform.structured.generalize %ops : ({ANY_OP}) -> {ANY_OP}",
    )
    for op, tag in zip(linalg_ops(function), tags, strict=True):
        op.attributes[TAG] = tag
    run_passes(function, "affine-expand-index-ops,lower-affine")


class _Reader:
    def __init__(self, code: str) -> None:
        self._code = code
        self._numbers: dict[ir.Value, int] = {}
        self._attributes: dict[ir.Attribute, Any] = {}
        self.memrefs: set[int] = set()

    def block(self, block: ir.Block) -> Block:
        arguments = tuple(map(self._define, block.arguments))
        ops = [op.operation for op in block.operations]
        nodes = [self.node(op) for op in ops if op.name not in _IGNORED or len(op.results)]
        if block.owner.operation.name == _UNTERMINATED:
            return Block(arguments, tuple(nodes), Node("", (), (), (), {}, ()))
        whole = Block(arguments, tuple(nodes[:-1]), nodes[-1])
        return Block(arguments, tuple(whole.leading_to(whole.terminator.reads)), whole.terminator)

    def node(self, op: ir.Operation) -> Node:
        operands = tuple(self._numbers[value] for value in op.operands)
        if any(len(region.blocks) > 1 for region in op.regions):
            raise NoRuleError("branches between blocks")
        blocks = tuple(self.block(block) for region in op.regions for block in region.blocks)
        attributes = {name: self._plain(op.attributes[name]) for name in op.attributes}
        results, types = tuple(map(self._define, op.results)), tuple(_type(value.type) for value in op.results)
        return Node(_INDEX_OPS.get(op.name, op.name), operands, results, types, attributes, blocks)

    def _define(self, value: ir.Value) -> int:
        number = self._numbers[value] = len(self._numbers)
        if isinstance(value.type, ir.MemRefType | ir.UnrankedMemRefType):
            self.memrefs.add(number)
        return number

    def _plain(self, attribute: ir.Attribute) -> Any:
        if attribute not in self._attributes:
            self._attributes[attribute] = plain(attribute, self._code)
        return self._attributes[attribute]


def _type(type_: ir.Type) -> Type:
    shape = tuple(type_.shape) if isinstance(type_, ir.ShapedType) and type_.has_rank else ()
    return Type(shape, dtype_of(type_), isinstance(type_, ir.MemRefType | ir.UnrankedMemRefType))
