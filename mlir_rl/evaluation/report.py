"""One self-contained HTML page for a set of runs, and its figures as CSV."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from mlir_rl.compiler.op_counts import OpCountDiff, op_count_diff
from mlir_rl.evaluation import plots, tables
from mlir_rl.evaluation.comparison import conditions, standings
from mlir_rl.evaluation.means import pytorch_means
from mlir_rl.evaluation.overrides import differences
from mlir_rl.evaluation.record import Row
from mlir_rl.evaluation.runs import Run
from mlir_rl.evaluation.standing import CAP
from mlir_rl.files import write_text
from mlir_rl.ir.program import Program
from mlir_rl.machine import Target, host
from mlir_rl.schedule.render import render_all
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.units import between, duration


class _Details(NamedTuple):
    row: Row
    nest: str
    op_counts: OpCountDiff


def write_report(runs: Sequence[Run], folder: Path) -> list[Path]:
    runs = list(map(_with_capped_means, runs))
    details = {run.name: [_details(row, run) for row in run.evaluation.benchmarks] for run in runs}
    curves = defaultdict(list)
    for run in runs:
        if run.curve:
            curves[run.setting].append(run.curve)
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    pages.filters |= {"duration": duration, "between": between, "uri": plots.data_uri}
    pages.globals["cap"] = f"{CAP:g}"
    page = folder / "report.html"
    agents, (shared, labels) = standings(runs), differences([run.setting for run in runs])
    comparison = {"agents": agents, "shared": shared, "labels": labels, "alike": len(set(map(conditions, runs))) == 1}
    write_text(
        page, pages.get_template(page.name).render(comparison, runs=runs, details=details, curves=curves, plots=plots)
    )
    op_counts = [
        {"run": name, "name": row.name, "op": op, "count": count, "change": 0 if change == "=" else int(change)}
        for name, benchmarks in details.items()
        for row, _, diff in benchmarks
        for op, count, change in diff
    ]
    sheets = {
        folder / "agents.csv": list(tables.agent_rows(agents)),
        folder / "progress.csv": list(tables.progress_rows(agents)),
        folder / "curves.csv": list(tables.curve_rows(runs)),
        folder / "families.csv": list(tables.family_rows(runs)),
        folder / "benchmarks.csv": list(tables.benchmark_rows(runs)),
        folder / "op_counts.csv": op_counts,
    }
    for path, rows in sheets.items():
        if rows:
            tables.write_csv(path, rows)
    return [page, *(path for path, rows in sheets.items() if rows)]


def _with_capped_means(run: Run) -> Run:
    """A stored mean may have no cap and no worst case, but its rows give both."""
    means = {"pytorch_over_ours": pytorch_means(run.evaluation.benchmarks)}
    return run._replace(evaluation=run.evaluation.model_copy(update=means))


def _details(row: Row, run: Run) -> _Details:
    plan = Plan.of(Program.from_text(row.program, name=f"{run.name}: {row.name}"), Schedule.parse(row.schedule))
    diff = op_count_diff(plan, Target(host(), run.evaluation.threads)) if row.status == "ok" else ()
    return _Details(row, render_all(plan.state), diff)
