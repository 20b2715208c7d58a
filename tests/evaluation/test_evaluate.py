import json

import numpy as np
import pytest

from mlir_rl.evaluation.means import mean_of
from mlir_rl.evaluation.record import read_evaluation
from mlir_rl.tuning.peak import Peak
from tests.support import FORMATS, POLICY, command, refusal, workers

ALONE = ("--without", "baselines", "pytorch")


def evaluated(capsys, *arguments):
    return json.loads(command(capsys, "evaluate", *arguments, "--json"))


def test_a_policy_is_timed_beside_its_peers_and_its_file_replays_alone(capsys, matmul_file, tmp_path):
    printed = command(
        capsys, "evaluate", POLICY, "--files", matmul_file, "--measurements", 3, "--out", tmp_path / "out.json"
    )
    first = read_evaluation(tmp_path / "out.json")
    (row,) = first.benchmarks
    assert (row.status, row.speedup) == ("ok", row.root_time_ns / row.time_ns)
    assert {name: each.measurements for name, each in row.baselines.items()} == {"random": 3, "greedy": 3}
    assert first.pytorch_over_ours["matmul"].geomean == pytest.approx(row.calls.pytorch_time_ns / row.calls.our_time_ns)
    assert "Failures: subject 0" in printed
    assert not workers()

    matmul_file.unlink()
    (again,) = evaluated(capsys, tmp_path / "out.json", *ALONE)["benchmarks"]
    assert (again["status"], again["schedule"], again["program"]) == ("ok", row.schedule, row.program)


def test_a_search_method_spends_its_measurements(capsys, matmul_file):
    (row,) = evaluated(capsys, "Random", "--files", matmul_file, "--measurements", "4e0", *ALONE)["benchmarks"]
    assert (row["status"], row["measurements"]) == ("ok", 4)


def test_an_evaluation_in_format_1_replays(capsys):
    stored = read_evaluation(FORMATS / "evaluation-v1.json")
    rows = evaluated(capsys, FORMATS / "evaluation-v1.json", *ALONE)["benchmarks"]
    assert [(row["status"], row["schedule"]) for row in rows] == [("ok", row.schedule) for row in stored.benchmarks]


def test_a_schedule_that_fails_is_counted_and_exits_1(capsys, matmul_file, tmp_path, monkeypatch):
    path = tmp_path / "schedules.json"
    path.write_text('\ufeff{"mine": "operation_1: pack(1) vectorize(d1=16)"}\r\n')
    # Room for the root's buffers, and none for a packed copy.
    monkeypatch.setenv("MLIR_RL_LIMIT_MEMORY_GIB", str(15000 / 2**30))
    monkeypatch.setattr("mlir_rl.evaluation.evaluate.measure_peak", lambda *_: Peak(1, 1))
    with pytest.raises(SystemExit, match="1"):
        command(capsys, "evaluate", path, "--files", matmul_file, "--json", *ALONE)
    mean = json.loads(capsys.readouterr().out)["speedups"]["all"]["subject"]
    assert (mean["geomean"], mean["failures"]) == (None, 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("{}", "expected an object"),
        ('{"mine": 3}', "mine: Input should be a valid string"),
        ('{"other": ""}', "no benchmark 'other'"),
        ('{"mine": "operation_1: parallelize(d2=4)"}', "the schedule of 'mine'"),
        ('{"format": 2, "benchmarks": []}', "upgrade mlir-rl"),
    ],
)
def test_a_bad_file_of_schedules_is_named(capsys, matmul_file, tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text)
    message = refusal(capsys, "evaluate", tmp_path / "bad.json", "--files", matmul_file)
    assert "bad.json" in message
    assert cause in message


def test_intervals_cover_the_true_mean_about_as_often_as_they_claim():
    random = np.random.default_rng(0)
    means = [mean_of([*np.exp(random.normal(1, 0.5, 40)), None]) for _ in range(60)]
    assert 52 <= sum(mean.low < np.e < mean.high for mean in means) < 60
    assert {(mean.count, mean.failures) for mean in means} == {(41, 1)}
