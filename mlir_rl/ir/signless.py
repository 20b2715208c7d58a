"""Taking the signs off integer types, which only a program's signature keeps."""

import re

from mlir import ir

from mlir_rl.ir.bindings import walk

SIGN_CASTS = ("tensor.bitcast", "builtin.unrealized_conversion_cast")
# Strings and symbols are matched first, so that they stay as they are.
_SIGN = re.compile(r'("[^"\n]*"|@[\w$.-]+)|(?<=[x<( ])[su](?=i\d+\b)')


def signless(text: str) -> str:
    """Printed MLIR, with `ui8` and `si8` as `i8`. The bindings cannot replace a type inside attributes."""
    return _SIGN.sub(r"\1", text)


def without_signs(module: ir.Module, printed: str) -> ir.Module:
    """The module with signless integers, less the casts that then do nothing."""
    if (text := signless(printed)) != printed:
        module = ir.Module.parse(text)
    for op in walk(module):
        if op.name in SIGN_CASTS and [each.type for each in op.operands] == [each.type for each in op.results]:
            for result, operand in zip(op.results, op.operands, strict=True):
                result.replace_all_uses_with(operand)
            op.erase()
    return module
