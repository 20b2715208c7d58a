import math
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import mlir_rl
from mlir_rl.benchmarks import layers, operators
from mlir_rl.cost.estimate import estimated_cycles
from mlir_rl.cost.model import shipped_model
from mlir_rl.env.simulator import MACHINES
from mlir_rl.ir.builder import Builder
from mlir_rl.machine import Target
from mlir_rl.schedule.schedule import Plan, Schedule

ID = "mlir_rl:MlirRL-v1"
ALONE = """
import os, sys, gymnasium, psutil
with gymnasium.make("mlir_rl:MlirRL-Blocks-v1", measure="simulated", machine="random", threads=2) as env:
    env.action_space.seed(0)
    for seed in range(20):
        (_, info), ended = env.reset(seed=seed), False
        while not ended:
            _, reward, ended, _, info = env.step(env.action_space.sample(mask=info["action_mask"]))
        print(reward.hex(), info["schedule"])
    assert not psutil.Process().children() and "torch" not in sys.modules
    assert not os.path.exists(os.environ["MLIR_RL_CACHE_DIR"])
"""


def episode(env, seed):
    env.action_space.seed(seed)
    (observation, info), ended = env.reset(seed=seed), False
    while not ended:
        assert observation in env.observation_space
        np.testing.assert_array_equal(info["action_mask"], env.unwrapped.action_masks())
        observation, reward, ended, _, info = env.step(env.action_space.sample(mask=info["action_mask"]))
        assert not info["illegal_action"]
    return observation, reward, info


def test_it_repeats_exactly_with_no_process_no_torch_and_no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MLIR_RL_CACHE_DIR", str(tmp_path / "unused"))
    outputs = set()
    for hash_seed in ("1", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        outputs.add(subprocess.check_output([sys.executable, "-c", ALONE], timeout=120))
    assert len(outputs) == 1


@pytest.mark.parametrize(("suite", "episodes"), [("operators", 60), ("blocks", 30), ("primitives", 20), ("models", 1)])
def test_observations_stay_in_their_space_and_times_are_marked(suite, episodes):
    with gym.make(ID, suite=suite, split="validation", measure="simulated", machine="random", threads=2) as env:
        for seed in range(episodes):
            _, reward, info = episode(env, seed)
            assert (info["status"], info["simulated"], reward) == ("ok", True, math.log(info["speedup"]))


def test_a_random_machine_changes_each_episode_and_a_named_one_does_not(matmul_file):
    def machines(name):
        with gym.make(ID, files=[matmul_file], measure="simulated", machine=name) as env:
            return {env.reset(seed=seed)[0]["machine"].tobytes() for seed in range(8)}

    assert len(machines("random")) > 4
    assert len(set.union(*map(machines, MACHINES))) == len(MACHINES)
    assert machines(" Zen3") == machines("zen3")


def test_a_tile_that_spills_on_avx2_pays_on_avx512():
    def speedup(machine, tile):
        program = mlir_rl.from_einsum("ik,kj->ij", {"i": 96, "k": 128, "j": 192})
        with gym.make(ID, files=[program], measure="simulated", machine=machine) as env:
            env.reset()
            return [env.unwrapped.apply(text) for text in ("fuse(operation_0)", tile, "stop")][-1][4]["speedup"]

    large, small = "vectorize(d1=64, d0=6)", "vectorize(d1=16, d0=4)"
    assert speedup("zen3", large) < speedup("zen3", small)
    assert speedup("zen5", large) > speedup("zen5", small)


def test_flattening_does_not_make_a_transposes_scalar_reads_look_contiguous():
    build = Builder()
    program = mlir_rl.Program.from_text(
        build.text(layers.relu(build, layers.transpose(build, build.argument(256, 384), 1, 0)))
    )
    plain, flattened = (
        estimated_cycles(Plan.of(program, mlir_rl.Schedule.parse(text)).state, Target(MACHINES["zen3"]))
        for text in ("operation_1: fuse(operation_0)", "operation_1: flatten fuse(operation_0)")
    )
    assert flattened > plain


def test_the_docs_name_every_column_and_transformation():
    page = (Path(__file__).parents[2] / "docs" / "observations.md").read_text()
    with gym.make(ID) as wrapped:
        env = wrapped.unwrapped
        assert len(set(env.action_names)) == env.action_space.n
        for key, names in env.observation_columns.items():
            assert len(set(names)) == env.observation_space[key].shape[-1]
            patterned = ("in_", "output_", "input_0", "input_1", "input_2")
            assert [name for name in names if f"`{name}`" not in page and not name.startswith(patterned)] == []
        assert all(f"`{action.name}`" in page for action in env.menu.actions)


def test_the_observation_shows_constant_weights_and_conflicting_strides():

    program = mlir_rl.from_torch(torch.nn.Linear(1024, 48, bias=False), torch.ones(20, 1024))
    with gym.make(ID, files=[program], measure="simulated") as env:
        observation, columns = env.reset()[0], env.unwrapped.observation_columns
    assert observation["operands"][:2, columns["operands"].index("constant")].tolist() == [0, 1]
    assert observation["loops"][0, columns["loops"].index("input_0_set_conflict")] == 1
    assert observation["op"][columns["op"].index("is_matmul")] == 1


def shipped_cycles(benchmark, text):
    return shipped_model().cycles(Plan.of(benchmark.program, Schedule.parse(text)).state, Target(MACHINES["zen5"]))


def test_a_root_that_llvm_turns_into_gathers_is_slow():
    # Measured on a Zen 5, this root takes over ten times as long.
    relu = operators.relu(4, 512, 32, 32)
    assert shipped_cycles(relu, "v1") > 3 * shipped_cycles(relu, "v1; operation_0: vectorize(d3=32)")


def test_the_loads_that_an_unrolled_window_holds_count_as_spills():
    program, target = operators.depthwise_conv(layers.NHWC, 1, 96, 54, 7, 1).program, Target(MACHINES["zen5"])
    texts = (f"v1; operation_1: fuse(operation_0) unroll(d5=7) vectorize(d3=48, d2={rows})" for rows in (8, 4))
    spilling, fitting = (estimated_cycles(Plan.of(program, Schedule.parse(text)).state, target) for text in texts)
    assert spilling > 1.3 * fitting
