"""An evaluation as it is stored. It holds each program and schedule, so anyone can replay it."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, PositiveInt, TypeAdapter, ValidationError

from mlir_rl.errors import MlirRLError, refuse_newer
from mlir_rl.files import AnyPath, read_json, write_text
from mlir_rl.measure.job import Status

FORMAT_VERSION = 1
FILE_NAME = "evaluation.json"
SUBJECT, PYTORCH, ALL = "subject", "pytorch", "all"
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Spread = tuple[_Positive, _Positive]
"""The lowest and the highest ratio among the turns."""
_Valid = TypeVar("_Valid")


class Outcome(BaseModel):
    status: Status
    detail: str = ""
    schedule: str
    """It is empty where an agent failed to give one."""
    time_ns: PositiveInt | None
    root_time_ns: PositiveInt | None = None
    """Timed in turns with this schedule."""
    speedup: _Positive | None
    speedup_spread: _Spread | None = None
    measurements: int
    """How many schedules were measured to choose this one."""
    progress: list[tuple[PositiveInt, _Positive]] = []
    """Each speedup that was the best so far, as the search measured it, with the measurements spent by then."""


class Calls(BaseModel):
    """Our kernel and eager PyTorch, called from Python in turns."""

    our_time_ns: _Positive
    pytorch_time_ns: _Positive
    spread: _Spread | None = None


class Row(Outcome):
    name: str
    family: str
    program: str
    flops: int
    bytes: int
    baselines: dict[str, Outcome]
    calls: Calls | None

    def speedups(self) -> dict[str, float | None]:
        """Of everything that was tried on this program. None is a failure."""
        found = {SUBJECT: self.speedup} | {name: outcome.speedup for name, outcome in self.baselines.items()}
        if self.calls and self.speedup:  # PyTorch took turns with our kernel, and that with the root
            found[PYTORCH] = self.speedup * self.calls.our_time_ns / self.calls.pytorch_time_ns
        return found


class Mean(BaseModel):
    """A geometric mean over the programs that did not fail, with its 95% confidence interval."""

    geomean: _Positive | None
    low: _Positive | None
    high: _Positive | None
    count: int
    failures: int
    worst: _Positive | None = None
    cap: _Positive | None = None
    """The most that one ratio counts for, if there is such a limit."""


class Evaluation(BaseModel):
    format: Literal[1]
    subject: str
    agent: str | None = None
    """Evaluations that share it are seeds of one agent."""
    measurements: PositiveInt | None = None
    """The budget for each program."""
    checkpoint_sha256: str | None
    machine: str
    versions: dict[str, str]
    threads: PositiveInt
    seed: int
    peak_gflops: _Positive
    peak_gibps: _Positive
    speedups: dict[str, dict[str, Mean]]
    """By family, and then by contender."""
    pytorch_over_ours: dict[str, Mean]
    benchmarks: list[Row] = Field(min_length=1)

    @property
    def budget(self) -> int:
        """A file of the first release does not state it."""
        return self.measurements or max(1, *(row.measurements for row in self.benchmarks))

    def write(self, path: AnyPath) -> None:
        write_text(Path(path), self.model_dump_json(indent=2) + "\n")


def read_evaluation(path: Path) -> Evaluation:
    return validated(Evaluation, read_json(path), path)


def validated(kind: type[_Valid], contents: Any, path: Path) -> _Valid:
    version = contents.get("format") if isinstance(contents, dict) else None
    if isinstance(version, int):
        refuse_newer(path, version, FORMAT_VERSION)
    try:
        return TypeAdapter(kind).validate_python(contents)
    except ValidationError as error:
        first = error.errors()[0]
        raise MlirRLError(f"{path}: {'.'.join(map(str, first['loc'])) or 'its contents'}: {first['msg']}") from None
