"""Reading one `linalg.generic`: its loops, its accesses and its body."""

from collections.abc import Callable, Sequence

from mlir import ir

from mlir_rl.ir.aliasing import input_count, may_alias
from mlir_rl.ir.bindings import body_of, defining_op, has_static_strides, shape_and_element, users, walk
from mlir_rl.ir.compute import MAX_LOOPS, Compute, Loop
from mlir_rl.ir.expr import Access, Apply, Carried, Constant, Expr, Position, Tensor
from mlir_rl.ir.index import Index, digit, loop_index, weighted_sum
from mlir_rl.ir.operation import ARITHMETIC

_ARITHMETIC_OF = {"add": "+", "sub": "-", "mul": "*", "div": "/", "exp": "exp"}
_FREE = ("constant", "index_cast", "index_castui", "bitcast")
_ELEMENTS = ("f16", "bf16", "f32", "f64", "i1", "i8", "i16", "i32", "i64", "index")


class UnschedulableError(Exception):
    """The op runs as it is. The message says why."""


def outer_values(op: ir.Operation) -> list[ir.Value]:
    """The op's operands, then each value from outside that its body uses."""
    inner = walk(op)
    own = {value for nested in inner for value in nested.results}
    own.update(value for n in inner for region in n.regions for block in region.blocks for value in block.arguments)
    captured = dict.fromkeys(value for nested in inner[1:] for value in nested.operands if value not in own)
    return [*op.operands, *captured]


class Generic:
    def __init__(self, op: ir.Operation, tensor_of: Callable[[ir.Value], Tensor]) -> None:
        self.op = op
        self.tensor_of = tensor_of
        self.input_count = input_count(op)
        maps = [attribute.value for attribute in op.attributes["indexing_maps"]]
        self.accesses = [
            Access(tensor_of(operand), tuple(_index(result) for result in map_.results))
            for operand, map_ in zip(op.operands, maps, strict=True)
        ]
        extents = {
            index.loop: size
            for access in self.accesses
            for index, size in zip(access.indices, access.tensor.shape, strict=True)
        }
        reduction = ir.Attribute.parse("#linalg.iterator_type<reduction>")
        self.loops = tuple(
            Loop(extents[loop], kind == reduction) for loop, kind in enumerate(op.attributes["iterator_types"])
        )
        self.stores = tuple(
            Access(tensor_of(value), access.indices)
            for value, access in zip(self.written, self.accesses[self.input_count :], strict=True)
        )

    @property
    def written(self) -> list[ir.Value]:
        return list(self.op.results) or list(self.op.operands)[self.input_count :]

    @property
    def loads(self) -> tuple[Access, ...]:
        """The shaped operands that the body reads."""
        operands = zip(self.accesses, self.op.operands, body_of(self.op).arguments, strict=True)
        return tuple(a for a, value, argument in operands if isinstance(value.type, ir.ShapedType) and users(argument))

    def arithmetic(self) -> dict[str, int]:
        counts = dict.fromkeys(ARITHMETIC, 0)
        for op in walk(self.op):
            dialect, _, name = op.name.partition(".")
            if dialect in ("arith", "math") and name not in _FREE:
                counts[_ARITHMETIC_OF.get(name[:3], "other")] += 1
        return counts

    def compute(self) -> Compute:
        self._check_loops()
        self._check_overlap()
        # A loop that no output follows carries a dependence, whatever its declared kind.
        spanned = self.stores[0].loops
        loops = tuple(Loop(loop.extent, number not in spanned) for number, loop in enumerate(self.loops))
        leaves = [self._leaf(value, access) for value, access in zip(self.op.operands, self.accesses, strict=True)]
        if any(loop.reduction for loop in loops):
            carried = tuple(Carried(slot, store.type) for slot, store in enumerate(self.stores))
            updates = self._body([*leaves[: self.input_count], *carried])
            compute = Compute(loops, self.stores, carried, tuple(leaves[self.input_count :]), updates)
        else:
            compute = Compute(loops, self.stores, self._body(leaves))
        return compute.without_unit_loops()

    def _check_loops(self) -> None:
        extents = [loop.extent for loop in self.loops]
        if len(extents) > MAX_LOOPS:
            raise UnschedulableError(f"it has {len(extents)} loops, and the limit is {MAX_LOOPS}")
        if 0 in extents:
            raise UnschedulableError("one of its loops is empty")
        for store in self.stores:
            spanned = [index.loop for index, size in zip(store.indices, store.tensor.shape, strict=True) if size > 1]
            if None in spanned or len(set(spanned)) < len(spanned):
                raise UnschedulableError(f"the output {store} is not indexed by distinct loops")
            if any(extents[loop] > 1 for loop in store.loops ^ self.stores[0].loops):
                raise UnschedulableError("its outputs follow different loops")
        for access in self.accesses:
            if access.type not in _ELEMENTS:
                raise UnschedulableError(f"it works on {access.type}")
            if any(divides_negative(index, extents) for index in access.indices):
                raise UnschedulableError(f"{access} divides an index that can be negative")

    def _check_overlap(self) -> None:
        """An op that reads what it writes, other than element by element, depends on its loop order."""
        memrefs = [(n, value) for n, value in enumerate(self.op.operands) if isinstance(value.type, ir.MemRefType)]
        elementwise = all(loop.extent == 1 or n in self.stores[0].loops for n, loop in enumerate(self.loops))
        for position, memref in memrefs:
            if not has_static_strides(memref.type):
                raise UnschedulableError(f"{memref.type} has dynamic strides")
            for other, output in memrefs:
                same_element = (
                    elementwise and position < self.input_count and self.accesses[position] == self.accesses[other]
                )
                if other >= self.input_count and other != position and not same_element and may_alias(memref, output):
                    raise UnschedulableError("an operand may share memory with an output")

    def _leaf(self, value: ir.Value, access: Access) -> Expr:
        op = defining_op(value)
        if op is not None and op.name == "arith.constant":
            attribute = op.attributes["value"]
            if not isinstance(value.type, ir.ShapedType):
                return Constant(str(attribute), access.type)
            if isinstance(attribute, ir.DenseElementsAttr) and attribute.is_splat:
                return Constant(str(attribute.get_splat_value()), access.type)
        return access

    def _body(self, arguments: Sequence[Expr]) -> tuple[Expr, ...]:
        block = body_of(self.op)
        known: dict[ir.Value, Expr] = dict(zip(block.arguments, arguments, strict=True))

        def expr(value: ir.Value) -> Expr:
            if value not in known:
                _check_scalar(value.type)
                known[value] = self._leaf(value, Access(self.tensor_of(value), ()))
            return known[value]

        *ops, terminator = (op.operation for op in block.operations)
        for op in ops:
            if op.name == "linalg.index":
                known[op.result] = Position(loop_index(op.attributes["dim"].value))
            elif not op.name.startswith(("arith.", "math.")) or len(op.results) != 1:
                raise UnschedulableError(f"its body holds {op.name}")
            elif op.name != "arith.constant":
                _check_scalar(op.result.type)
                attributes = tuple((name, str(op.attributes[name])) for name in op.attributes)
                known[op.result] = Apply(op.name, tuple(map(expr, op.operands)), str(op.result.type), attributes)
        return tuple(map(expr, terminator.operands))


def _check_scalar(type_: ir.Type) -> None:
    if str(type_) not in _ELEMENTS:
        raise UnschedulableError(f"its body works on {shape_and_element(type_)[1]}")


def divides_negative(index: Index, extents: Sequence[int]) -> bool:
    return any(t.inner.bounds(extents)[0] < 0 or divides_negative(t.inner, extents) for t, _ in index.digits)


def _index(expr: ir.AffineExpr) -> Index:
    if isinstance(expr, ir.AffineDimExpr):
        return loop_index(expr.position)
    if isinstance(expr, ir.AffineConstantExpr):
        return Index((), expr.value)
    if isinstance(expr, ir.AffineBinaryExpr):
        left, right = _index(expr.lhs), _index(expr.rhs)
        if isinstance(expr, ir.AffineAddExpr):
            return weighted_sum([(left, 1), (right, 1)])
        if isinstance(expr, ir.AffineMulExpr) and not right.terms:
            return weighted_sum([(left, right.offset)])
        if right.offset > 0 and not right.terms:
            if isinstance(expr, ir.AffineModExpr):
                return digit(left, 1, right.offset)
            rounding = right.offset - 1 if isinstance(expr, ir.AffineCeilDivExpr) else 0
            return digit(left._replace(offset=left.offset + rounding), right.offset, 0)
    raise UnschedulableError(f"the index {expr} is not affine in its loops")
