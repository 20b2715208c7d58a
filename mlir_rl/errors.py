"""Errors that a user can cause and mend."""


class MlirRLError(Exception):
    """Bad input or a missing prerequisite. The message names the file and the cause."""


class ProgramError(MlirRLError):
    """A program cannot be read or run."""


class ScheduleError(MlirRLError):
    """A schedule is malformed, or illegal for its program."""


class CompileError(MlirRLError):
    """MLIR or LLVM refused a program."""


class KernelError(MlirRLError):
    """A kernel's arguments led it to an operation that has no result. The kernel stays usable."""


class KernelIndexError(KernelError, IndexError):
    """An index or a slice was out of range."""


class KernelDivisionError(KernelError, ZeroDivisionError):
    """An integer was divided by zero."""


class MismatchError(MlirRLError):
    """A kernel does not give what the framework that its program came from gave."""


class BudgetSpentError(RuntimeError):
    """An agent under evaluation has no measurements left. It is no `MlirRLError`, which agents catch to try again."""


def refuse_newer(path: object, version: int, newest: int, kind: type[MlirRLError] = MlirRLError) -> None:
    """For a stored file that a later release wrote."""
    if version > newest:
        raise kind(f"{path}: it is in format {version}, and this release reads up to {newest}; upgrade mlir-rl")
