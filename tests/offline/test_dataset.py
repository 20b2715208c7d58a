import json
import math
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest

from mlir_rl import MlirRLError, load_policy
from mlir_rl.agent.agent import load_agent
from mlir_rl.schedule.schedule import Plan
from tests.support import FORMATS, command, refusal

MEASUREMENTS = Path(__file__).parents[2] / "measurements"


def replayed(env, episode, facts):
    steps = [env.reset(options=facts["options"])]
    steps += [(step[0], step[4]) for step in map(env.step, episode.actions)]
    assert steps[-1][1]["schedule"] == facts["schedule"]
    np.testing.assert_equal(episode.infos["action_mask"], [info["action_mask"] for _, info in steps])
    return steps


def with_facts(dataset):
    return zip(dataset, dataset.storage.get_episode_metadata(range(dataset.total_episodes)), strict=True)


def test_the_episodes_of_a_cache_come_back_as_they_were_played(capsys, matmul_file, tmp_path, monkeypatch):
    monkeypatch.setenv("MLIR_RL_CACHE_DIR", str(tmp_path / "own cache"))
    assert "--from measurements" in refusal(capsys, "dataset", tmp_path / "mine-v0")
    assert not (tmp_path / "mine-v0").exists()
    rewards = {}
    with gym.make("mlir_rl:MlirRL-v1", files=[matmul_file]) as env:
        for schedule in ("operation_1: vectorize(d1=16, d0=2)", "operation_1: fuse(operation_0) tile(d0=4)"):
            env.reset()
            *_, (_, reward, _, _, info) = map(env.step, env.unwrapped.actions_for(schedule))
            rewards[info["schedule"]] = reward
    assert "2 episodes" in command(capsys, "dataset", tmp_path / "mine-v0")
    assert "exists already" in refusal(capsys, "dataset", tmp_path / "mine-v0")

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = minari.load_dataset("mine-v0")
    with dataset.recover_environment() as env:
        for episode, facts in with_facts(dataset):
            for number, (observation, _) in enumerate(replayed(env, episode, facts)):
                np.testing.assert_equal({key: each[number] for key, each in episode.observations.items()}, observation)
            assert episode.rewards.sum() == episode.rewards[-1] == rewards[facts["schedule"]]
            assert episode.terminations.tolist() == [False] * (len(episode) - 1) + [True]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_sample_of_the_repositorys_measurements_replays(capsys, tmp_path, threads):
    arguments = ("--from", MEASUREMENTS, "--episodes", "2e1", "--threads", threads, "--json")
    assert json.loads(command(capsys, "dataset", tmp_path / "out", *arguments))["episodes"] == 20
    dataset = minari.MinariDataset(tmp_path / "out/data")
    env = dataset.recover_environment(measure="simulated")
    for episode, facts in with_facts(dataset):
        replayed(env, episode, facts)
        assert episode.rewards[-1] == math.log(facts["root_time_ns"] / facts["time_ns"])


def test_a_data_set_of_format_1_replays():
    folder = FORMATS / "dataset-v1"
    env = gym.make("mlir_rl:MlirRL-v1", benchmarks_folder_path=folder / "programs", measure="simulated")
    ((episode, facts),) = with_facts(minari.MinariDataset(folder / "data"))
    replayed(env, episode, facts)


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "no such file"), ("mine.mlir", "not a database"), (".", "neither")]
)
def test_a_bad_source_is_named(capsys, matmul_file, tmp_path, name, cause):
    assert cause in refusal(capsys, "dataset", tmp_path / "out", "--from", matmul_file.parent / name)


def test_a_schedule_that_no_actions_spell_is_refused(matmul_file):
    env = gym.make("mlir_rl:MlirRL-v1", files=[matmul_file], measure="simulated").unwrapped
    env.reset()
    with pytest.raises(MlirRLError, match="sizes of d1 on offer"):
        env.actions_for("operation_1: vectorize(d1=11)")


def test_the_shipped_policy_plays_its_likeliest_schedule_one_observation_at_a_time():
    env, policy = gym.make("mlir_rl:MlirRL-v1", measure="simulated"), load_policy()
    (observation, info), terminated = env.reset(seed=3), False
    batch = {key: np.stack([each] * 2) for key, each in observation.items()}
    shares = policy.probabilities(batch, [info["action_mask"]] * 2)
    np.testing.assert_allclose((shares * info["action_mask"]).sum(1), 1)
    with pytest.raises(MlirRLError, match="shape"):
        policy(batch, info["action_mask"])
    while not terminated:
        observation, _, terminated, _, info = env.step(policy(observation, info["action_mask"]))
    likeliest = load_agent("shipped").likeliest(Plan.of(env.unwrapped.plan.state.program), 1)
    assert info["schedule"] == str(likeliest.schedule)
