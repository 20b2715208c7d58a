"""Programs that pass on little of what their first ops compute: masked, saturated and quantized ones."""

from mlir_rl.ir.program import Program

_CAUSAL = "linalg.index 0 : index; linalg.index 1 : index; arith.cmpi sle, %1, %0 : index"
_MASKED = _CAUSAL + "; arith.constant {}; arith.select %2, %x, %3"
_QUANTIZED = (
    "arith.constant {}; arith.mulf %x, %0; math.roundeven %1; arith.constant 127.0; arith.minimumf %2, %3; "
    "arith.constant -128.0; arith.maximumf %4, %5; arith.fptosi %6 : f32 to i8"
)
_EPILOGUES = {
    "masked_1e9": ("f32", _MASKED.format("-1.0e9")),
    "masked_lowest": ("f32", _MASKED.format("0xFF7FFFFF")),
    "masked_infinity": ("f32", _MASKED.format("0xFF800000")),
    "masked_by_adding": (
        "f32",
        _CAUSAL + "; arith.constant 0.0; arith.constant -1.0e9; arith.select %2, %3, %4; arith.addf %x, %5",
    ),
    "saturated_tanh": ("f32", "arith.constant 50.0; arith.mulf %x, %0; math.tanh %1"),
    "saturated_sigmoid": (
        "f32",
        "arith.constant -20.0; arith.mulf %x, %0; math.exp %1; arith.constant 1.0; arith.addf %2, %3; "
        "arith.divf %3, %4",
    ),
    "saturated_clamp": ("f32", "arith.constant 0.01; arith.minimumf %x, %0; arith.negf %0; arith.maximumf %1, %2"),
    "saturated_threshold": (
        "f32",
        "arith.constant 1.0e6; arith.subf %x, %0; arith.constant 0.0; arith.maximumf %1, %2",
    ),
    "saturated_offset": ("f32", "arith.constant 1.0e9; arith.addf %x, %0"),
    "saturated_sign": ("f32 f32 i1", "arith.constant 0.0; arith.cmpf ogt, %x, %0"),
    "saturated_reciprocal": ("f32", "arith.constant 1.0; arith.divf %0, %x"),
    "quantized_result": ("f32 f32 i8", _QUANTIZED.format("4.0")),
    "quantized_coarsely": ("f32 f32 i8", _QUANTIZED.format("0.01")),
    "quantized_to_half": ("f32 f32 f16", "arith.truncf %x : f32 to f16"),
    "quantized_brain_floats": ("bf16", "math.absf %x"),
    "quantized_bytes": (
        "i8 i32 i8",
        "arith.constant 8; arith.shrsi %x, %0; arith.constant 127; arith.minsi %1, %2; arith.constant 0; "
        "arith.maxsi %3, %4; arith.trunci %5 : i32 to i8",
    ),
}

NAMES = tuple(_EPILOGUES)


def lossy_program(name: str, rows: int = 70, depth: int = 100, columns: int = 70) -> Program:
    return after_matmul(*_EPILOGUES[name], (rows, depth, columns), name)


def after_matmul(types: str, epilogue: str, sizes: tuple[int, int, int], name: str = "program") -> Program:
    """A fill, a matmul and one elementwise op.

    `types` are those of the factors, the product and the result, or one for all. `epilogue` is ops on the product's
    element `%x`, between semicolons. They define `%0`, `%1` and so on, and have the product's type unless they say.
    """
    factor, product, result = (types.split() * 3)[:3]
    body = [op if " : " in op else f"{op} : {product}" for op in epilogue.split("; ")]
    rows, depth, columns = sizes
    left, right = f"tensor<{rows}x{depth}x{factor}>", f"tensor<{depth}x{columns}x{factor}>"
    inner, outer = (f"tensor<{rows}x{columns}x{element}>" for element in (product, result))
    lines = "\n".join(f"    %{number} = {op}" for number, op in enumerate(body))
    text = f"""#same = affine_map<(i, j) -> (i, j)>
func.func @main(%a: {left}, %b: {right}) -> {outer} {{
  %zero = arith.constant {"0" if product.startswith("i") else "0.0"} : {product}
  %blank = tensor.empty() : {inner}
  %start = linalg.fill ins(%zero : {product}) outs(%blank : {inner}) -> {inner}
  %product = linalg.matmul ins(%a, %b : {left}, {right}) outs(%start : {inner}) -> {inner}
  %place = tensor.empty() : {outer}
  %result = linalg.generic {{indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}}
      ins(%product : {inner}) outs(%place : {outer}) {{
  ^bb0(%x: {product}, %out: {result}):
{lines}
    linalg.yield %{len(body) - 1} : {result}
  }} -> {outer}
  return %result : {outer}
}}"""
    return Program.from_text(text, name=name)
