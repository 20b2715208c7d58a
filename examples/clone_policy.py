"""Clone a policy from the best episodes of a data set, which `mlir-rl dataset FOLDER` has written."""

import argparse
from collections import defaultdict
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--updates", type=int, default=2000)
options = parser.parse_args()
dataset = minari.MinariDataset(options.folder / "data")
keys = list(dataset.observation_space)


def features(observations):
    return torch.cat([torch.as_tensor(observations[key]).flatten(1) for key in keys], 1)


# A data set has every schedule that was tried, so only those within 20% of their program's best are imitated.
groups = defaultdict(list)
for facts in dataset.storage.get_episode_metadata(range(dataset.total_episodes)):
    groups[facts["benchmark"], facts["machine"]] += [(facts["time_ns"], facts["id"])] if facts["time_ns"] else []
best = [number for group in groups.values() for time, number in group if time <= 1.2 * min(group)[0]]
episodes = list(dataset.iterate_episodes(best))
inputs = torch.cat([features(each.observations)[:-1] for each in episodes])
masks = torch.as_tensor(np.concatenate([each.infos["action_mask"][:-1] for each in episodes]))
actions = torch.as_tensor(np.concatenate([each.actions for each in episodes]))

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(inputs.shape[1], 256), nn.ReLU(), nn.Linear(256, dataset.action_space.n))
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)
for batch in torch.randint(len(actions), (options.updates, 256)):
    loss = nn.functional.cross_entropy(policy(inputs[batch]).masked_fill(masks[batch] == 0, -1e9), actions[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"cloned from {len(episodes)} of {dataset.total_episodes} episodes, to a loss of {loss:.2f}")

with gym.make("mlir_rl:MlirRL-v1", split="validation") as env, torch.no_grad():
    for seed in range(3):
        (observation, info), terminated = env.reset(seed=seed), False
        while not terminated:
            logits = policy(features({key: each[None] for key, each in observation.items()}))[0].numpy()
            observation, _, terminated, _, info = env.step(np.where(info["action_mask"], logits, -np.inf).argmax())
        assert info["status"] == "ok", info["detail"]
        print(f"{info['benchmark']}: {info['speedup']:.1f} times as fast as the root")
