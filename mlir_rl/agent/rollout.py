"""Walking many episodes in step, so that the network sees them as one batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from mlir_rl.agent.policy import Policy, stacked
from mlir_rl.env.actions import ActionTable
from mlir_rl.env.observation import Observation, Observer
from mlir_rl.machine import Machine, host
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.schedule import Plan


@dataclass
class Decision:
    observation: Observation
    mask: NDArray[np.bool_]
    action: int
    log_probability: float
    value: float
    plan: Plan
    """After the action."""
    reward: float = 0.0


@dataclass
class Episode:
    cursor: Cursor
    decisions: list[Decision] = field(default_factory=list)


@torch.no_grad()
def walk(
    policy: Policy, cursors: Sequence[Cursor], random: torch.Generator | None, machines: Sequence[Machine] = ()
) -> list[Episode]:
    """Take each cursor to its end: by sampling with `random`, and without it by the likeliest action."""
    episodes = [Episode(cursor) for cursor in cursors]
    table = ActionTable(cursors[0].menu)
    placed = zip(episodes, machines or [host()] * len(episodes), strict=True)
    running = [(episode, Observer(episode.cursor.menu, machine)) for episode, machine in placed]
    while running := [(episode, observer) for episode, observer in running if not episode.cursor.done]:
        observations = [observer.observe(episode.cursor) for episode, observer in running]
        masks = np.stack([table.mask(episode.cursor.choice) for episode, _ in running])
        logits, values = policy(stacked(observations), torch.from_numpy(masks))
        logs = logits.log_softmax(-1)
        actions = logs.argmax(-1, True) if random is None else torch.multinomial(logs.exp(), 1, generator=random)
        chosen = zip(actions[:, 0].tolist(), logs.gather(1, actions)[:, 0].tolist(), values.tolist(), strict=True)
        for (episode, _), observation, mask, (action, log, value) in zip(
            running, observations, masks, chosen, strict=True
        ):
            episode.cursor.choose(table.meanings[action][1])
            episode.decisions.append(Decision(observation, mask, action, log, value, episode.cursor.plan))
    return episodes
