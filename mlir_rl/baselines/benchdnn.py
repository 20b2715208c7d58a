"""Running oneDNN's `benchdnn`, and reading what it prints."""

import logging
import math
import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlir_rl.baselines.problem import Problem, recognize
from mlir_rl.files import AnyPath

if TYPE_CHECKING:
    from mlir_rl.ir.program import Program

__all__ = [
    "check_correctness_benchdnn",
    "derive_benchdnn_problem",
    "measure_runtime_benchdnn",
    "parse_benchdnn_correctness_check",
    "parse_benchdnn_perf_stats",
]

HOW_TO_GET = "build the benchdnn target of oneDNN (tests/benchdnn), and pass --benchdnn"
_TEMPLATE_NAMES = {"%0time%": "avg_time", "%-time%": "min_time"}
_PERF_ROW = re.compile(r"^\s*(Output template: *)?(perf,.*?)\s*$", re.MULTILINE)

_log = logging.getLogger(__name__)


def parse_benchdnn_correctness_check(stdout: str) -> bool:
    """Whether the one case passed. A failing case prints its line again in the summary."""
    lines = {line.strip() for line in stdout.removeprefix("\ufeff").splitlines() if "__REPRO:" in line}
    if len(lines) != 1:
        raise ValueError(f"expected benchdnn to report one case on a __REPRO line, and it reported {len(lines)}")
    line = lines.pop()
    status = re.match(r"[0-9]+:([A-Z_]+)\b", line)
    if not status:
        raise ValueError(f"expected a line that starts with N:STATUS, not {line[:80]!r}")
    return status[1] == "PASSED"


def parse_benchdnn_perf_stats(stdout: str) -> dict[str, float]:
    """`avg_time`, in milliseconds."""
    return {"avg_time": milliseconds(perf_row(stdout), "avg_time")}


def perf_row(stdout: str) -> dict[str, str]:
    """The value row, by the names in the header. Release 3.12 prints its template in place of a header."""
    found = _PERF_ROW.findall(stdout.removeprefix("\ufeff"))
    templates = [row for label, row in found if label]
    rows = [row for label, row in found if not label]
    if len(rows) == 1 and templates:
        rows.insert(0, templates[0])
    if len(rows) != 2:
        raise ValueError(f"expected a header and one value row that start with 'perf,', and found {len(rows)} rows")
    header, values = ([cell.strip() for cell in row.split(",")] for row in rows)
    # A problem's description may hold commas, and the times come after it.
    spread = next((n for n, name in enumerate(header) if name.strip("%").lower() in ("prb", "desc")), None)
    if spread is not None and len(values) > len(header):
        end = spread + 1 + len(values) - len(header)
        values[spread:end] = [",".join(values[spread:end])]
    if len(values) != len(header):
        raise ValueError(f"benchdnn's header has {len(header)} columns, and its value row has {len(values)}")
    return {_TEMPLATE_NAMES.get(name, name.strip("%")): value for name, value in zip(header, values, strict=True)}


def milliseconds(row: Mapping[str, str], column: str) -> float:
    if column not in row:
        raise ValueError(f"benchdnn's header has no {column} column")
    try:
        value = float(row[column])
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"benchdnn's {column} is no time: {row[column]!r}")
    return value


def check_correctness_benchdnn(
    benchdnn_bin: AnyPath,
    driver: str,
    test_shape: str | None = None,
    ld_preload: AnyPath | None = None,
    use_custom_kernel: bool = False,
    verbosity_level: int = 0,
    log_stdout: bool = False,
) -> bool:
    """`driver` is such as `matmul`. `test_shape` is the problem, after any options for it."""
    environment = _environment(ld_preload, use_custom_kernel, verbosity_level)
    return parse_benchdnn_correctness_check(run(benchdnn_bin, "C", driver, test_shape, environment, log_stdout))


def measure_runtime_benchdnn(
    benchdnn_bin: AnyPath,
    driver: str,
    test_shape: str | None = None,
    ld_preload: AnyPath | None = None,
    use_custom_kernel: bool = False,
    verbosity_level: int = 0,
    log_stdout: bool = False,
    output: list[float] | None = None,
) -> list[float]:
    """The average time in milliseconds, as a list of one, which also extends `output`."""
    environment = _environment(ld_preload, use_custom_kernel, verbosity_level)
    times = [parse_benchdnn_perf_stats(run(benchdnn_bin, "P", driver, test_shape, environment, log_stdout))["avg_time"]]
    if output is not None:
        output.extend(times)
    return times


def run(
    program: AnyPath, mode: str, driver: str, shape: str | None, environment: Mapping[str, str], log: bool = False
) -> str:
    if not shape or not shape.strip():
        raise ValueError("test_shape is empty: give a problem, such as 256x512:512x128")
    command = [os.fspath(program), f"--mode={mode}", f"--{driver.strip().lstrip('-')}", *shlex.split(shape)]
    try:
        finished = subprocess.run(
            command, env={**os.environ, **environment}, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise RuntimeError(f"{command[0]}: {error.strerror}") from None
    if log:
        _log.info("%s\n%s", shlex.join(command), finished.stdout)
    if finished.returncode:
        words = (finished.stdout + finished.stderr).strip()[-2000:]
        raise RuntimeError(f"{shlex.join(command)} exited with {finished.returncode}:\n{words}")
    return finished.stdout


def _environment(ld_preload: AnyPath | None, use_custom_kernel: bool, verbosity_level: int) -> dict[str, str]:
    environment = {"ONEDNN_VERBOSE": str(verbosity_level)}
    if ld_preload:
        environment["LD_PRELOAD"] = os.fspath(ld_preload)
    if use_custom_kernel:
        environment["DNNL_USE_CUSTOM_KERNEL"] = "1"
    return environment


def derive_benchdnn_problem(program: "Program") -> tuple[str, str] | None:
    """The driver and the test shape for the same f32 computation in the same layouts; None if there is none.

    A convolution's weights are left to oneDNN: with plain ones it falls to a reference kernel 300 times slower.
    """
    problem = recognize(program)
    if problem is None or problem.element != "f32" or (problem.accumulates and problem.kind == "max_pool"):
        return None
    sizes = ":".join("x".join(map(str, shape)) for shape in problem.inputs)
    summed = "--attr-post-ops=sum " * problem.accumulates
    match problem.kind:
        case "matmul":
            return "matmul", f"{summed}--stag=abx --wtag=abx --dtag=abx {sizes}"
        case "add":
            return "binary", f"--alg=add --stag=abx:abx --dtag=abx {sizes}"
        case "relu":
            return "eltwise", f"--dir=FWD_I --alg=relu --alpha=0 --beta=0 --tag=abx {sizes}"
        case "max_pool":
            return "pool", f"--dir=FWD_I --alg=max --tag={problem.layout} {_windows(problem)}"
    return "conv", f"{summed}--dir=FWD_I --stag={problem.layout} --dtag={problem.layout} {_windows(problem)}"


def _windows(problem: Problem) -> str:
    (batch, channels, *image), (_, filters, *output) = problem.nchw(problem.inputs[0]), problem.nchw(problem.output)
    text = f"g{channels}" * (problem.kind == "depthwise_conv") + f"mb{batch}ic{channels}"
    text += f"oc{filters}" * (problem.kind != "max_pool")
    for n, axis in enumerate("hw"):
        text += f"i{axis}{image[n]}o{axis}{output[n]}k{axis}{problem.window[n]}s{axis}{problem.strides[n]}"
        text += f"d{axis}{problem.dilations[n] - 1}p{axis}0"  # oneDNN counts the gaps
    return text
