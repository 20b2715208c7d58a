"""Writing one `arith` or `math` op, in terms of others where upstream's lowering is missing or inexact.

Conversions to 16-bit floats are written out, since LLVM would call routines that few machines have.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from mlir_rl.compiler import vector_math
from mlir_rl.compiler.emitter import Emitter, Value, type_text
from mlir_rl.compiler.lanes import FLOATS, Lanes

_HALVES = ("bf16", "f16")
_MOVES = ("arith.select", "arith.bitcast", "arith.constant")
_FROM_INTEGER = ("arith.sitofp", "arith.uitofp")

_BY_DEFINITION: dict[str, Callable[..., Lanes]] = {
    "math.isnan": lambda x: _exactly_wide(x).compare("uno", 0.0),
    "math.isinf": lambda x: _size(x).compare("oeq", math.inf),
    "math.isfinite": lambda x: _size(x).compare("olt", math.inf),
    "math.isnormal": lambda x: (
        _size(x).compare("olt", math.inf) & _size(x).compare("oge", float(x.limits.smallest_normal))
    ),
    "math.clampf": lambda x, low, high: _same_type("arith.maximumf", _same_type("arith.minimumf", x, high), low),
}


def operate(emit: Emitter, name: str, operands: Sequence[Value], element: str, attributes: Mapping[str, str]) -> Value:
    """The op's result, of type `element`. The operands are all equally wide."""
    if expanded := expand(emit, name, operands, element, attributes):
        return expanded
    width = operands[0].width
    result = emit.op(
        f'"{name}"({", ".join(operand.name for operand in operands)}) '
        f"{{{', '.join(f'{key} = {value}' for key, value in attributes.items())}}} : "
        f"({', '.join(operand.type for operand in operands)}) -> {type_text(element, width)}"
    )
    return Value(result, element, width)


def expand(
    emit: Emitter, name: str, operands: Sequence[Value], element: str, attributes: Mapping[str, str]
) -> Value | None:
    """The op's result, or None if upstream lowers the op well."""
    if name in _MOVES:
        return None
    lanes = [Lanes(emit, operand) for operand in operands]
    source = lanes[0].element
    if name in _BY_DEFINITION and source in FLOATS:
        return _BY_DEFINITION[name](*lanes).value
    if name == "math.ipowi" and source == "index":
        integers = [each.cast("arith.index_cast", "i64").value for each in lanes]
        return emit.convert("arith.index_cast", operate(emit, name, integers, "i64", attributes), element)
    if name in ("arith.extf", "arith.truncf"):
        is_native = "bf16" not in (source, element) and (source, element) != ("f64", "f16")
        return None if is_native or not {source, element} <= set(FLOATS) else convert_float(lanes[0], element).value
    if "bf16" in (source, element) or (source == "f16" and name.startswith("math.")):
        # These need more than f32 if they are to round only once.
        wide = "f64" if name == "math.fma" or (name in _FROM_INTEGER and source not in ("i1", "i8", "i16")) else "f32"
        widened = [(convert_float(each, wide) if each.element in _HALVES else each).value for each in lanes]
        result = operate(emit, name, widened, wide if element in _HALVES else element, attributes)
        return convert_float(Lanes(emit, result), element).value if element in _HALVES else result
    return vector_math.expand(name, lanes[0])


def convert_float(x: Lanes, element: str) -> Lanes:
    """To a wider or a narrower float, rounding to the nearest."""
    if x.element == element:
        return x
    if x.element == "bf16":
        bits = x.as_integer().cast("arith.extui", "i32").op("arith.shli", 16)
        return convert_float(bits.cast("arith.bitcast", "f32"), element)
    if x.element == "f64" and element in _HALVES:
        return convert_float(_rounded_to_odd(x), element)
    if element == "bf16":
        bits = x.as_integer()
        rounded = bits.op("arith.addi", bits.op("arith.shrui", 16) & 1).op("arith.addi", 0x7FFF)
        chosen = x.compare("uno", 0.0).select(bits.like(x.bits_of(math.nan)), rounded)
        return chosen.op("arith.shrui", 16).cast("arith.trunci", "i16").cast("arith.bitcast", element)
    return x.cast("arith.extf" if FLOATS.index(element) > FLOATS.index(x.element) else "arith.truncf", element)


def _rounded_to_odd(x: Lanes) -> Lanes:
    """An f64 as an f32 whose last bit says whether any were lost, so that rounding it again is as good as once."""
    nearest = x.cast("arith.truncf", "f32")
    back, bits = nearest.cast("arith.extf", "f64"), nearest.as_integer()
    toward_zero = _size(back).compare("ogt", _size(x)).select(bits.op("arith.subi", 1), bits)
    return back.compare("one", x).select(toward_zero | 1, bits).cast("arith.bitcast", "f32")


def _exactly_wide(x: Lanes) -> Lanes:
    return convert_float(x, "f32") if x.element in _HALVES else x


def _size(x: Lanes) -> Lanes:
    return _exactly_wide(x).op("math.absf")


def _same_type(name: str, left: Lanes, right: Lanes) -> Lanes:
    return Lanes(left.emit, operate(left.emit, name, [left.value, right.value], left.element, {}))
