import shutil
from concurrent.futures import Future

import gymnasium as gym
import pytest
import torch

from mlir_rl import MlirRLError
from mlir_rl.agent import checkpoint
from mlir_rl.agent.policy import stacked
from mlir_rl.agent.ppo import PPOConfig
from mlir_rl.agent.rollout import walk
from mlir_rl.agent.trainer import Trainer
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.meter import Meter
from tests.support import FORMATS


class PrefersOneVectorLoop:
    """A fake measurer, so that learning can be tested without noise."""

    def __init__(self, *_):
        self.workers = 1

    def submit(self, job):
        future = Future()
        future.set_result(Measurement("ok", 100 if "vectorize(d2=" in (job.schedule or "") else 1000))
        return future

    def close(self):
        pass


@pytest.fixture
def env(matmul_file):
    with gym.make("mlir_rl:MlirRL-v0", files=[matmul_file]) as made:
        made.unwrapped.meter = made.unwrapped.roots._meter = Meter(make_measurer=PrefersOneVectorLoop)
        yield made.unwrapped


def trainer_in(env, folder, **config):
    folder.mkdir(exist_ok=True)
    return Trainer(env, PPOConfig(**{"hidden": 16, **config}), 0, folder)


def test_the_policy_learns_what_pays(env, tmp_path):
    trainer = trainer_in(env, tmp_path)
    trainer.train(400)
    (episode,) = walk(trainer.policy, [env.start(env.benchmarks[0])], random=None)
    assert "vectorize(d2=" in str(episode.cursor.plan.schedule)
    assert trainer.curve[-1][1] > trainer.curve[0][1] + 1


def test_the_policy_reads_loops_as_a_set(env, tmp_path):
    policy, observation = trainer_in(env, tmp_path).policy, stacked([env.reset()[0]])
    everything, order = torch.ones(1, len(env.table), dtype=torch.bool), torch.randperm(env.menu.max_loops)
    loops = [number for number, (kind, _) in enumerate(env.table.meanings) if kind == "loop"]
    logits, _ = policy(observation, everything)
    shuffled, _ = policy(observation | {"loops": observation["loops"][:, order]}, everything)
    torch.testing.assert_close(shuffled[0, loops], logits[0, loops][order])


def test_an_interrupted_run_resumes_to_the_same_weights(env, tmp_path, monkeypatch):
    whole, broken, resumed = (trainer_in(env, tmp_path / name) for name in ("whole", "broken", "broken"))
    whole.train(96)
    draw = broken._draw
    monkeypatch.setattr(broken, "_draw", lambda most: draw(most) if not broken.episodes else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        broken.train(96)
    resumed.resume()
    assert 0 < resumed.episodes < 96
    resumed.train(96)
    torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict())


def test_a_checkpoint_in_format_1_resumes(env, tmp_path):
    shutil.copy(FORMATS / "checkpoint-v1.pt", tmp_path / checkpoint.FILE_NAME)
    trainer = trainer_in(env, tmp_path, hidden=4)
    trainer.resume()
    assert (trainer.episodes, trainer.statuses["ok"]) == (8, 8)
    trainer.train(16)
    assert [episodes for episodes, _ in trainer.curve] == [8, 16]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda saved: saved | {"format": 99}, "upgrade mlir-rl"),
        (lambda saved: saved | {"spaces": saved["spaces"] | {"max_loops": 7}}, "max_loops=7"),
        (lambda saved: saved | {"code": print}, "damaged"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(env, tmp_path, change, cause):
    trainer = trainer_in(env, tmp_path)
    trainer.save()
    torch.save(change(checkpoint.load(trainer.checkpoint_path)), trainer.checkpoint_path)
    with pytest.raises(MlirRLError, match=rf"checkpoint\.pt: .*{cause}"):
        trainer.resume()
