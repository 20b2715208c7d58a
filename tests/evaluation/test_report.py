import csv
import json
import re
import shutil

import pytest

from mlir_rl.agent import checkpoint
from mlir_rl.evaluation.plots import learning_curves
from mlir_rl.evaluation.subjects import digest
from tests.support import FORMATS, command, refusal

HOSTILE = '=1+1 <script>$\\x$"</script>'


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def stored_run(folder, *overrides):
    (folder / ".hydra").mkdir(parents=True)
    (folder / ".hydra" / "overrides.yaml").write_text(json.dumps(overrides))
    shutil.copy(FORMATS / "checkpoint-v1.pt", folder / checkpoint.FILE_NAME)
    evaluation = json.loads((FORMATS / "evaluation-v1.json").read_text())
    evaluation["checkpoint_sha256"] = digest(folder / checkpoint.FILE_NAME)
    evaluation["benchmarks"][0]["name"] = HOSTILE
    (folder / "evaluation.json").write_text(json.dumps(evaluation))
    return evaluation


def test_a_sweep_gives_one_page_that_needs_no_other_file_and_keeps_names_as_text(capsys, tmp_path):
    for job, overrides in enumerate((["seed=0", "agent.lr=0.1"], ["seed=1", "agent.lr=0.1"], [HOSTILE])):
        evaluation = stored_run(tmp_path / "sweep" / str(job), *overrides)
    command(capsys, "report", tmp_path / "sweep")
    report = tmp_path / "sweep" / "report"
    page, first = (report / "report.html").read_text(), evaluation["benchmarks"][0]
    assert "<script" not in page
    assert all(link.startswith(("data:", "#")) for link in re.findall('(?:src|href)="([^"]*)', page))
    assert page.count("<img") == 2 + 2 * 3
    assert first["schedule"] in page
    assert "in registers" in page
    row = rows_of(report / "benchmarks.csv")[0]
    assert (row["name"], float(row["speedup"])) == (f"'{HOSTILE}", first["speedup"])
    assert [row["setting"] for row in rows_of(report / "curves.csv")] == ["agent.lr=0.1"] * 2 + [f"'{HOSTILE}"]
    assert ("linalg.matmul", "-1") in [(row["op"], row["change"]) for row in rows_of(report / "op_counts.csv")]
    whole = next(
        row for row in rows_of(report / "families.csv") if (row["family"], row["figure"]) == ("all", "subject")
    )
    assert float(whole["low"]) == evaluation["speedups"]["all"]["subject"]["low"]


def test_evaluations_of_one_name_are_seeds_and_their_spread_widens_the_interval(capsys, tmp_path):
    stored = json.loads((FORMATS / "evaluation-v1.json").read_text())
    for agent, speedups in {"steady": (4, 4, 4), "erratic": (2, 8, 32)}.items():
        (tmp_path / agent).mkdir()
        for seed, speedup in enumerate(speedups):
            rows = [row | {"speedup": speedup, "progress": [[1, 1], [4, speedup]]} for row in stored["benchmarks"]]
            own = {"agent": agent, "seed": seed, "measurements": 8, "benchmarks": rows}
            (tmp_path / agent / f"{seed}.json").write_text(json.dumps(stored | own))
    files = sorted((tmp_path / "erratic").iterdir())
    command(capsys, "report", tmp_path / "steady", *files, files[0], "--out", tmp_path / "out")
    erratic, steady = rows_of(tmp_path / "out/agents.csv")
    assert (erratic["agent"], erratic["seeds"], erratic["measurements"]) == ("erratic", "0 1 2", "8")
    assert [float(steady[key]) for key in ("low", "geomean", "high")] == pytest.approx([4, 4, 4])
    assert float(erratic["low"]) < 4 < float(erratic["geomean"]) < 16 < float(erratic["high"])
    progress = [float(row["geomean"]) for row in rows_of(tmp_path / "out/progress.csv") if row["agent"] == "erratic"]
    assert progress == pytest.approx([1] * 3 + [8] * 5)
    assert len({row["run"] for row in rows_of(tmp_path / "out/benchmarks.csv")}) == 6


def test_a_seed_that_repeats_gets_its_own_row_and_failures_rank_last(capsys, tmp_path):
    stored = json.loads((FORMATS / "evaluation-v1.json").read_text())
    first, *rest = stored["benchmarks"]
    failed = first | {"status": "crash", "schedule": "", "speedup": None, "time_ns": None}
    rows = [failed, *(row | {"speedup": 1000} for row in rest)]
    (tmp_path / "a.json").write_text(json.dumps(stored | {"benchmarks": rows}))
    (tmp_path / "b.json").write_text(json.dumps(stored))
    command(capsys, "report", tmp_path)
    assert [row["failures"] for row in rows_of(tmp_path / "report/agents.csv")] == ["0", "1"]


def test_a_run_is_evaluated_again_once_its_checkpoint_has_changed(capsys, matmul_file, tmp_path):
    old, path = stored_run(tmp_path / "run"), tmp_path / "run" / checkpoint.FILE_NAME
    checkpoint.save(path, checkpoint.load(path) | {"environment": {"files": [str(matmul_file)]}})
    command(capsys, "report", tmp_path / "run", "--out", tmp_path / "out")
    assert [row["name"] for row in rows_of(tmp_path / "out" / "benchmarks.csv")] == ["mine"]
    assert [json.loads(kept.read_text()) for kept in path.parent.glob("evaluation-*.json")] == [old]


@pytest.mark.parametrize(("name", "cause"), [(".", "holds no run"), ("absent", "No such file")])
def test_a_place_without_results_is_refused(capsys, tmp_path, name, cause):
    assert cause in refusal(capsys, "report", tmp_path / name)


@pytest.mark.filterwarnings("error")
def test_the_legend_of_a_large_sweep_names_what_differs_and_covers_no_curve():
    settings = {f"agent.lr={number / 7} json_file={'long/' * 40}": [[(8, 0.1), (16, 0.5)]] for number in range(20)}
    figure = learning_curves(settings)
    figure.draw_without_rendering()
    (legend,), (axes,) = figure.legends, figure.axes
    assert legend.get_texts()[7].get_text().strip() == "agent.lr=1.0"
    assert not legend.get_window_extent().overlaps(axes.get_window_extent())
    assert axes.get_window_extent().height > 2.5 * figure.dpi
