"""Evaluating an op's expressions for one cell of a register tile."""

from collections.abc import Callable, Sequence

from mlir_rl.compiler.cells import Cell, RegisterTile
from mlir_rl.compiler.emitter import Emitter, Value, type_text
from mlir_rl.compiler.vector_math import expand
from mlir_rl.ir.expr import Access, Apply, Carried, Constant, Expr, Position, postorder

# A multiply and an add become one FMA only with `contract`. `nsz` spares min and max from ordering -0 and +0.
_FAST_MATH = {
    **dict.fromkeys(("arith.addf", "arith.subf", "arith.mulf"), "contract"),
    **dict.fromkeys(("arith.maximumf", "arith.minimumf", "arith.maxnumf", "arith.minnumf"), "nsz"),
}


class Body:
    def __init__(self, emit: Emitter, tile: RegisterTile, load: Callable[[Access, Cell], Value]) -> None:
        self._emit, self._tile, self._load = emit, tile, load
        self._orders: dict[tuple[Expr, ...], list[Expr]] = {}

    def evaluate(self, roots: tuple[Expr, ...], cell: Cell, carried: Sequence[Value] = ()) -> list[Value]:
        """The value of each root, as wide as the cell. Values stay scalar until they meet a vector."""
        if roots not in self._orders:
            self._orders[roots] = postorder(roots)
        values: dict[Expr, Value] = {}
        for node in self._orders[roots]:
            match node:
                case Apply():
                    values[node] = apply(self._emit, node, [values[operand] for operand in node.operands])
                case Access():
                    values[node] = self._load(node, cell)
                case Carried():
                    values[node] = carried[node.slot]
                case Constant():
                    values[node] = Value(self._emit.constant(node.attribute), node.type)
                case Position():
                    values[node] = self._position(node, cell)
        return [self._emit.broadcast(values[root], cell.width) for root in roots]

    def _position(self, node: Position, cell: Cell) -> Value:
        emit, tile = self._emit, self._tile
        if cell.width and tile.vector_loop in node.index.loops:
            value = tile.vector_index(emit, node.index, cell, "i64")
        else:
            value = Value(emit.integer(tile.scalar_index(emit, node.index, cell)), "i64")
        return emit.convert("arith.index_cast", value, "index")


def apply(emit: Emitter, node: Apply, operands: Sequence[Value]) -> Value:
    width = max(operand.width for operand in operands)
    operands = [emit.broadcast(operand, width) for operand in operands]
    if expanded := expand(emit, node.name, operands[0]):
        return expanded
    attributes = dict(node.attributes)
    if node.name in _FAST_MATH:
        attributes["fastmath"] = f"#arith.fastmath<{_FAST_MATH[node.name]}>"
    name = emit.op(
        f'"{node.name}"({", ".join(operand.name for operand in operands)}) '
        f"{{{', '.join(f'{key} = {value}' for key, value in attributes.items())}}} : "
        f"({', '.join(operand.type for operand in operands)}) -> {type_text(node.type, width)}"
    )
    return Value(name, node.type, width)


def fold(emit: Emitter, combiner: Apply, vectors: Sequence[Value]) -> Value:
    """Combine all lanes of all `vectors` into a scalar, pairwise."""
    pending = list(vectors)
    while len(pending) > 1:
        pending = [*pending[2:], apply(emit, combiner, pending[:2])]
    total = pending[0]
    while total.width > 1:
        half = total.width // 2
        total = apply(emit, combiner, [emit.shuffle(total, total, range(start, start + half)) for start in (0, half)])
    return Value(emit.op(f"vector.extract {total.name}[0] : {total.element} from {total.type}"), total.element)
