import gymnasium as gym
import numpy as np
import pytest

import mlir_rl
from mlir_rl import MlirRLError, Schedule
from mlir_rl.schedule.actions import CUSTOM
from tests.support import FIXTURES, HAZARDS, arguments_for, assert_close


class Quarter(mlir_rl.Action):
    name = "quarter"

    def expand(self, loops):
        return f"tile(d0={loops[0].extent // 4}) interchange(d1, d0)" if loops[0].extent > 8 else None


def offered(env):
    return {action.name for action, legal in zip(env.menu.actions, env.action_masks(), strict=False) if legal}


def test_each_multi_discrete_step_is_a_whole_transformation(matmul_file):
    with gym.make("mlir_rl:MlirRL-MultiDiscrete-v0", files=[matmul_file]) as wrapped:
        env = wrapped.unwrapped
        env.reset()
        names, sizes = [action.name for action in env.menu.actions], (0, *env.menu.sizes)
        tile, stop = np.zeros((2, len(env.action_space)), int)
        tile[:3], stop[0] = (names.index("tile"), sizes.index(8), sizes.index(16)), names.index("stop")
        *_, info = [env.step(action) for action in (tile, stop, stop)][-1]
    assert (info["status"], info["schedule"]) == ("ok", "v1; operation_1: tile(d0=8, d1=16)")


def test_masked_multi_discrete_episodes_on_the_hazards_are_all_ok():
    with gym.make("mlir_rl:MlirRL-MultiDiscrete-v0", files=sorted((FIXTURES / "hazards").iterdir())) as env:
        env.action_space.seed(0)
        for name in HAZARDS:
            env.reset(options={"benchmark": name})
            terminated = False
            while not terminated:
                masks = np.split(env.unwrapped.action_masks().astype(np.int8), env.action_space.nvec.cumsum()[:-1])
                *_, terminated, _, info = env.step(env.action_space.sample(tuple(masks)))
                assert not info["illegal_action"]
            assert info["status"] == "ok", info


def test_the_papers_id_has_its_actions_alone(matmul_file):
    with gym.make("mlir_rl:MlirRL-Paper-v0", files=[matmul_file]) as env:
        env.reset()
        with pytest.raises(MlirRLError, match="pack is not among"):
            env.unwrapped.apply("pack(1)")


def test_an_order_rules_out_earlier_stages_and_starts_anew_for_each_op(matmul_file):
    with gym.make(
        "mlir_rl:MlirRL-v0", files=[matmul_file], order=["interchange", ["tile", "pack"], "vectorize"]
    ) as made:
        env = made.unwrapped
        env.reset()
        assert offered(env) == {"interchange", "tile", "pack", "vectorize", "stop"}
        env.apply("tile(d0=8)")
        assert offered(env) == offered(env.fork()) == {"vectorize", "stop"}
        with pytest.raises(MlirRLError, match="order"):
            env.apply("interchange(d1, d0)")
        env.apply("stop")
        assert {"interchange", "tile"} < offered(env)
    with pytest.raises(MlirRLError, match="order: 'tilt'"):
        gym.make("mlir_rl:MlirRL-v0", order=["tilt"])


def test_a_new_action_is_masked_exactly_and_is_recorded_as_built_in_steps(matmul_file):
    with gym.make("mlir_rl:MlirRL-v0", files=[matmul_file], actions=["quarter"]) as made:
        env = made.unwrapped
        env.reset()
        env.step(0)
        assert offered(env) == {"stop"}
        *_, info = [env.apply("stop") for _ in range(2)][-1]
    assert info["schedule"] == "v1; operation_1: tile(d0=6) interchange(d1, d0, d2)"
    program = mlir_rl.Program.from_file(matmul_file)
    a, b = arguments_for(program)
    assert_close(mlir_rl.compile(program, Schedule.parse(info["schedule"]))(a, b), a @ b)


def test_a_new_action_cannot_take_a_built_in_name():
    with pytest.raises(MlirRLError, match="taken"):
        type("Mine", (mlir_rl.Action,), {"name": "tile"})


def test_an_action_of_the_first_release_keeps_a_name_that_was_built_in_later(matmul_file, monkeypatch):
    monkeypatch.setitem(CUSTOM, "layout", None)  # so that it is removed afterwards
    type("Mine", (Quarter,), {"name": "layout"})
    with gym.make("mlir_rl:MlirRL-v0", files=[matmul_file], actions=["layout"]) as env:
        env.reset()
        assert offered(env.unwrapped) == {"layout", "stop"}
        env.unwrapped.apply("layout")
        assert str(env.unwrapped.plan.schedule) == "v1; operation_1: tile(d0=6) interchange(d1, d0, d2)"
