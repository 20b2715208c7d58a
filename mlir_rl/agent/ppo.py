"""Masked PPO."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from mlir_rl.agent.policy import Policy
from mlir_rl.agent.rollout import Rollout
from mlir_rl.errors import MlirRLError

_WARMUP_TEMPERATURE = 0.25
"""Of the configured one. Simulated rewards have no noise, so small differences between them are worth learning."""


@dataclass
class PPOConfig:
    lr: float = 2e-3
    """Adam's learning rate. It falls linearly to a fifth over the run."""
    hidden: int = 64
    """The width of the network."""
    benchmarks_per_update: int = 8
    episodes_per_benchmark: int = 4
    """Episodes of one benchmark are judged against each other, since speedups differ far more between benchmarks."""
    temperature: float = 0.2
    """An episode this far below the best of its group in return is worth 1/e of it. Slow ones all count about alike,
    so that the policy is not scared off choices, such as a cache tile, that pay only once they are made well."""
    batches_ahead: int = 0
    """Batches that are being measured during an update. They keep many workers busy, but come from an older policy."""
    epochs: int = 4
    minibatch_size: int = 128
    clip_coef: float = 0.2
    gae_lambda: float = 0.95
    ent_coef: float = 0.2
    """It falls linearly to zero over the run."""
    vf_coef: float = 0.5
    max_grad_norm: float = 1.0
    self_imitation: float = 0.3
    """The weight of rehearsing each program's best schedule so far, during the warm-up. It falls with `ent_coef`."""
    warmup_scale: int = 2
    """Simulated episodes are cheap, so the warm-up multiplies the batch's two sizes and the minibatch by this."""

    @property
    def batch_size(self) -> int:
        return self.benchmarks_per_update * self.episodes_per_benchmark

    def for_warmup(self) -> "PPOConfig":
        sizes = ("benchmarks_per_update", "episodes_per_benchmark", "minibatch_size")
        scaled = {name: getattr(self, name) * self.warmup_scale for name in sizes}
        temperature = self.temperature * _WARMUP_TEMPERATURE
        return replace(self, epochs=-(-self.epochs // self.warmup_scale), temperature=temperature, **scaled)

    def check(self) -> None:
        may_be_zero = ("batches_ahead", "gae_lambda", "ent_coef", "vf_coef", "self_imitation")
        for name, value in vars(self).items():
            if not (value > 0 or (value == 0 and name in may_be_zero)):
                raise MlirRLError(
                    f"agent.{name} must be {'at least' if name in may_be_zero else 'above'} 0, not {value}"
                )


def judged_rewards(rollout: Rollout, config: PPOConfig) -> NDArray[np.float64]:
    """Each episode's rewards, changed so that they add up to how much better it is than the others of its benchmark."""
    rewards, returns, size = rollout.rewards.copy(), rollout.returns, config.episodes_per_benchmark
    for start in range(0, len(returns), size):
        if len(group := returns[start : start + size]) > 1:
            worth = np.exp((group - group.max()) / config.temperature)
            rewards[-1, start : start + size] += worth - worth.mean() - group
    return rewards


def advantages_of(rollout: Rollout, rewards: NDArray[np.float64], gae_lambda: float) -> NDArray[np.float32]:
    """For each decision. They are undiscounted, since a longer schedule is no worse."""
    advantages, ahead = np.zeros_like(rollout.values), np.zeros(rewards.shape[1])
    for step in reversed(range(len(rewards))):
        ahead += rewards[step]
        advantages[step] = ahead - rollout.values[step]
        ahead = np.where(rollout.decided[step], rollout.values[step] + gae_lambda * advantages[step], ahead)
    return advantages[rollout.decided]


def update(
    policy: Policy,
    optimizer: torch.optim.Optimizer,
    rollout: Rollout,
    config: PPOConfig,
    progress: float,
    random: torch.Generator,
    imitation: Callable[[], torch.Tensor | float] = float,
) -> dict[str, float]:
    """One round of PPO. `progress` runs from 0 to 1 over the training run. `imitation` gives a further loss."""
    rewards = judged_rewards(rollout, config)
    advantages = torch.from_numpy(advantages_of(rollout, rewards, config.gae_lambda))
    returns = advantages + torch.from_numpy(rollout.values[rollout.decided])
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-3)

    for group in optimizer.param_groups:
        group["lr"] = config.lr * (1 - 0.8 * progress)
    metrics = []
    for _ in range(config.epochs):
        order = torch.randperm(len(returns), generator=random)
        for batch in order.tensor_split(-(-len(returns) // config.minibatch_size)):
            observations = {key: each[batch] for key, each in rollout.observations.items()}
            logits, values = policy(observations, rollout.masks[batch])
            logs = logits.log_softmax(-1)
            log_ratio = logs.gather(1, rollout.actions[batch, None])[:, 0] - rollout.log_probabilities[batch]
            ratio = log_ratio.exp()
            clipped = ratio.clamp(1 - config.clip_coef, 1 + config.clip_coef)
            policy_loss = -torch.min(ratio * advantages[batch], clipped * advantages[batch]).mean()
            value_loss = torch.nn.functional.smooth_l1_loss(values, returns[batch])
            entropy = -(logs.exp() * logs).sum(-1).mean()

            optimizer.zero_grad()
            guidance = config.self_imitation * imitation() - config.ent_coef * entropy
            (policy_loss + config.vf_coef * value_loss + (1 - progress) * guidance).backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), config.max_grad_norm, foreach=True)
            optimizer.step()
            approx_kl, clipfrac = (ratio - 1 - log_ratio).mean(), (ratio != clipped).float().mean()
            metrics.append([each.item() for each in (policy_loss, value_loss, entropy, approx_kl, clipfrac)])
    names = ("policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac")
    return {f"losses/{name}": float(mean) for name, mean in zip(names, np.mean(metrics, 0), strict=True)}
