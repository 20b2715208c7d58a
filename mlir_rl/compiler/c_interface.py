"""The C header of an exported kernel, and the file of weights that its context reads."""

import hashlib
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from mlir_rl.compiler.pipeline import ENTRY
from mlir_rl.compiler.workspace import aligned
from mlir_rl.files import replacing
from mlir_rl.runtime.buffers import ALIGNMENT, Array
from mlir_rl.runtime.faults import BAD_INDEX, KIND_MASK, ZERO_DIVISOR
from mlir_rl.runtime.isa import NATIVE
from mlir_rl.runtime.linking import Memory
from mlir_rl.runtime.signature import Buffer, Signature

FORMAT_VERSION = 1
# Few C compilers have a bfloat16, so the caller passes its bits.
_C_TYPES = {"bfloat16": "uint16_t", "float16": "_Float16", "float32": "float", "float64": "double", "bool": "bool"}
_TEMPLATES = Environment(
    loader=PackageLoader("mlir_rl.compiler", "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def header(name: str, signature: Signature, memory: Memory, isa: str, parallel: bool) -> str:
    kinds = {"arg": signature.arguments, "weight": signature.weights, "result": signature.results}
    buffers = {f"{kind}{number}": each for kind, listed in kinds.items() for number, each in enumerate(listed)}
    *offsets, file_bytes = _offsets(signature)
    places = {
        f"weight{n}": f"({_pointer(signature.weights[n], 'weight')})(context->weights + {at})"
        for n, at in enumerate(offsets)
    }
    fault_offset = sum(memory.workspace + memory.kept)
    return _TEMPLATES.get_template("kernel.h.jinja").render(
        name=name,
        entry=f"{name}_{ENTRY}",
        cpu="the CPU that it ran on" if isa == NATIVE else isa,
        parallel=parallel,
        buffers=buffers,
        parameters=[_pointer(buffer, key) + key for key, buffer in buffers.items()],
        own_parameters=[_pointer(buffer, key) + key for key, buffer in buffers.items() if key not in places],
        from_context=[places.get(key, key) for key in buffers],
        results=signature.results,
        keeps_weights=bool(memory.kept),
        label=_label(signature),
        file_bytes=file_bytes if offsets else 0,
        fault_offset=fault_offset,
        alignment=ALIGNMENT,
        bad_index=BAD_INDEX,
        zero_divisor=ZERO_DIVISOR,
        kind_mask=KIND_MASK,
    )


def write_weight_file(path: Path, signature: Signature, weights: Sequence[Array]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(_label(signature).encode())
        *offsets, end = _offsets(signature)
        for offset, weight in zip(offsets, weights, strict=True):
            file.seek(offset)
            file.write(np.ascontiguousarray(weight).reshape(-1).view(np.uint8).data)
        file.truncate(end)


def _label(signature: Signature) -> str:
    """The file's first bytes. They tell it from one of another version, or with other weights' names or types."""
    layout = repr([(each.name, str(each)) for each in signature.weights])
    return f"mlir-rl weights {FORMAT_VERSION} {hashlib.sha256(layout.encode()).hexdigest()[:32]}"


def _offsets(signature: Signature) -> list[int]:
    """Of each weight in the file, and then of its end."""
    return list(accumulate((aligned(each.bytes) for each in signature.weights), initial=ALIGNMENT))


def _pointer(buffer: Buffer, name: str) -> str:
    element = _C_TYPES.get(buffer.dtype.name, f"{buffer.dtype.name}_t")
    return f"{'' if name.startswith('result') else 'const '}{element} *"
