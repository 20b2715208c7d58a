"""An agent in one file. Run it to train on simulated rewards, and then: mlir-rl evaluate my_agent.py:play"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

WEIGHTS = Path("my_agent.pt")
EPISODES, PROGRAMS = 8, 4  # an update has 8 episodes of each of 4 programs


class Policy(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.keys, inputs = list(observation_space), gym.spaces.flatdim(observation_space)
        self.layers = nn.Sequential(nn.Linear(inputs, 128), nn.Tanh(), nn.Linear(128, action_space.n))

    def forward(self, observations, masks):
        """Takes a batch, and gives a distribution over each one's legal actions."""
        features = torch.cat([torch.as_tensor(observations[key]).flatten(1) for key in self.keys], 1)
        logits = self.layers(features).masked_fill(torch.as_tensor(masks) == 0, -1e9)
        return torch.distributions.Categorical(logits=logits, validate_args=False)


def train(updates, seed):
    """REINFORCE, in which each episode is judged against the others of its program."""
    torch.manual_seed(seed)
    envs = gym.make_vec("mlir_rl:MlirRL-v1", EPISODES * PROGRAMS, lockstep=True, measure="simulated")
    policy, random = Policy(envs.single_observation_space, envs.single_action_space), np.random.default_rng(seed)
    optimizer, history = torch.optim.Adam(policy.parameters(), lr=2e-3), []
    for update in range(updates):
        # Equal seeds draw the same program.
        observations, info = envs.reset(seed=random.integers(1 << 30, size=PROGRAMS).repeat(EPISODES).tolist())
        log_probabilities, entropies, terminated = 0, 0, [False]
        while not all(terminated):
            choices, playing = policy(observations, info["action_mask"]), torch.as_tensor(~info["waiting"])
            actions = choices.sample()
            log_probabilities += choices.log_prob(actions) * playing
            entropies += choices.entropy() * playing
            observations, rewards, terminated, _, info = envs.step(actions.numpy())
        returns = torch.as_tensor(rewards).view(PROGRAMS, EPISODES)
        advantages = ((returns - returns.mean(1, True)) / (returns.std(1, keepdim=True) + 0.1)).flatten()
        optimizer.zero_grad()
        (-advantages * log_probabilities - 0.01 * (1 - update / updates) * entropies).mean().backward()
        optimizer.step()
        history.append(returns.mean())
        if update % 50 == 0:  # one update's programs are too few to show progress
            print(f"update {update}: simulated speedup {np.exp(np.mean(history[-50:])):.1f}", flush=True)
    torch.save(policy.state_dict(), WEIGHTS)


@torch.no_grad()
def play(env):
    """The likeliest schedule first, and then samples, until `evaluate` ends it."""
    policy = Policy(env.observation_space, env.action_space)
    policy.load_state_dict(torch.load(WEIGHTS))
    is_first = True
    while True:
        (observation, info), terminated = env.reset(), False
        while not terminated:
            choices = policy({key: each[None] for key, each in observation.items()}, info["action_mask"][None])
            action = choices.mode if is_first else choices.sample()
            observation, _, terminated, _, info = env.step(action.item())
        is_first = False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)
    train(**vars(parser.parse_args()))
