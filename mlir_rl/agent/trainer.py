"""The training loop: sample episodes, measure them all at once, update, save."""

import statistics
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, Never

import torch
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from mlir_rl.agent import checkpoint, ppo
from mlir_rl.agent.agent import Agent, load_agent
from mlir_rl.agent.rollout import Episode, walk
from mlir_rl.agent.teacher import Teacher, TeacherConfig
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.env.environment import MlirRLEnv
from mlir_rl.env.rewards import episode_return
from mlir_rl.errors import MlirRLError
from mlir_rl.files import remove_drafts
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.leases import own_core
from mlir_rl.process import uninterrupted

_Measured = list[tuple[int, Future[Measurement]]]
"""Measurements, each after the number of decisions that it follows."""


class _Played(NamedTuple):
    benchmark: Benchmark
    episode: Episode
    measured: _Measured


class Trainer:
    def __init__(
        self,
        env: MlirRLEnv,
        config: ppo.PPOConfig,
        seed: int,
        folder: Path,
        teaching: TeacherConfig | None = None,
        init: str | None = None,
    ) -> None:
        config.check()
        self.env, self.config, self.folder = env, config, folder
        self.checkpoint_path = folder / checkpoint.FILE_NAME
        torch.set_num_threads(1)  # the cores are for measuring
        torch.manual_seed(seed)
        self.agent = load_agent(init, env.menu) if init else Agent.untrained(env.menu, config.hidden)
        self.policy = self.agent.policy
        self.teacher = Teacher(self.agent, env.benchmarks, env.meter, teaching or TeacherConfig(), seed)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), config.lr, eps=1e-5)
        self.random = torch.Generator().manual_seed(seed)
        self.episodes = 0
        self.statuses: Counter[str] = Counter()
        self.curve: list[tuple[int, float]] = []
        """Schedules tried so far, and the policy's mean return on the last batch."""

    @property
    def tried(self) -> int:
        return self.teacher.measurements + self.episodes

    def resume(self) -> None:
        path = self.checkpoint_path
        saved = checkpoint.load(path)
        checkpoint.check_spaces(path, saved, self.env.menu)
        if (hidden := saved.get("hidden")) != self.policy.hidden:
            raise MlirRLError(f"{path}: it was trained with agent.hidden={hidden}, not {self.policy.hidden}")
        if "optimizer" not in saved:
            raise MlirRLError(f"{path}: it holds a policy alone; start a new run from it with init=PATH")
        try:
            self.agent.load(saved)
            self.teacher.load_state_dict(saved["teacher"])
            self.optimizer.load_state_dict(saved["optimizer"])
            self.random.set_state(saved["random"])
            self.episodes, self.statuses, self.curve = saved["episodes"], Counter(saved["statuses"]), saved["curve"]
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise MlirRLError(f"{path}: it is damaged: part of it is missing or does not fit ({error})") from None

    def save(self) -> None:
        contents = self.agent.contents() | {
            "environment": self.env.arguments,
            "teacher": self.teacher.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "random": self.random.get_state(),
            "episodes": self.episodes,
            "statuses": dict(self.statuses),
            "curve": self.curve,
        }
        with uninterrupted():
            checkpoint.save(self.checkpoint_path, contents)

    def train(self, episodes: int) -> None:
        """Finish the teacher's searches, then go on until `episodes` have been played in all."""
        remove_drafts(self.folder)
        self.save()
        with SummaryWriter(self.folder / "tensorboard", purge_step=self.tried + 1) as board:
            if not self.teacher.done:
                self._teach(board)
            if self.episodes < episodes:
                self._reinforce(episodes, board)
        checkpoint.save(self.folder / checkpoint.POLICY_FILE_NAME, self.agent.contents())

    def _teach(self, board: SummaryWriter) -> None:
        teacher = self.teacher
        with tqdm(total=teacher.config.programs, initial=len(teacher.studied), desc="Teaching", unit="program") as bar:
            try:
                for metrics in teacher.rounds():
                    bar.update(len(teacher.studied) - bar.n)
                    self._record(metrics, board, bar)
            except (KeyboardInterrupt, SystemExit):
                self.save()
                raise
        self.save()

    def _reinforce(self, episodes: int, board: SummaryWriter) -> None:
        """Every update is saved, and a signal waits for that. It loses only draws, whose measurements are cached."""
        batches, drawn = deque[list[_Played]](), self.episodes
        with tqdm(total=episodes, initial=self.episodes, desc="Training", unit="episode", smoothing=0.1) as bar:
            while self.episodes < episodes:
                while drawn < episodes and len(batches) <= self.config.batches_ahead:
                    batches.append(self._play(self._draw(episodes - drawn)))
                    drawn += len(batches[-1])
                played, metrics = self._collect(batches.popleft(), bar)
                progress = self.episodes / episodes
                with own_core(), uninterrupted():
                    metrics |= ppo.update(self.policy, self.optimizer, played, self.config, progress, self.random)
                    self.episodes += len(played)
                    self._record(metrics, board, bar)

    def _record(self, metrics: dict[str, float], board: SummaryWriter, bar: "tqdm[Never]") -> None:
        if (earned := metrics.get("charts/episodic_return")) is not None:
            self.curve.append((self.tried, earned))
            bar.set_postfix(log_speedup=f"{earned:.2f}", refresh=False)
        self.save()
        for name, value in metrics.items():
            board.add_scalar(name, value, self.tried)

    def _draw(self, most: int) -> list[Benchmark]:
        """The benchmark of each episode in a batch."""
        benchmarks, config = self.env.benchmarks, self.config
        numbers = torch.randint(len(benchmarks), (config.benchmarks_per_update,), generator=self.random).tolist()
        return [benchmarks[number] for number in numbers for _ in range(config.episodes_per_benchmark)][:most]

    def _play(self, benchmarks: Sequence[Benchmark]) -> list[_Played]:
        machines = [self.env.meter.machine_for(benchmark.program) for benchmark in benchmarks]
        with own_core():
            episodes = walk(self.policy, [self.env.start(benchmark) for benchmark in benchmarks], self.random, machines)
        return list(map(_Played, benchmarks, episodes, map(self._submit, episodes)))

    def _collect(self, batch: Sequence[_Played], bar: "tqdm[Never]") -> tuple[list[Episode], dict[str, float]]:
        episodes, returns, outcomes = [each.episode for each in batch], [], []
        for each in batch:
            earned, outcome = self._pay(*each)
            returns.append(earned)
            outcomes.append(outcome)
            bar.update()
        self.statuses.update(outcome.status for outcome in outcomes)
        size = self.config.episodes_per_benchmark
        for start in range(0, len(episodes), size):
            ppo.center_rewards(episodes[start : start + size])
        return episodes, {
            "charts/episodic_return": statistics.fmean(returns),
            "charts/episodic_length": statistics.fmean(len(episode.decisions) for episode in episodes),
            "charts/failure_rate": statistics.fmean(outcome.status != "ok" for outcome in outcomes),
            "charts/cache_hit_rate": statistics.fmean(outcome.cached for outcome in outcomes),
        }

    def _submit(self, episode: Episode) -> _Measured:
        plans = {episode.cursor.plan.schedule: (len(episode.decisions), episode.cursor.plan)}
        if self.env.reward_kind == "immediate":
            for number, decision in reversed(list(enumerate(episode.decisions, 1))):
                if decision.plan.schedule.steps:
                    plans[decision.plan.schedule] = (number, decision.plan)
        return [(number, self.env.measure(plan)) for number, plan in sorted(plans.values(), key=lambda pair: pair[0])]

    def _pay(self, benchmark: Benchmark, episode: Episode, measurements: _Measured) -> tuple[float, Measurement]:
        """Give the decisions the rewards that the environment's steps would. Gives their sum, and how it ended."""
        paid = 0.0
        for number, future in measurements:
            measurement = future.result()
            earned = episode_return(measurement, self.env.roots.of(benchmark, measurement))
            if number:
                episode.decisions[number - 1].reward = earned - paid
            paid = earned
            if measurement.status != "ok":
                del episode.decisions[number:]
                break
        return paid, measurement
