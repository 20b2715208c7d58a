"""How compiled code reports a bad index or a division by zero: by a code in one word of its workspace."""

from dataclasses import dataclass, field

from mlir_rl.errors import KernelDivisionError, KernelError, KernelIndexError

BAD_INDEX, ZERO_DIVISOR = 1, 2
KIND_MASK = 3
"""A code's low bits are its kind. The word is 0 after a call without a fault."""
WORD_TYPE = "memref<i32>"

_ERRORS = {BAD_INDEX: KernelIndexError, ZERO_DIVISOR: KernelDivisionError}
_HIGHEST_CODE = 1 << 30


@dataclass
class Faults:
    """The faults that a program can meet."""

    causes: dict[int, str] = field(default_factory=dict)

    def add(self, kind: int, cause: str) -> int:
        """A new code. Earlier ones are higher and the highest is kept, since a fault may bring about later ones."""
        code = _HIGHEST_CODE - len(self.causes) * (KIND_MASK + 1) + kind
        self.causes[code] = cause
        return code

    def error(self, code: int, origin: str) -> KernelError:
        return _ERRORS[code & KIND_MASK](f"{origin}: {self.causes[code]}")
