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


def without_signs(module: ir.Module) -> ir.Module:
    """The module with signless integers, less the casts that then do nothing."""
    types = {value.type for op in walk(module) for value in (*op.operands, *op.results, *_arguments(op))}
    if any(signless(f" {type_}") != f" {type_}" for type_ in types):
        # With its locations, so that later errors still point into the user's text.
        module = ir.Module.parse(signless(module.operation.get_asm(enable_debug_info=True)))
    for op in walk(module):
        if op.name in SIGN_CASTS and [each.type for each in op.operands] == [each.type for each in op.results]:
            for result, operand in zip(op.results, op.operands, strict=True):
                result.replace_all_uses_with(operand)
            op.erase()
    return module


def _arguments(op: ir.Operation) -> list[ir.Value]:
    return [value for region in op.regions for block in region.blocks for value in block.arguments]
