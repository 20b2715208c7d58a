"""Ops that MLIR 19 and its neighbours spelled otherwise, rewritten in the text with every line left in its place."""

import re
from collections.abc import Callable

_ALIAS = re.compile(r"^[ \t]*(![\w$.]+)[ \t]*=[ \t]*(.*?)[ \t]*(?://.*)?\r?$", re.MULTILINE)
_SHAPED = re.compile(r"(?:tensor|memref|vector)<\s*((?:(?:\d+|[?*])\s*x\s*)*)(\w+)")
_TYPE = r"(?:![\w$.]+|(?:tensor|memref|vector)<(?:[^<>]|->|<(?:[^<>]|->)*+>)*+>)"
_VALUE = r"%[\w$.#-]+"
_ATTRIBUTES = r"(?:\s*\{[^{}]*\})?"

_RENAMED = {
    "tensor.pack": "linalg.pack",
    "tensor.unpack": "linalg.unpack",
    "bufferization.to_memref": "bufferization.to_buffer",
    "arith.maxf": "arith.maximumf",
    "arith.minf": "arith.minimumf",
}
_FUNCTIONS = {"max_signed": "max", "min_signed": "min"}

_SPELLINGS = {
    **_RENAMED,
    "bufferization.to_memref": "bufferization.to_buffer %t : tensor<...> to memref<...>",
    **{
        f"linalg.{batch}matmul_transpose_{side}": f"linalg.{batch}matmul indexing_maps = [...]"
        for batch in ("", "batch_")
        for side in "ab"
    },
    "linalg.elemwise_unary": "linalg.exp and its like, or linalg.elementwise, on operands of one type",
    "linalg.elemwise_binary": "linalg.add and its like, or linalg.elementwise, on operands of one type",
    "linalg.init_tensor": "tensor.empty() : tensor<...>",
    "linalg.pad_tensor": "tensor.pad",
    "linalg.tensor_collapse_shape": "tensor.collapse_shape",
    "linalg.tensor_expand_shape": "tensor.expand_shape",
    "memref.tensor_store": "bufferization.materialize_in_destination",
    "scf.foreach_thread": "scf.forall",
    "vector.splat": "vector.broadcast %x : f32 to vector<...>",
    "vector.extractelement": "vector.extract %v[%i] : f32 from vector<...>",
    "vector.insertelement": "vector.insert %x, %v[%i] : f32 into vector<...>",
    "vector.matrix_multiply": "vector.contract",
    "vector.flat_transpose": "vector.transpose",
}


def spelling_hint(line: str) -> str:
    """Today's spelling of an old op on the line of an error, as the end of that error's message."""
    names = (name for name in re.findall(r"[a-z]+\.\w+", line) if name in _SPELLINGS)
    return next((f"; in MLIR 22, {name} is written {_SPELLINGS[name]}" for name in names), "")


def modernized(code: str) -> str:
    """Only text that today's parser refuses is changed."""
    aliases = dict(_ALIAS.findall(code))

    def parts(type_: str) -> tuple[str, str]:
        """The sizes, each followed by an x, and the element type."""
        found = _SHAPED.match(
            re.sub(r"![\w$.]+", lambda name: aliases.get(name[0], name[0]), aliases.get(type_, type_))
        )
        return ("".join(found[1].split()), found[2]) if found else ("", type_)

    def tensor(type_: str) -> str:
        return f"tensor<{''.join(parts(type_))}>"

    def expansion(match: re.Match[str]) -> str:
        sizes = parts(match[3])[0]
        if "?" in sizes:
            return match[0]
        return f"{match[1]} output_shape [{', '.join(sizes.split('x')[:-1])}]{match[2]}"

    def mapper(match: re.Match[str]) -> str:
        inputs, output, arguments = match.groups("")[1:]
        if arguments.count("%") != inputs.count("%"):
            return match[0]
        return f"{match[1]}{arguments}{', ' * bool(inputs)}%mapped.init: {parts(output)[1]}"

    rules: dict[str, Callable[[re.Match[str]], str]] = {
        rf"({'|'.join(map(re.escape, _RENAMED))})(?=\s+%|\"\()": lambda match: _RENAMED[match[1]],
        r"linalg\.(batch_)?matmul_transpose_([ab])(?=\s*(?:\{|ins\b))": _transposed_product,
        r"linalg\.elemwise_(unary|binary)(\s*\{[^{}]*\})?(?=\s*ins\b)": _elementwise,
        rf"(bufferization\.to_buffer\s+{_VALUE}(?:\s+read_only)?{_ATTRIBUTES}\s*:\s*)((?>{_TYPE}))(?!\s*to\b)": (
            lambda match: f"{match[1]}{tensor(match[2])} to {match[2]}"
        ),
        rf"bufferization\.to_tensor\s+{_VALUE}[\w\s]*{_ATTRIBUTES}\s*:\s*((?>{_TYPE}))(?!\s*to\b)": (
            lambda match: f"{match[0]} to {tensor(match[1])}"
        ),
        rf"vector\.splat(\s+{_VALUE}\s*:\s*)({_TYPE})": lambda m: f"vector.broadcast{m[1]}{parts(m[2])[1]} to {m[2]}",
        rf"(\.expand_shape\s+{_VALUE}\s*\[[][\d\s,]*\])({_ATTRIBUTES}\s*:\s*{_TYPE}\s*into\s*({_TYPE}))": expansion,
        rf"(linalg\.map\s+(?:ins\s*\(([^():]*):[^()]*\)\s*)?outs\s*\([^():]*:\s*({_TYPE})\s*\){_ATTRIBUTES}\s*\()"
        r"([^()]*)(?=\))": mapper,
    }
    for pattern, rewrite in rules.items():
        code = re.sub(pattern, rewrite, code)
    return code


def _transposed_product(match: re.Match[str]) -> str:
    batch = "b, " if match[1] else ""
    operands = ("k, m", "k, n", "m, n") if match[2] == "a" else ("m, k", "n, k", "m, n")
    maps = ", ".join(f"affine_map<({batch}m, n, k) -> ({batch}{indices})>" for indices in operands)
    return f"linalg.{match[1] or ''}matmul indexing_maps = [{maps}]"


def _elementwise(match: re.Match[str]) -> str:
    attributes = match[2] or ""
    named = re.search(r"nary_fn<(\w+)>", attributes)
    function = named[1] if named else {"unary": "exp", "binary": "add"}[match[1]]
    return f"linalg.{_FUNCTIONS.get(function, function)}" + "\n" * attributes.count("\n")
