"""Boolean constants in hexadecimal. MLIR 22 and older pack eight to a byte, and jaxlib's MLIR gives each a byte."""

import math
import re

import numpy as np

_LITERAL = re.compile(r'dense<"0x((?:[0-9A-Fa-f]{2})+)"> : (tensor<((?:[0-9]+x)*)i1>)')


def respelled(text: str, packed: bool) -> str:
    """The text with all such constants packed, or with none. Any of another length is left for the parser to judge."""

    def respell(match: re.Match[str]) -> str:
        data = np.frombuffer(bytes.fromhex(match[1]), np.uint8)
        count = math.prod(map(int, match[3].split("x")[:-1]))
        if packed and len(data) == count:
            data = np.packbits(data, bitorder="little")
        elif not packed and len(data) == -(-count // 8):
            data = np.unpackbits(data, count=count, bitorder="little")
        return f'dense<"0x{data.tobytes().hex()}"> : {match[2]}'

    return _LITERAL.sub(respell, text)
