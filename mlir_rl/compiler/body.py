"""Evaluating an op's expressions for one cell of a register tile."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from mlir import ir

from mlir_rl.compiler.arithmetic import convert_float, operate
from mlir_rl.compiler.cells import Cell, RegisterTile
from mlir_rl.compiler.emitter import Emitter, Value
from mlir_rl.compiler.extrema import EXTREMA, against_constant, extremum
from mlir_rl.compiler.lanes import Lanes
from mlir_rl.ir.expr import Access, Apply, Carried, Constant, Expr, Position, postorder

# A multiply and an add become one FMA only with `contract`. `maxnumf` and `minnumf` may give either zero.
_FAST_MATH = {
    **dict.fromkeys(("arith.addf", "arith.subf", "arith.mulf"), "contract"),
    **dict.fromkeys(("arith.maxnumf", "arith.minnumf"), "nsz"),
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
    if node.name in EXTREMA:
        return _extremum(node, *(Lanes(emit, operand) for operand in operands)).value
    attributes = dict(node.attributes)
    if node.name in _FAST_MATH:
        attributes["fastmath"] = f"#arith.fastmath<{_FAST_MATH[node.name]}>"
    return operate(emit, node.name, operands, node.type, attributes)


def _extremum(node: Apply, a: Lanes, b: Lanes) -> Lanes:
    if node.type not in ("f32", "f64"):
        wide = _extremum(replace(node, type="f32"), convert_float(a, "f32"), convert_float(b, "f32"))
        return convert_float(wide, node.type)
    for x, bound, operand in ((a, b, node.operands[1]), (b, a, node.operands[0])):
        if isinstance(operand, Constant) and not math.isnan(number := ir.Attribute.parse(operand.attribute).value):
            return against_constant(node.name, x, bound, number)
    # An accumulator goes first, where the fewest instructions wait for it.
    return extremum(node.name, b, a) if isinstance(node.operands[1], Carried) else extremum(node.name, a, b)


def combine(emit: Emitter, combiner: Apply, partials: Sequence[Value]) -> Value:
    """Two partial results as one. They stand in for the combiner's own operands, of which one may be a constant."""
    return apply(emit, replace(combiner, operands=(Carried(0, combiner.type),) * 2), partials)


def fold(emit: Emitter, combiner: Apply, vectors: Sequence[Value]) -> Value:
    """Combine all lanes of all `vectors` into a scalar, pairwise."""
    pending = list(vectors)
    while len(pending) > 1:
        pending = [*pending[2:], combine(emit, combiner, pending[:2])]
    total = pending[0]
    while total.width > 2:
        half = total.width // 2
        total = combine(emit, combiner, [emit.shuffle(total, total, range(start, start + half)) for start in (0, half)])
    # The last step is on scalars, since a shuffle down to one lane can abort LLVM's VectorCombine pass.
    lanes = (emit.op(f"vector.extract {total.name}[{lane}] : {total.element} from {total.type}") for lane in (0, 1))
    return combine(emit, combiner, [Value(name, total.element) for name in lanes])
