import json
import shutil
import sys
import time
from contextlib import suppress

import psutil
import pytest
from torch.nn.utils import parameters_to_vector

import mlir_rl
from mlir_rl.agent.agent import load_agent
from mlir_rl.agent.checkpoint import SHIPPED
from mlir_rl.evaluation.summary import FILE_NAME, read_summary
from tests.support import FORMATS, arguments_for, assert_close, command, finished, refusal, start_training


def train(matmul_file, *arguments):
    return finished(start_training(matmul_file, *arguments))


def test_a_run_leaves_its_results_and_resumes(matmul_file, tmp_path):
    folder, arguments = tmp_path / "run", ("hydra.run.dir=run", "episodes=8")
    first = train(matmul_file, *arguments)
    assert first.returncode == 0, first.stderr
    summary = json.loads((folder / FILE_NAME).read_text())
    (benchmark,) = summary["benchmarks"]
    assert benchmark.keys() == {"name", "family", "status", "speedup", "schedule"}
    assert (summary["geomean_speedup"], summary["failures"]) == (pytest.approx(benchmark["speedup"]), 0)
    assert summary["random_geomean_speedup"] > 0
    assert summary["warmup_episodes"] > summary["schedules_tried"] == 8
    timing = summary["timings"][benchmark["name"]]
    assert benchmark["speedup"] == timing["root_time_ns"] / timing["time_ns"]
    assert timing["speedup_spread"][0] <= benchmark["speedup"] <= timing["speedup_spread"][1]
    assert (folder / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert list((folder / "tensorboard").glob("events.*"))
    assert "mine" in first.stdout

    assert train(matmul_file, *arguments).returncode == 2
    again = train(matmul_file, *arguments, "resume=true")
    assert (again.returncode, read_summary(folder)) == (0, summary)
    longer = train(matmul_file, "hydra.run.dir=run", "episodes=1.2e1", "resume=true")
    assert "after 8 episodes" in longer.stdout
    assert read_summary(folder)["episodes"] == 12


@pytest.mark.parametrize("start", ["resume=true", f"init={FORMATS / 'policy-v1.pt'}"])
def test_a_run_from_a_v0_checkpoint_stays_on_v0(capsys, monkeypatch, matmul_file, tmp_path, start):
    (folder := tmp_path / "run").mkdir()
    if start == "resume=true":
        shutil.copy(FORMATS / "checkpoint-v1.pt", folder / "checkpoint.pt")
    monkeypatch.setattr(sys, "argv", ["mlir-rl"])
    folders = f"benchmarks_folder_path={matmul_file.parent}", f"hydra.run.dir={folder}"
    command(capsys, "train", start, "agent.hidden=4", "episodes=10", *folders)
    assert load_agent(folder).menu.feature_version == 1
    assert (read_summary(folder)["episodes"], read_summary(folder)["warmup_episodes"]) == (10, 0)


@pytest.mark.slow
def test_fine_tuning_goes_on_from_the_shipped_policy_and_resumes(matmul_file, tmp_path):
    arguments = ("--config-name", "finetune", "hydra.run.dir=run", "teacher.measurements=4", "resume=true")
    for programs in (1, 2):
        run = train(matmul_file, *arguments, f"teacher.programs={programs}")
        assert run.returncode == 0, run.stderr
        assert read_summary(tmp_path / "run")["schedules_tried"] == 4 * programs
    tuned, given = (parameters_to_vector(load_agent(each).policy.parameters()) for each in (tmp_path / "run", SHIPPED))
    assert 0 < (tuned - given).abs().max() < 0.01
    program = mlir_rl.Program.from_file(matmul_file)
    a, b = arguments_for(program)
    assert_close(mlir_rl.optimize(program, 0, policy=tmp_path / "run" / "policy.pt").kernel(a, b), a @ b)


@pytest.mark.slow
def test_adapting_warms_the_shipped_policy_up_and_ends_on_measured_rewards(matmul_file, tmp_path):
    run = train(matmul_file, "--config-name", "adapt", "hydra.run.dir=run", "episodes=4")
    assert run.returncode == 0, run.stderr
    summary = read_summary(tmp_path / "run")
    assert (summary["warmup_episodes"], summary["training_statuses"]) == (144, {"ok": 4})
    tuned, given = (parameters_to_vector(load_agent(each).policy.parameters()) for each in (tmp_path / "run", SHIPPED))
    assert 0 < (tuned - given).abs().max() < 0.01


@pytest.mark.slow
def test_with_no_address_ray_starts_here_and_ends_with_the_run(matmul_file, tmp_path):
    trainer, started = start_training(matmul_file, "measure=ray", "hydra.run.dir=run", "episodes=8"), set()
    while trainer.poll() is None:
        with suppress(psutil.NoSuchProcess):
            started.update(psutil.Process(trainer.pid).children(recursive=True))
        time.sleep(0.2)
    assert trainer.returncode == 0, finished(trainer).stderr
    assert read_summary(tmp_path / "run")["training_statuses"] == {"ok": 8}
    assert len(started) > 4
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(started, 10)[1])


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("sead=1", "sead"),
        ("seed=x", "seed"),
        ("agent.lr=-1", "agent.lr"),
        ("json_file=absent.json", "absent.json"),
        ("limits.ops=0", "limits.ops"),
        ("limits.loops=1", "limits.loops raises it"),
        ("measure.address=head:6379", "Ray"),
    ],
)
def test_a_bad_setting_exits_2(capsys, monkeypatch, matmul_file, tmp_path, override, cause):
    monkeypatch.setattr(sys, "argv", ["mlir-rl"])
    folders = f"benchmarks_folder_path={matmul_file.parent}", f"hydra.run.dir={tmp_path}"
    assert cause in refusal(capsys, "train", override, *folders)


def test_a_summary_in_format_1_opens(tmp_path):
    shutil.copy(FORMATS / "summary-v1.json", tmp_path / FILE_NAME)
    assert read_summary(tmp_path)["benchmarks"][0]["family"] == "matmul"
