"""Preparing quantized types for upstream's passes."""

import re
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from mlir_rl.importers.stablehlo.reading import walk

_UNSIGNED_STORAGE = re.compile(r"(?<=!quant\.uniform<)u(?=[0-9])")


def declare_unsigned_storage(module: Any) -> None:
    """The storage type `u8` parses as a signless integer, which upstream then extends as signed. `ui8` does not."""
    for op in walk(module):
        arguments = [value for region in op.regions for block in region.blocks for value in block.arguments]
        changed = [value for value in (*op.results, *arguments) if _UNSIGNED_STORAGE.search(str(value.type))]
        for value in changed:
            value.set_type(_unsigned(value.type))
        if op.name == "func.func":
            op.attributes["function_type"] = ir.TypeAttr.get(_unsigned(op.attributes["function_type"].value))
        elif op.name == "stablehlo.constant" and changed:
            stored = np.array(op.attributes["value"])
            op.attributes["value"] = ir.DenseElementsAttr.get(stored.view(f"u{stored.itemsize}"), signless=False)


def _unsigned(type_: Any) -> Any:
    return ir.Type.parse(_UNSIGNED_STORAGE.sub("ui", str(type_)))
