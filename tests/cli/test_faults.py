import resource
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from mlir_rl.agent import checkpoint
from mlir_rl.evaluation.summary import read_summary
from mlir_rl.ir.builder import Builder
from mlir_rl.locks import locked
from mlir_rl.measure.cache import FILE_NAME
from tests.support import TRAIN, finished, refusal, start_training

pytestmark = pytest.mark.slow

SMALL_BATCHES = ("hydra.run.dir=run", "agent.benchmarks_per_update=1", "warmup=0")
DIES_IN_THIRD_CHECKPOINT = f"""
import os, runpy, signal, psutil
saves = []
def fsync(descriptor):
    saves.append(descriptor)
    if len(saves) == 3:
        os.ftruncate(descriptor, 1000)
        print(*(child.pid for child in psutil.Process().children()), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = fsync
runpy.run_path({str(TRAIN)!r}, run_name="__main__")
"""


def measured(cache_dir):
    with closing(sqlite3.connect(cache_dir / FILE_NAME)) as database:
        return {schedule for (schedule,) in database.execute("SELECT schedule FROM measurements")}


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def has_progress(saved):
    return saved["episodes"] or len(saved["teacher"]["studied"]) >= 8


def test_a_trainer_killed_in_mid_checkpoint_resumes(matmul_file, tmp_path, cache_dir):
    path, arguments = tmp_path / "run" / checkpoint.FILE_NAME, (*SMALL_BATCHES, "episodes=12", "resume=true")
    killed = finished(start_training(matmul_file, *arguments, script=("-c", DIES_IN_THIRD_CHECKPOINT)))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert checkpoint.load(path)["episodes"] == 4
    committed = measured(cache_dir)
    assert len(committed) > 4

    resumed = finished(start_training(matmul_file, *arguments))
    assert "after 4 episodes" in resumed.stdout, resumed.stderr
    assert sum(read_summary(path.parent)["training_statuses"].values()) == 12
    # The point at 4 episodes was all that the third checkpoint added.
    assert [episodes for episodes, _ in checkpoint.load(path)["curve"]] == [0, 8, 12]
    assert committed <= measured(cache_dir)
    assert not list(path.parent.glob(".*.draft"))
    workers = list(map(int, killed.stdout.split()))
    assert workers
    assert all(map(gone, workers))


@pytest.mark.parametrize(
    ("stop", "stage"), [(signal.SIGTERM, "episodes=1e6"), (signal.SIGINT, "teacher.programs=1000000")]
)
def test_a_signal_leaves_a_checkpoint_and_no_worker(matmul_file, tmp_path, stop, stage):
    path = tmp_path / "run" / checkpoint.FILE_NAME
    trainer = start_training(matmul_file, *SMALL_BATCHES, "teacher.measurements=1", "teacher.updates=1", stage)
    deadline = time.monotonic() + 200
    while not (path.exists() and has_progress(checkpoint.load(path))):
        if time.monotonic() > deadline:
            trainer.kill()
        assert trainer.poll() is None, trainer.stderr.read()
        time.sleep(0.1)
    workers = psutil.Process(trainer.pid).children()
    trainer.send_signal(stop)
    stopped = finished(trainer)
    assert stopped.returncode == 128 + stop
    assert "resume=true hydra.run.dir=" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    assert workers
    assert all(gone(each.pid) for each in workers)
    assert has_progress(checkpoint.load(path))


def test_a_full_disk_gets_a_message_and_the_checkpoint_stands(matmul_file, tmp_path):
    def room_for_no_optimiser_state():
        resource.setrlimit(resource.RLIMIT_FSIZE, (900_000, 900_000))

    full = finished(start_training(matmul_file, *SMALL_BATCHES, "episodes=8", preexec_fn=room_for_no_optimiser_state))
    assert full.returncode == 2
    assert "checkpoint.pt: cannot write it" in full.stderr
    assert "Traceback" not in full.stderr
    assert checkpoint.load(tmp_path / "run" / checkpoint.FILE_NAME)["episodes"] == 0


def test_a_run_with_no_checked_result_fails(matmul_file):
    build = Builder()
    matmul_file.write_text(build.text(build.map([build.argument(64)], "arith.subf %a, %a", "arith.divf %t0, %t0")))
    failed = finished(start_training(matmul_file, "episodes=4"))
    assert (failed.returncode, "every program failed" in failed.stderr) == (1, True)
    evaluate = ["evaluate", "random", "--measurements=1", "--without", "baselines", "--files", str(matmul_file)]
    evaluated = subprocess.run([sys.executable, "-c", "from mlir_rl.cli.main import main; main()", *evaluate])
    assert evaluated.returncode == 1


def test_a_second_trainer_in_one_folder_is_refused(matmul_file, tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "run").mkdir()
    monkeypatch.setattr(sys, "argv", ["mlir-rl"])
    with locked(folder / ".trainer.lock"):
        message = refusal(capsys, "train", f"hydra.run.dir={folder}", "resume=true")
    assert "another trainer is running here" in message
    assert not (folder / checkpoint.FILE_NAME).exists()


CTRL_C_AT_IMPORT = """
import signal, sys
module = sys.argv.pop(1)
sys.addaudithook(lambda event, what: event == "import" and what[0] == module and signal.raise_signal(signal.SIGINT))
from mlir_rl.cli.main import main
main()
"""


@pytest.mark.parametrize("module", ["gymnasium", "mlir.ir"])
def test_ctrl_c_during_imports_ends_the_command_quietly(tmp_path, module):
    (script := tmp_path / "mlir-rl").write_text(CTRL_C_AT_IMPORT)
    stopped = subprocess.run([sys.executable, script, module, "cache"], capture_output=True)
    assert (stopped.returncode, stopped.stderr, stopped.stdout) == (130, b"", b"")
