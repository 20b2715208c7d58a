import json
import time

import pytest

import mlir_rl
from mlir_rl.tuning.peak import Peak
from tests.support import command, refusal, workers

ALONE = {"baselines": False, "pytorch": False}
AGENT = """\ufeffimport copy, json, pathlib, sys
from neighbour import FAST

def play(env):
    print("playing", sys.argv[1:])
    seen = []
    try:
        while True:
            env.reset()
            for text in ("tile(d0=1)", FAST, FAST):
                for branch in (env.unwrapped.fork(), copy.deepcopy(env).unwrapped):
                    branch.apply(text), branch.apply("stop")
                    seen.append(branch.apply("stop")[4]["cached"])
    finally:
        pathlib.Path("seen.json").write_text(json.dumps([seen, env.unwrapped.measurements_left]))
""".replace("\n", "\r\n")


@pytest.fixture(autouse=True)
def _no_peaks(monkeypatch):
    monkeypatch.setattr("mlir_rl.evaluation.evaluate.measure_peak", lambda *_: Peak(1, 1))


def finish(env):
    terminated = False
    while not terminated:
        _, _, terminated, _, _ = env.step(env.action_space.sample(env.unwrapped.action_masks().astype("int8")))


@pytest.mark.parametrize("name", ["mine.py:play", "mine:play"])
def test_forks_and_cached_results_spend_the_one_budget(capsys, matmul_file, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(AGENT)
    (tmp_path / "neighbour.py").write_text("FAST = 'vectorize(d1=16, d0=4)'")
    without = ("--without", "pytorch", *["baselines"] * (name == "mine:play"))
    printed = command(capsys, "evaluate", name, "--files", matmul_file, "--measurements", 5, *without, "--json")
    (row,) = json.loads(printed)["benchmarks"]
    assert (row["status"], row["schedule"], row["measurements"]) == ("ok", "v1; operation_1: vectorize(d1=16, d0=4)", 5)
    assert [each["measurements"] for each in row["baselines"].values()] == [5, 5] * (name != "mine:play")
    assert [spent for spent, _ in row["progress"]] == [1, 3]
    cached, left = json.loads((tmp_path / "seen.json").read_text())
    assert (len(cached), cached[3:], left) == (5, [True, True], 0)
    assert not workers()


def test_an_agent_that_fails_loses_that_program_alone():
    def play(env):
        match env.reset()[1]["benchmark"]:
            case "raises":
                finish(env)
                raise ValueError("no idea")
            case "hangs":
                time.sleep(1000)
            case "dies":
                __import__("os")._exit(3)
            case "returns":
                return
            case "never_gives_up":
                while True:
                    try:
                        env.reset(), finish(env)
                    except Exception:
                        time.sleep(0.01)
        finish(env)

    expected = {
        "raises": ("crash", "ValueError: no idea"),
        "hangs": ("timeout", "measured nothing for 2 s"),
        "dies": ("crash", "exit status 3"),
        "returns": ("crash", "before it had finished an episode"),
        "never_gives_up": ("ok", ""),
        "plays": ("ok", ""),
    }
    code = mlir_rl.from_einsum("i,i->i", {"i": 64}).code
    programs = [mlir_rl.Program.from_text(code, name=name) for name in expected]
    evaluation = mlir_rl.evaluate(by_value(play), 2, files=programs, timeout=2, **ALONE)
    for row in evaluation.benchmarks:
        assert row.status == expected[row.name][0] and expected[row.name][1] in row.detail
    assert evaluation.speedups["all"]["subject"].failures == 4
    assert not workers()


def by_value(function):
    """The agent's process cannot import a test's module."""
    function.__module__ = finish.__module__ = "__main__"
    return function


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent.py:play", "no such file"),
        ("mine.py", "mine.py:play"),
        ("mine.py:absent", "no attribute 'absent'"),
        ("mine.py:value", "not a function"),
        ("absent.module:play", "No module named 'absent'"),
    ],
)
def test_an_agent_that_cannot_be_loaded_is_bad_input(capsys, matmul_file, tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("value = 3")
    assert cause in refusal(capsys, "evaluate", name, "--files", matmul_file)
