import json
import multiprocessing
import sys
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
                    info = branch.apply("stop")[4]
                    seen.append([info[key] for key in ("exec_time_ns", "schedule", "cached")])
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
    seen, left = json.loads((tmp_path / "seen.json").read_text())
    assert (row["status"], row["measurements"], row["progress"][0][0]) == ("ok", 5, 1)
    assert row["schedule"] == min(seen, key=lambda each: each[0])[1]
    assert [each["measurements"] for each in row["baselines"].values()] == [5, 5] * (name != "mine:play")
    assert ([cached for *_, cached in seen[3:]], left) == ([True, True], 0)
    assert not workers()


def test_an_agent_that_fails_loses_that_program_alone_and_in_a_replay_too(tmp_path):
    def play(env):
        match env.reset()[1]["benchmark"]:
            case "raises":
                finish(env)
                raise ValueError("no idea")
            case "hangs":
                time.sleep(1000)
            case "dies":
                __import__("os")._exit(3)
            case "exits":
                finish(env)
                sys.exit(0)
            case "forks":
                child = multiprocessing.get_context("fork").Process(target=finish, args=[env])
                child.start(), child.join()
                assert not child.exitcode, "the child was refused"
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
        "exits": ("ok", ""),
        "forks": ("crash", "the child was refused"),
    }
    code = mlir_rl.from_einsum("i,i->i", {"i": 64}).code
    programs = [mlir_rl.Program.from_text(code, name=name) for name in expected]
    first = mlir_rl.evaluate(by_value(play), 2, files=programs, timeout=2, seed=7, **ALONE)
    first.write(tmp_path / "first.json")
    replay = mlir_rl.evaluate(tmp_path / "first.json", **ALONE)
    for row in (*first.benchmarks, *replay.benchmarks):
        assert row.status == expected[row.name][0] and expected[row.name][1] in row.detail
    assert first.speedups["all"]["subject"].failures == 5
    assert (replay.agent, replay.seed, replay.measurements) == ("play", 7, 2)
    assert not workers()


def test_the_result_is_not_written_over_the_agent(capsys, matmul_file, tmp_path):
    (source := tmp_path / "mine.py").write_text("def play(env): ...")
    assert "choose another file" in refusal(
        capsys, "evaluate", f"{source}:play", "--files", matmul_file, "--out", source
    )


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
