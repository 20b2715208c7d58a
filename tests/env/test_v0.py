"""The v0 ids give what release 1066aeb gave."""

import json

import gymnasium as gym
import numpy as np
import pytest

from mlir_rl.machine import Machine
from tests.support import FIXTURES

MACHINE = Machine("pinned", 64, 32, (48 << 10, 1 << 20, 32 << 20))
EPISODES = json.loads((FIXTURES / "v0" / "episodes.json").read_text())
OBSERVED_STEPS = 60


@pytest.mark.parametrize("episode", EPISODES, ids=lambda each: f"{each['id']}-{each['seed']}")
def test_observations_masks_and_schedules_are_those_of_the_release(episode):
    with np.load(FIXTURES / "v0" / "steps.npz") as arrays:
        keys = (f"{episode['id']} {episode['seed']} {part}" for part in ("observations", "masks", "actions"))
        observations, masks, actions = (arrays[key] for key in keys)
    with gym.make(f"mlir_rl:{episode['id']}", threads=episode["threads"], measure="simulated", machine=MACHINE) as env:
        observation, info = env.reset(seed=episode["seed"])
        assert info == {"benchmark": episode["benchmark"]}
        for number, action in enumerate(actions):
            if number < OBSERVED_STEPS:
                flat = np.concatenate([observation[key].ravel() for key in sorted(observation)])
                np.testing.assert_array_equal(flat, observations[number])
            np.testing.assert_array_equal(env.unwrapped.action_masks(), masks[number])
            observation, _, terminated, _, info = env.step(action)
    assert (terminated, info["schedule"]) == (True, episode["schedule"])
