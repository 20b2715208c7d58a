import math
import shutil

import gymnasium as gym
import pytest
import torch

from mlir_rl import MlirRLError
from mlir_rl.agent import checkpoint
from mlir_rl.agent.agent import Agent
from mlir_rl.agent.policy import stacked
from mlir_rl.agent.ppo import PPOConfig
from mlir_rl.agent.teacher import Teacher, TeacherConfig
from mlir_rl.agent.trainer import Trainer
from mlir_rl.benchmarks import operators
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Plan
from tests.support import FORMATS, FakeMeasurer


class PrefersOneVectorLoop(FakeMeasurer):
    """So that learning can be tested without noise."""

    def measure(self, job):
        return Measurement("ok", 100 if "vectorize(d2=" in (job.schedule or "") else 1000)


@pytest.fixture
def env(matmul_file, request):
    with gym.make(f"mlir_rl:{getattr(request, 'param', 'MlirRL-v1')}", files=[matmul_file]) as made:
        made.unwrapped.meter = Meter(make_measurer=PrefersOneVectorLoop)
        yield made.unwrapped


def trainer_in(env, folder, **config):
    folder.mkdir(exist_ok=True)
    return Trainer(env, PPOConfig(**{"hidden": 16, **config}), 0, folder)


@pytest.mark.parametrize("batches_ahead", [0, 1])
def test_the_policy_learns_what_pays(env, tmp_path, batches_ahead):
    trainer = trainer_in(env, tmp_path, batches_ahead=batches_ahead)
    trainer.train(400)
    assert trainer.statuses.total() == 400
    assert "vectorize(d2=" in str(trainer.agent.likeliest(Plan.of(env.benchmarks[0].program), 1).schedule)
    assert trainer.curve[-1] == (400, pytest.approx(math.log(10)))


def test_the_warm_up_learns_in_the_simulator_and_the_curve_is_measured(env, tmp_path):
    env = env.variant([operators.matmul(96, 200, 128)], simulator=None)
    trainer, root = trainer_in(env, tmp_path), Plan.of(env.benchmarks[0].program)
    trainer.train(8, 1024)
    assert (trainer.warmup_episodes, trainer.statuses.total()) == (1024, 8)
    assert trainer.tried == trainer.warmup_measurements + 8
    assert {round(math.exp(earned)) for _, earned in trainer.curve} <= {1, 10}
    learned = trainer.agent.likeliest(root, 1)
    assert trainer.agent.cycles(learned.state, 1) < trainer.agent.cycles(root.state, 1) / 3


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
    monkeypatch.setattr(broken, "_draw", lambda *arguments: draw(*arguments) if not broken.episodes else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        broken.train(96)
    resumed.resume()
    assert 0 < resumed.episodes < 96
    resumed.train(96)
    torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict())


@pytest.mark.parametrize("env", ["MlirRL-v0"], indirect=True)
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
        (lambda saved: {key: saved[key] for key in saved.keys() - {"random"}}, "damaged"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(env, tmp_path, change, cause):
    trainer = trainer_in(env, tmp_path)
    trainer.save()
    torch.save(change(checkpoint.load(trainer.checkpoint_path)), trainer.checkpoint_path)
    with pytest.raises(MlirRLError, match=rf"checkpoint\.pt: .*{cause}"):
        trainer.resume()


def test_one_wrong_byte_in_a_checkpoint_is_noticed(env, tmp_path):
    trainer = trainer_in(env, tmp_path)
    trainer.save()
    data = bytearray(trainer.checkpoint_path.read_bytes())
    data[data.index(trainer.policy.vectors.weight.detach().numpy().tobytes())] ^= 1
    trainer.checkpoint_path.write_bytes(data)
    with pytest.raises(MlirRLError, match=r"checkpoint\.pt: it is damaged"):
        trainer.resume()


def test_searches_that_were_under_way_at_a_checkpoint_are_done_and_counted_once(env):
    benchmarks = [operators.matmul(24, 20, size) for size in range(40, 45)]
    config = TeacherConfig(programs=5, measurements=6, updates=1, final_updates=0)
    first, resumed = (Teacher(Agent.untrained(env.menu, 8), benchmarks, env.meter, config, 0) for _ in range(2))
    list(first.rounds())
    saved = first.state_dict()
    resumed.load_state_dict(saved | {"studied": saved["studied"][3:], "settled": 0, "measurements": 12})
    list(resumed.rounds())
    assert sorted(each.name for each in resumed.studied) == sorted(each.name for each in benchmarks)
    assert resumed.measurements == first.measurements == 30


def test_a_warm_up_that_runs_out_of_time_ends_and_stays_ended_on_resuming(env, tmp_path):
    first = Trainer(env, PPOConfig(), 0, tmp_path)
    first.train(0, 10**6, 1e-9)
    assert first.warmup_episodes == PPOConfig().for_warmup().batch_size
    second = Trainer(env, PPOConfig(), 0, tmp_path)
    second.resume()
    second.train(0, 10**6, 1e-9)
    assert second.warmup_episodes == first.warmup_episodes
