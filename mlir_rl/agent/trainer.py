"""The training loop: learn from search if asked, warm up on simulated rewards, and end on measured ones."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Never

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from mlir_rl.agent import checkpoint, ppo
from mlir_rl.agent.agent import Agent, load_agent
from mlir_rl.agent.calibration import Calibration
from mlir_rl.agent.rollout import Playing, Rollout, finished, playing
from mlir_rl.agent.self_imitation import SelfImitation
from mlir_rl.agent.teacher import Teacher, TeacherConfig
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.env.environment import MlirRLEnv
from mlir_rl.env.simulator import Simulator
from mlir_rl.env.vector import MlirRLVectorEnv
from mlir_rl.errors import MlirRLError
from mlir_rl.files import remove_drafts
from mlir_rl.measure.leases import own_core
from mlir_rl.process import uninterrupted

_CURVE_PROGRAMS, _CURVE_POINTS = 16, 8
_CALIBRATION_START = 0.05
"""Of the warm-up. Before that, the policy prefers nothing that is worth measuring."""
_WARMUP_SHARE = 0.85
"""Of the fall of the learning rate and the entropy bonus, since measured rewards are too few to undo a large step."""
_LR_AFTER_WARMUP = 0.25
"""At the full rate, the noise of measured rewards undoes more of the warm-up than they add to it."""


class Trainer:
    def __init__(
        self,
        env: MlirRLEnv,
        config: ppo.PPOConfig,
        seed: int,
        folder: Path,
        teaching: TeacherConfig | None = None,
        init: str | None = None,
        validation: Sequence[Benchmark] = (),
    ) -> None:
        """The learning curve follows some of `validation`, or else of the environment's own programs."""
        config.check()
        self.env, self.config, self.folder = env, config, folder
        self.checkpoint_path = folder / checkpoint.FILE_NAME
        torch.set_num_threads(1)  # the cores are for measuring
        torch.manual_seed(seed)
        self.agent = load_agent(init, env.menu) if init else Agent.untrained(env.menu, config.hidden)
        self.policy = self.agent.policy
        self.teacher = Teacher(self.agent, env.benchmarks, env.meter, teaching or TeacherConfig(), seed)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), config.lr, eps=1e-5, fused=True)
        self.random = torch.Generator().manual_seed(seed)
        self.episodes = self.warmup_episodes = self.warmup_measurements = 0
        self.warmup_seconds = 0.0
        self.statuses: Counter[str] = Counter()
        self.curve: list[tuple[int, float]] = []
        """Schedules tried so far, and the mean measured return of the likeliest schedules on fixed programs."""
        programs = validation or env.benchmarks
        self._validation = env.variant(programs[:: -(-len(programs) // _CURVE_PROGRAMS)], simulator=None)

    @property
    def tried(self) -> int:
        return self.teacher.measurements + self.warmup_measurements + self.episodes

    @cached_property
    def _weights(self) -> torch.Tensor:
        """A rare family is drawn more often, or what the policy learns for the others would overwrite its part."""
        families = [benchmark.program.family for benchmark in self.env.benchmarks]
        counts = Counter(families)
        return torch.tensor([counts[family] ** -0.5 for family in families])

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
            self.warmup_episodes = saved.get("warmup_episodes", 0)
            self.warmup_measurements = saved.get("warmup_measurements", 0)
            self.warmup_seconds = saved.get("warmup_seconds", 0.0)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise MlirRLError(f"{path}: it is damaged: part of it is missing or does not fit ({error})") from None

    def save(self) -> None:
        contents = self.agent.contents() | {
            "environment": self.env.arguments,
            "teacher": self.teacher.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "random": self.random.get_state(),
            "episodes": self.episodes,
            "warmup_episodes": self.warmup_episodes,
            "warmup_measurements": self.warmup_measurements,
            "warmup_seconds": self.warmup_seconds,
            "statuses": dict(self.statuses),
            "curve": self.curve,
        }
        with uninterrupted():
            checkpoint.save(self.checkpoint_path, contents)

    def train(self, episodes: int, warmup_episodes: int = 0, warmup_seconds: float = math.inf) -> None:
        """Finish the teacher's searches and the warm-up, then go on until `episodes` have been played in all.

        The warm-up ends at whichever of its limits comes first, and anneals towards that.
        """
        remove_drafts(self.folder)
        self.save()
        with SummaryWriter(self.folder / "tensorboard", purge_step=self.tried + 1) as self._board:
            if not self.teacher.done:
                self._teach()
            if not self.episodes and self.warmup_episodes < warmup_episodes:
                self._warm_up(warmup_episodes, warmup_seconds)
            if self.episodes < episodes:
                self._reinforce(episodes)
        checkpoint.save(self.folder / checkpoint.POLICY_FILE_NAME, self.agent.contents())

    def _teach(self) -> None:
        teacher, total = self.teacher, self.teacher.config.programs
        with tqdm(total=total, initial=len(teacher.studied), desc="Teaching", unit="program") as bar:
            try:
                for metrics in teacher.rounds():
                    self._log(metrics, self.tried)
                    self._advance(bar, len(teacher.studied))
            except (KeyboardInterrupt, SystemExit):
                self.save()
                raise
        self.save()

    def _warm_up(self, total: int, seconds: float) -> None:
        env, config = self.env, self.config.for_warmup()
        machine = env.meter.machine_for(env.benchmarks[0].program)
        simulated = env.variant(env.benchmarks, env.simulator or Simulator(machine, self.agent.cost_model.model))
        imitation = SelfImitation(self.agent, machine, self.warmup_episodes)
        calibration = Calibration(self.agent, env.meter, self.warmup_episodes)
        with tqdm(total=total, initial=self.warmup_episodes, desc="Warming up", unit="episode") as bar:
            start = time.monotonic() - self.warmup_seconds
            while (done := max(self.warmup_episodes / total, self.warmup_seconds / seconds)) < 1:
                with own_core():
                    rollout = finished(self._draw(simulated, config, total - self.warmup_episodes))
                    with uninterrupted():
                        if config.self_imitation:
                            imitation.note(rollout.plans)
                        metrics = self._update(rollout, config, _WARMUP_SHARE * done, imitation.loss)
                        self.warmup_seconds = time.monotonic() - start
                        self.warmup_episodes += len(rollout.endings)
                        if not env.simulator and done > _CALIBRATION_START and self.warmup_episodes < total:
                            metrics |= calibration.learn()
                            self.warmup_measurements += calibration.measure(rollout.plans)
                        self.save()
                self._log({f"simulated/{name}": value for name, value in metrics.items()}, self.warmup_episodes)
                bar.update(len(rollout.endings))

    def _reinforce(self, episodes: int) -> None:
        """Every update is saved, and a signal waits for that. It loses only draws, whose measurements are cached."""
        config, games, drawn = self.config, deque[Playing](), self.episodes
        start, prefix = _WARMUP_SHARE * bool(self.warmup_episodes), "simulated/" * bool(self.env.simulator)
        if self.warmup_episodes and not self.env.simulator:
            config = replace(config, lr=_LR_AFTER_WARMUP * config.lr)
        with tqdm(total=episodes, initial=self.episodes, desc="Training", unit="episode", smoothing=0.1) as bar:
            if not self.curve:
                self._validate(bar)
            while self.episodes < episodes:
                while drawn < episodes and len(games) <= config.batches_ahead:
                    games.append(self._draw(self.env, config, episodes - drawn))
                    drawn += config.batch_size
                    with own_core():
                        next(games[-1])
                rollout = finished(games.popleft())
                with own_core(), uninterrupted():
                    metrics = self._update(rollout, config, start + (1 - start) * self.episodes / episodes)
                    self.episodes += len(rollout.endings)
                    self.statuses.update(str(ending["status"]) for ending in rollout.endings)
                    self.save()
                self._log({prefix + name: value for name, value in metrics.items()}, self.tried)
                self._advance(bar, self.episodes)

    def _draw(self, env: MlirRLEnv, config: ppo.PPOConfig, most: int) -> Playing:
        """A batch of episodes. Those of one benchmark share a seed, and so a simulated machine."""
        numbers = torch.multinomial(self._weights, config.benchmarks_per_update, True, generator=self.random)
        draws = torch.stack([numbers, torch.randint(2**31, numbers.shape, generator=self.random)], 1)
        places, seeds = draws.repeat_interleave(config.episodes_per_benchmark, 0)[:most].T.tolist()
        names = [env.benchmarks[place].name for place in places]
        return playing(self.policy, MlirRLVectorEnv(len(names), lockstep=True, like=env), names, self.random, seeds)

    def _update(
        self,
        rollout: Rollout,
        config: ppo.PPOConfig,
        progress: float,
        imitation: Callable[[], torch.Tensor | float] = float,
    ) -> dict[str, float]:
        return ppo.update(self.policy, self.optimizer, rollout, config, progress, self.random, imitation) | {
            "charts/episodic_return": float(rollout.returns.mean()),
            "charts/episodic_length": float(rollout.decided.sum(0).mean()),
            "charts/failure_rate": float(np.mean([ending["status"] != "ok" for ending in rollout.endings])),
            "charts/cache_hit_rate": float(np.mean([ending["cached"] for ending in rollout.endings])),
        }

    def _advance(self, bar: "tqdm[Never]", done: int) -> None:
        total, before = int(bar.total or 1), bar.n
        bar.update(done - before)
        if done * _CURVE_POINTS // total > before * _CURVE_POINTS // total:
            self._validate(bar)
        self.save()

    def _validate(self, bar: "tqdm[Never]") -> None:
        names = [benchmark.name for benchmark in self._validation.benchmarks]
        envs = MlirRLVectorEnv(len(names), lockstep=True, like=self._validation)
        earned = float(finished(playing(self.policy, envs, names, None)).returns.mean())
        self.curve.append((self.tried, earned))
        bar.set_postfix(validation_speedup=f"{np.exp(earned):.3g}", refresh=False)
        self._log({"charts/validation_return": earned}, self.tried)

    def _log(self, metrics: dict[str, float], step: int) -> None:
        for name, value in metrics.items():
            self._board.add_scalar(name, value, step)
