"""Errors that a user can cause and mend."""


class MlirRLError(Exception):
    """Bad input or a missing prerequisite. The message names the file and the cause."""


class ProgramError(MlirRLError):
    """A program cannot be read or run."""


class ScheduleError(MlirRLError):
    """A schedule is malformed, or illegal for its program."""


class CompileError(MlirRLError):
    """MLIR or LLVM refused a program."""
