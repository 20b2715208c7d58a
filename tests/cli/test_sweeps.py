import os
import signal
import time

import psutil
import pytest
import yaml

from mlir_rl.agent import checkpoint
from mlir_rl.evaluation.summary import read_summary
from tests.support import finished, start_training

pytestmark = pytest.mark.slow

SMALL = ("hydra.sweep.dir=sweep", "agent.benchmarks_per_update=1")


@pytest.mark.parametrize("launcher", ["-m", "sweep=joblib"])
def test_a_sweep_runs_every_job(matmul_file, tmp_path, launcher):
    swept = finished(start_training(matmul_file, launcher, *SMALL, "seed=0,1", "episodes=4"))
    assert swept.returncode == 0, swept.stderr
    assert [read_summary(tmp_path / "sweep" / job)["seed"] for job in "01"] == [0, 1]


def test_a_sweep_with_a_failed_job_fails(matmul_file):
    swept = finished(start_training(matmul_file, "sweep=submitit", *SMALL, "agent.lr=-1"))
    assert (swept.returncode, "agent.lr must be above 0" in swept.stderr) == (2, True), swept.stderr


def test_a_requeued_job_resumes_by_itself(matmul_file, tmp_path):
    folder = tmp_path / "sweep" / "0"
    launcher = start_training(matmul_file, "sweep=submitit", *SMALL, "episodes=48")
    while not ((path := folder / checkpoint.FILE_NAME).exists() and checkpoint.load(path)["episodes"]):
        assert launcher.poll() is None, launcher.stderr.read()
        time.sleep(0.05)
    (job,) = (
        p for p in psutil.Process(launcher.pid).children(recursive=True) if "submitit.core._submit" in p.cmdline()
    )
    os.kill(job.pid, signal.SIGUSR2)  # as Slurm does before it pre-empts
    swept = finished(launcher)
    assert swept.returncode == 0, swept.stderr
    assert "Resuming from" in "".join(log.read_text() for log in tmp_path.rglob("*_log.out"))
    assert sum(read_summary(folder)["training_statuses"].values()) == 48


def test_optuna_picks_the_best_on_the_validation_split(matmul_file, tmp_path):
    swept = finished(start_training(matmul_file, "sweep=optuna", *SMALL, "episodes=4", "hydra.sweeper.n_trials=3"))
    assert swept.returncode == 0, swept.stderr
    scores = [read_summary(tmp_path / "sweep" / job)["validation_geomean_speedup"] for job in "012"]
    results = yaml.safe_load((tmp_path / "sweep" / "optimization_results.yaml").read_text())
    assert results["best_value"] == pytest.approx(max(scores))
    assert results["best_params"].keys() == {"agent.lr", "agent.ent_coef"}


def test_the_slurm_config_resumes_and_gives_each_job_a_cache(matmul_file):
    config = yaml.safe_load(finished(start_training(matmul_file, "--cfg", "all", "sweep=slurm")).stdout)
    assert config["resume"]
    assert config["hydra"]["launcher"]["_target_"].endswith("SlurmLauncher")
    assert "hydra.job.num" in config["hydra"]["job"]["env_set"]["MLIR_RL_CACHE_DIR"]
