"""The figures of a report as rows, for its page and its CSV files alike."""

import csv
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mlir_rl.evaluation.comparison import Standing
from mlir_rl.evaluation.record import Mean
from mlir_rl.evaluation.runs import Run
from mlir_rl.files import replacing

TableRow = dict[str, Any]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def agent_rows(standings: Sequence[Standing]) -> Iterator[TableRow]:
    for each in standings:
        first, seeds = each.runs[0].evaluation, " ".join(str(run.seed) for run in each.runs)
        facts = {"seeds": seeds, "machine": first.machine, "threads": first.threads, "programs": len(first.benchmarks)}
        yield {"agent": each.agent, "measurements": each.measurements, **facts, **_figures(each.speedup)}


def progress_rows(standings: Sequence[Standing]) -> Iterator[TableRow]:
    for each in standings:
        for spent, mean in each.progress:
            yield {"agent": each.agent, "measurements": each.measurements, "spent": spent, **_figures(mean)}


def _figures(mean: Mean) -> TableRow:
    return mean.model_dump(exclude={"cap", "count"})


def curve_rows(runs: Sequence[Run]) -> Iterator[TableRow]:
    for run in runs:
        for tried, mean in run.curve:
            yield {"run": run.name, "setting": run.setting, "schedules_tried": tried, "speedup": math.exp(mean)}


def family_rows(runs: Sequence[Run]) -> Iterator[TableRow]:
    for run in runs:
        for family, means in run.evaluation.speedups.items():
            beside = run.evaluation.pytorch_over_ours.get(family)
            for figure, mean in {**means, "pytorch_over_ours": beside}.items():
                if mean:
                    yield {"run": run.name, "setting": run.setting, "family": family, "figure": figure, **dict(mean)}


def benchmark_rows(runs: Sequence[Run]) -> Iterator[TableRow]:
    for run in runs:
        for row in run.evaluation.benchmarks:
            speedups, calls = row.speedups(), row.calls
            yield {
                "run": run.name,
                "setting": run.setting,
                **row.model_dump(include={"name", "family", "status", "time_ns", "root_time_ns", "speedup"}),
                **{f"{name}_speedup": speedups.get(name) for name in ("random", "greedy", "pytorch")},
                "pytorch_over_ours": calls and calls.pytorch_time_ns / calls.our_time_ns,
                "flops_per_byte": row.flops / max(row.bytes, 1),
                "gflops": row.time_ns and row.flops / row.time_ns,
                "peak_gflops": run.evaluation.peak_gflops,
                "peak_gibps": run.evaluation.peak_gibps,
                "schedule": row.schedule,
                **dict(zip(("speedup_low", "speedup_high"), row.speedup_spread or (None, None), strict=True)),
                "detail": row.detail,
                "seed": run.seed,
                "measurements": row.measurements,
            }


def write_csv(path: Path, rows: Sequence[TableRow]) -> None:
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerows([list(rows[0]), *([_as_text(cell) for cell in row.values()] for row in rows)])


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
