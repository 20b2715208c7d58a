"""Train sb3-contrib's MaskablePPO on simulated rewards. Then: mlir-rl evaluate maskable_ppo.py:play"""

import argparse

import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env

WEIGHTS = "maskable_ppo.zip"


def train(steps, seed):
    """MaskablePPO finds the environment's masks by itself."""
    envs = make_vec_env("mlir_rl:MlirRL-v1", n_envs=16, seed=seed, env_kwargs={"measure": "simulated"})
    settings = {"n_steps": 64, "batch_size": 256, "n_epochs": 4, "learning_rate": 1e-3, "gamma": 1, "ent_coef": 0.003}
    model = MaskablePPO("MultiInputPolicy", envs, seed=seed, **settings).learn(steps)
    returns = torch.tensor([each["r"] for each in model.ep_info_buffer])
    print(f"simulated speedup of the last episodes: {returns.mean().exp():.1f}")
    model.save(WEIGHTS)


def play(env):
    """The likeliest schedule first, and then samples, until `evaluate` ends it."""
    model, is_first = MaskablePPO.load(WEIGHTS), True
    while True:
        (observation, info), terminated = env.reset(), False
        while not terminated:
            action, _ = model.predict(observation, action_masks=info["action_mask"], deterministic=is_first)
            observation, _, terminated, _, info = env.step(action)
        is_first = False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)
    train(**vars(parser.parse_args()))
