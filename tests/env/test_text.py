import math
from random import Random

import gymnasium as gym
import pytest

from mlir_rl import TextEnv, from_einsum
from mlir_rl.benchmarks.sources import select
from mlir_rl.env.rewards import ILLEGAL_ACTION_REWARD

ID = "mlir_rl:MlirRL-Text-v1"
SCHEDULE = "v1; operation_1: fuse(operation_0) tile(d1=32) vectorize(d1=16, d0=6)"


@pytest.fixture
def make():
    def make(**arguments):
        program = from_einsum("ik,kj->ij", {"i": 24, "k": 20, "j": 64})
        return gym.make(ID, **{"files": [program], "measure": "simulated", **arguments})

    return make


def test_the_observation_says_what_a_reader_needs(make):
    observation, info = make(machine="zen3", threads=2).reset()
    for wanted in (
        "16 vector registers of 32 bytes; L1 32 KiB, L2 512 KiB",
        "2 threads",
        "operation_1 (the current op)",
        "24x20xf32",
        "from operation_0",
        "acc0 = (acc0 + (",
        "for d2 in 0..20  (reduction)",
        "fuse(operation_0): computes",
        "parallelize",
    ):
        assert wanted in observation
    assert "stop" in info["legal_moves"]


def test_moves_and_a_whole_schedule_earn_what_v1_pays_and_wrappers_see_each_step(make):
    with gym.wrappers.RecordEpisodeStatistics(make(measure="local")) as env:
        env.reset()
        for move in ("fuse(operation_0)", "`vectorize(d1=16, d0=6)`", "nonsense", " Tile(d1 = 32).\r\n", "stop"):
            observation, reward, terminated, _, info = env.step(move)
        assert terminated and (info["status"], info["schedule"]) == ("ok", SCHEDULE)
        assert reward == math.log(info["speedup"]) and f"speedup of {info['speedup']:.2f}" in observation
        assert (info["episode"]["l"], info["episode"]["r"]) == (5, pytest.approx(reward + ILLEGAL_ACTION_REWARD))
        for whole in (
            f"```text\n{SCHEDULE}\n```",
            f"<think>tile?</think>```Python\r\n{SCHEDULE} stop\r\n```",
            "- **fuse(operation_0)**\n- tile(d1=32)\n- vectorize(d1=16, d0=6)",
        ):
            env.reset()
            env.step("pack(0)")
            _, again, terminated, _, info = env.step(whole)
            assert (again, terminated, info["schedule"]) == (reward, True, SCHEDULE)


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("", "no transformation"),
        (3, "is a string"),
        ("x" * 100_000, "at most"),
        ("vite, s'il vous plaît \0\t\ud800", "cannot read"),
        ("tile(d7=4)", "no loop d7"),
        ("pack(1)", "not among this environment's actions"),
        ("v1; operation_1: pack(1)", "not among this environment's actions"),
        ("v1; operation_9: tile(d0=4)", "no such op"),
        ("v2", "grammar v2"),
        ("vectorize(d1=16) tile(d1=32)", "read as a whole schedule"),
    ],
    ids=range(10),
)
def test_a_bad_action_is_answered_and_changes_nothing(make, action, cause):
    env = make(actions=["tile", "vectorize"])
    before, _ = env.reset()
    after, reward, terminated, _, info = env.step(action)
    assert (reward, terminated, info["illegal_action"]) == (ILLEGAL_ACTION_REWARD, False, True)
    answer, rest = after.split("\n\n", 1)
    assert cause in answer and rest == before and after in env.observation_space


def test_every_listed_move_is_legal_and_every_observation_is_in_its_space(make):
    random = Random(0)
    env = make(files=[each.program for each in random.sample(select("blocks"), 6)], threads=2)
    for seed in range(6):
        (observation, info), terminated = env.reset(seed=seed), False
        while not terminated:
            assert observation in env.observation_space
            observation, _, terminated, _, info = env.step(random.choice(info["legal_moves"]))
            assert not info["illegal_action"], observation


def test_it_can_be_made_without_gymnasium(matmul_file):
    assert TextEnv(files=[matmul_file], measure="simulated").reset()[1]["benchmark"] == "mine"


def test_it_can_share_another_environments_programs(matmul_file):
    env = TextEnv(like=gym.make("mlir_rl:MlirRL-v1", files=[matmul_file], measure="simulated"))
    assert env.reset()[1]["benchmark"] == "mine"
    assert env.fork().step("v1")[2] and not env.step("vectorize(d1=16)")[2]
