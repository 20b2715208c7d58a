import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from torch.nn.utils import parameters_to_vector

import mlir_rl
from mlir_rl.agent.agent import load_agent
from mlir_rl.agent.checkpoint import SHIPPED
from mlir_rl.evaluation.summary import FILE_NAME, read_summary
from tests.support import FORMATS, arguments_for, assert_close, refusal

TRAIN = Path(__file__).parents[2] / "train.py"


def train(matmul_file, *arguments):
    command = [sys.executable, TRAIN, *arguments, f"benchmarks_folder_path={matmul_file.parent}"]
    return subprocess.run(command, cwd=matmul_file.parents[1], capture_output=True, text=True)


def test_a_run_leaves_its_results_and_resumes(matmul_file, tmp_path):
    folder, arguments = tmp_path / "run", ("hydra.run.dir=run", "episodes=8")
    first = train(matmul_file, *arguments)
    assert first.returncode == 0, first.stderr
    summary = json.loads((folder / FILE_NAME).read_text())
    (benchmark,) = summary["benchmarks"]
    assert benchmark.keys() == {"name", "family", "status", "speedup", "schedule"}
    assert (summary["geomean_speedup"], summary["failures"]) == (pytest.approx(benchmark["speedup"]), 0)
    assert summary["random_geomean_speedup"] > 0
    assert (folder / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert list((folder / "tensorboard").glob("events.*"))
    assert "mine" in first.stdout

    assert train(matmul_file, *arguments).returncode == 2
    finished = train(matmul_file, *arguments, "resume=true")
    assert (finished.returncode, read_summary(folder)) == (0, summary)
    longer = train(matmul_file, "hydra.run.dir=run", "episodes=1.2e1", "resume=true")
    assert "after 8 episodes" in longer.stdout
    assert read_summary(folder)["episodes"] == 12


def test_fine_tuning_goes_on_from_the_shipped_policy_and_resumes(matmul_file, tmp_path):
    arguments = ("--config-name", "finetune", "hydra.run.dir=run", "teacher.measurements=4", "resume=true")
    for programs in (1, 2):
        finished = train(matmul_file, *arguments, f"teacher.programs={programs}")
        assert finished.returncode == 0, finished.stderr
        assert read_summary(tmp_path / "run")["schedules_tried"] == 4 * programs
    tuned, given = (parameters_to_vector(load_agent(each).policy.parameters()) for each in (tmp_path / "run", SHIPPED))
    assert 0 < (tuned - given).abs().max() < 0.01
    program = mlir_rl.Program.from_file(matmul_file)
    a, b = arguments_for(program)
    assert_close(mlir_rl.optimize(program, 0, policy=tmp_path / "run" / "policy.pt").kernel(a, b), a @ b)


def test_a_sweep_runs_every_job(matmul_file, tmp_path):
    swept = train(matmul_file, "-m", "seed=0,1", "agent.lr=1e-3", "episodes=4", "hydra.sweep.dir=sweep")
    assert swept.returncode == 0, swept.stderr
    assert [read_summary(tmp_path / "sweep" / job)["seed"] for job in "01"] == [0, 1]


@pytest.mark.parametrize(
    ("override", "cause"),
    [("sead=1", "sead"), ("seed=x", "seed"), ("agent.lr=-1", "agent.lr"), ("json_file=absent.json", "absent.json")],
)
def test_a_bad_setting_exits_2(capsys, monkeypatch, tmp_path, override, cause):
    monkeypatch.setattr(sys, "argv", ["mlir-rl"])
    assert cause in refusal(capsys, "train", override, f"hydra.run.dir={tmp_path}")


def test_a_summary_in_format_1_opens(tmp_path):
    shutil.copy(FORMATS / "summary-v1.json", tmp_path / FILE_NAME)
    assert read_summary(tmp_path)["benchmarks"][0]["family"] == "matmul"
