import math
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env

from mlir_rl import MlirRLError, Program, Schedule
from mlir_rl.benchmarks import operators
from mlir_rl.env.rewards import FAILURE_REWARD, ILLEGAL_ACTION_REWARD
from mlir_rl.registry import presets
from tests.support import FIXTURES, HAZARDS

ID = "mlir_rl:MlirRL-v1"


@pytest.fixture
def make(matmul_file):
    made = []

    def make(**kwargs):
        made.append(gym.make(ID, **{"files": [matmul_file], **kwargs}).unwrapped)
        made[-1].reset(seed=0)
        return made[-1]

    yield make
    for env in made:
        env.close()


def finish(env, seed=0):
    random, rewards = np.random.default_rng(seed), []
    while True:
        observation, reward, terminated, truncated, info = env.step(random.choice(np.flatnonzero(env.action_masks())))
        assert observation in env.observation_space
        assert not truncated
        rewards.append(reward)
        if terminated:
            return rewards, info


@pytest.mark.parametrize("id_", presets())
def test_every_id_passes_the_checker(id_, matmul_file):
    with gym.make(f"mlir_rl:{id_}", files=[matmul_file]) as env, warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", ".*unconventional shape")
        check_env(env.unwrapped)


@pytest.mark.parametrize("id_", [each for each in presets() if each.endswith("-v0")])
def test_the_spaces_of_v0_are_pinned(id_):
    actions, sizes, decision = {
        "MlirRL-Paper-v0": (gym.spaces.Discrete(34), 8, 14),
        "MlirRL-MultiDiscrete-v0": (gym.spaces.MultiDiscrete([12, *[31] * 12, *[12] * 12, 6]), 31, 18),
    }.get(id_, (gym.spaces.Discrete(61), 31, 18))
    with gym.make(f"mlir_rl:{id_}") as env:
        assert env.action_space == actions
        assert {key: space.shape for key, space in env.observation_space.items()} == {
            "loops": (12, 34),
            "operands": (6, 13),
            "sizes": (sizes, 9),
            "op": (32,),
            "decision": (decision,),
            "machine": (6,),
        }


def test_the_reward_is_the_log_of_the_measured_speedup(make):
    env = make()
    rewards, info = finish(env)
    assert (info["benchmark"], info["status"], info["cached"]) == ("mine", "ok", False)
    assert info["speedup"] == info["root_time_ns"] / info["exec_time_ns"]
    assert rewards == [0] * (len(rewards) - 1) + [math.log(info["speedup"])]
    assert str(Schedule.parse(info["schedule"])) == info["schedule"]
    env.reset()
    np.testing.assert_equal(finish(env)[1], info | {"cached": True})


def test_immediate_rewards_add_up_to_the_terminal_one(make):
    env = make(reward="immediate")
    steps = [env.apply(text) for text in ("fuse(operation_0)", "vectorize(d1=16)", "stop")]
    assert [step[2] for step in steps] == [False, False, True]
    assert steps[0][1] == math.log(steps[0][4]["speedup"])
    assert sum(step[1] for step in steps) == pytest.approx(math.log(steps[-1][4]["speedup"]))


def test_random_episodes_on_the_hazards_are_all_ok(make):
    env = make(files=sorted((FIXTURES / "hazards").iterdir()), threads=2)
    for seed, name in enumerate(list(HAZARDS) * 2):
        assert env.reset(options={"benchmark": name})[1]["benchmark"] == name
        info = finish(env, seed)[1]
        assert info["status"] == "ok", info


def test_an_illegal_action_changes_nothing_and_the_step_limit_terminates(make):
    env = make()
    before, _ = env.reset()
    illegal = np.flatnonzero(~env.action_masks())[0]
    after, reward, terminated, _, info = env.step(illegal)
    assert (reward, terminated, info["illegal_action"]) == (ILLEGAL_ACTION_REWARD, False, True)
    assert all(np.array_equal(before[key], after[key]) and before[key] is not after[key] for key in before)
    while not terminated:
        _, _, terminated, truncated, info = env.step(illegal)
    assert (truncated, info["status"], info["schedule"]) == (False, "ok", "v1")


def test_a_fork_is_independent_even_in_mid_decision(make):
    env = make()
    env.step(env.action_names.index("tile"))
    mask, fork = env.action_masks(), env.fork()
    forked = finish(fork)[1]
    fork.close()
    np.testing.assert_array_equal(env.action_masks(), mask)
    assert finish(env)[1]["schedule"] == forked["schedule"]


def test_text_drives_the_episode_and_render_shows_the_nest(make):
    env = make(render_mode="ansi")
    env.apply("tile(d0=8)")
    shown = env.render()
    assert "for d0 in 0..24 step 8" in shown
    with pytest.raises(MlirRLError, match="the sizes of d0 on offer are"):
        env.apply("tile(d0=12)")
    assert env.render() == shown


def test_a_failure_ends_the_episode_with_its_status(make):
    env = make()
    env.meter.limits.memory_gib = 1e-9
    rewards, info = finish(env)
    assert (rewards[-1], info["status"], info["speedup"]) == (FAILURE_REWARD, "out_of_memory", None)


def test_a_supplied_time_drives_the_reward_and_warns_once(make, matmul_file):
    times = matmul_file.with_name("times.json")
    times.write_text('{"mine": 1e10}')
    env = make(files=None, benchmarks_folder_path=matmul_file.parent, json_file=times)
    with pytest.warns(UserWarning, match="mlir-rl record") as caught:
        for seed in range(2):
            env.reset()
            assert finish(env, seed)[1]["root_time_ns"] == 1e10
    assert len(caught) == 1


@pytest.mark.parametrize(
    "kwargs",
    [
        {"split": "test"},
        {"actions": ["tilt"]},
        {"threads": 0},
        {"reward": "dense"},
        {"measure": "fast"},
        {"workers": 0},
        {"machine": "zen3"},
        {"machine": "zen9", "measure": "simulated"},
    ],
)
def test_a_bad_argument_is_named(kwargs):
    with pytest.raises(MlirRLError, match=next(iter(kwargs))):
        gym.make(ID, **kwargs)


@pytest.mark.parametrize("mode", ["sync", "async", None])
def test_vector_environments(mode, matmul_file):
    envs, random, statuses = gym.make_vec(ID, 2, mode, files=[matmul_file]), np.random.default_rng(0), []
    envs.reset(seed=0)
    while len(statuses) < 6:
        *_, terminated, _, info = envs.step([random.choice(np.flatnonzero(mask)) for mask in envs.call("action_masks")])
        statuses += [info["status"][number] for number in np.flatnonzero(terminated)]
    envs.close()
    assert set(statuses) == {"ok"}


@pytest.mark.parametrize("id_", ["MlirRL-v1", "MlirRL-MultiDiscrete-v0"])
def test_maskable_ppo_trains(id_, matmul_file):
    with gym.make(f"mlir_rl:{id_}", files=[matmul_file]) as env:
        model = MaskablePPO("MultiInputPolicy", env, n_steps=64, batch_size=32, n_epochs=1, seed=0).learn(64)
    assert model.ep_info_buffer
    assert all(episode["r"] > FAILURE_REWARD for episode in model.ep_info_buffer)


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_stable_baselines_makes_it_by_its_id(matmul_file):
    envs = make_vec_env(ID, n_envs=2, env_kwargs={"files": [matmul_file]})
    assert len(envs.reset()["loops"]) == 2
    envs.close()


def test_files_may_be_programs_even_of_one_name(make, matmul_file):
    first, second = (Program.from_text(operators.add(size).source, name="mine") for size in (8, 16))
    env = make(files=[first, matmul_file, second, first])
    assert {each.name: each.program.flops for each in env.benchmarks} == {"mine_2": 8, "mine": 46080, "mine_3": 16}
    assert make(files=first).benchmarks[0].program is first
    with pytest.raises(MlirRLError, match="not int"):
        make(files=[3])
