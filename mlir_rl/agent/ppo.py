"""Masked PPO."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.distributions import Categorical

from mlir_rl.agent.policy import Policy, stacked
from mlir_rl.agent.rollout import Episode
from mlir_rl.errors import MlirRLError


@dataclass
class PPOConfig:
    lr: float = 2e-3
    """Adam's learning rate. It falls linearly to a fifth over the run."""
    hidden: int = 64
    """The width of the network."""
    benchmarks_per_update: int = 8
    episodes_per_benchmark: int = 4
    """Episodes of one benchmark are judged against each other, since speedups differ far more between benchmarks."""
    batches_ahead: int = 0
    """Batches that are being measured during an update. They keep many workers busy, but come from an older policy."""
    epochs: int = 4
    minibatch_size: int = 128
    clip_coef: float = 0.2
    gae_lambda: float = 0.95
    ent_coef: float = 0.02
    """It falls linearly to zero over the run."""
    vf_coef: float = 0.5
    max_grad_norm: float = 1.0

    def check(self) -> None:
        may_be_zero = ("batches_ahead", "gae_lambda", "ent_coef", "vf_coef")
        for name, value in vars(self).items():
            if not (value > 0 or (value == 0 and name in may_be_zero)):
                raise MlirRLError(
                    f"agent.{name} must be {'at least' if name in may_be_zero else 'above'} 0, not {value}"
                )


def center_rewards(group: Sequence[Episode]) -> None:
    """Take from each episode's last reward the mean return of the other episodes of its benchmark."""
    returns = [sum(decision.reward for decision in episode.decisions) for episode in group]
    for episode, own in zip(group, returns, strict=True):
        if episode.decisions and len(group) > 1:
            episode.decisions[-1].reward -= (sum(returns) - own) / (len(group) - 1)


def advantages_of(episode: Episode, gae_lambda: float) -> list[float]:
    """Undiscounted: a longer schedule is no worse. Episodes always terminate, so the last next value is 0."""
    advantages, advantage, next_value = [], 0.0, 0.0
    for decision in reversed(episode.decisions):
        advantage = decision.reward + next_value - decision.value + gae_lambda * advantage
        advantages.append(advantage)
        next_value = decision.value
    return advantages[::-1]


def update(
    policy: Policy,
    optimizer: torch.optim.Optimizer,
    episodes: Sequence[Episode],
    config: PPOConfig,
    progress: float,
    random: torch.Generator,
) -> dict[str, float]:
    """One round of PPO on `episodes`. `progress` runs from 0 to 1 over the training run."""
    decisions = [decision for episode in episodes for decision in episode.decisions]
    if not decisions:
        return {}
    observations = stacked([decision.observation for decision in decisions])
    masks = torch.from_numpy(np.stack([decision.mask for decision in decisions]))
    actions = torch.tensor([decision.action for decision in decisions])
    old_logs = torch.tensor([decision.log_probability for decision in decisions])
    advantages = torch.tensor([each for episode in episodes for each in advantages_of(episode, config.gae_lambda)])
    returns = advantages + torch.tensor([decision.value for decision in decisions])
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-3)

    for group in optimizer.param_groups:
        group["lr"] = config.lr * (1 - 0.8 * progress)
    metrics = []
    for _ in range(config.epochs):
        order = torch.randperm(len(decisions), generator=random)
        for batch in order.tensor_split(-(-len(decisions) // config.minibatch_size)):
            logits, values = policy({key: each[batch] for key, each in observations.items()}, masks[batch])
            distribution = Categorical(logits=logits, validate_args=False)
            log_ratio = distribution.log_prob(actions[batch]) - old_logs[batch]  # type: ignore[no-untyped-call]
            ratio = log_ratio.exp()
            clipped = ratio.clamp(1 - config.clip_coef, 1 + config.clip_coef)
            policy_loss = -torch.min(ratio * advantages[batch], clipped * advantages[batch]).mean()
            value_loss = torch.nn.functional.smooth_l1_loss(values, returns[batch])
            entropy = distribution.entropy().mean()  # type: ignore[no-untyped-call]

            optimizer.zero_grad()
            (policy_loss + config.vf_coef * value_loss - config.ent_coef * (1 - progress) * entropy).backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), config.max_grad_norm)
            optimizer.step()
            approx_kl, clipfrac = (ratio - 1 - log_ratio).mean(), (ratio != clipped).float().mean()
            metrics.append([each.item() for each in (policy_loss, value_loss, entropy, approx_kl, clipfrac)])
    names = ("policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac")
    return {f"losses/{name}": float(mean) for name, mean in zip(names, np.mean(metrics, 0), strict=True)}
