from concurrent.futures import Future
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

from mlir_rl import MlirRLError
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.meter import Meter
from tests.support import FakeMeasurer, workers

ID = "mlir_rl:MlirRL-v1"


class Held(FakeMeasurer):
    """It answers for schedules only once it is told to."""

    held = []  # noqa: RUF012

    def submit(self, job):
        future = Future()
        self.held.append(future) if job.schedule else future.set_result(Measurement("ok", 1000))
        return future


def legal(info, random):
    return np.array([random.choice(np.flatnonzero(mask)) for mask in info["action_mask"]])


def test_it_steps_as_gymnasiums_own_vector_environment_does():
    ours, theirs = (gym.make_vec(ID, 3, mode, measure="simulated", machine="random") for mode in (None, "sync"))
    random, (seen, expected), ended = np.random.default_rng(0), (ours.reset(seed=5), theirs.reset(seed=5)), 0
    for _ in range(120):
        np.testing.assert_equal(seen[:-1], expected[:-1])
        np.testing.assert_equal(
            {key: seen[-1][key] for key in expected[-1] if "illegal" not in key},
            {key: value for key, value in expected[-1].items() if "illegal" not in key},
        )
        assert seen[0] in ours.observation_space
        actions = legal(seen[-1], random)
        seen, expected = ours.step(actions), theirs.step(actions)
        ended += seen[2].sum()
    assert ended > 6


def test_in_lockstep_every_episode_is_submitted_before_any_is_waited_for(matmul_file):
    with closing(gym.make_vec(ID, 4, files=[matmul_file], lockstep=True, cache=False)) as envs:
        meter = Meter(False, make_measurer=Held)
        for env in envs.envs:
            env.meter = meter
        random, (_, info) = np.random.default_rng(1), envs.reset(seed=0)
        for number, env in enumerate(envs.envs):
            env.apply(f"vectorize(d1={2 + number})")
        info["action_mask"] = envs.call("action_masks")
        envs.step_async(legal(info, random))
        while not envs.measuring:
            _, rewards, terminated, _, info = envs.step_wait()
            assert not rewards.any() and not terminated.any()
            envs.step_async(legal(info, random))
        assert (info["waiting"].any(), len(Held.held)) == (True, 4)
        for future in Held.held:
            future.set_result(Measurement("ok", 100))
        _, rewards, terminated, _, info = envs.step_wait()
        assert terminated.all()
        np.testing.assert_allclose(rewards, np.log(10))


def test_its_episodes_share_their_workers(matmul_file):
    before = len(workers())
    with closing(gym.make_vec(ID, 6, files=[matmul_file], lockstep=True, workers=2, cache=False)) as envs:
        random, (_, info), terminated = np.random.default_rng(0), envs.reset(seed=0), [False]
        while not any(terminated):
            _, _, terminated, _, info = envs.step(legal(info, random))
        assert (list(info["status"]), len(workers()) - before) == (["ok"] * 6, 2)
        with pytest.raises(MlirRLError, match="6 of each"):
            envs.reset(options={"benchmark": ["mine"] * 2})
    assert len(workers()) == before
