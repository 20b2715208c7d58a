"""Train sb3-contrib's MaskablePPO, which finds the environment's masks by itself."""

import gymnasium as gym
from sb3_contrib import MaskablePPO

with gym.make("mlir_rl:MlirRL-v1", suite="primitives") as env:
    model = MaskablePPO("MultiInputPolicy", env, n_steps=64, seed=0).learn(128)  # a real run takes 100,000 steps

    observation, info = env.reset(seed=0)
    terminated = False
    while not terminated:
        action, _ = model.predict(observation, action_masks=env.unwrapped.action_masks(), deterministic=True)
        observation, reward, terminated, truncated, info = env.step(action)

assert info["status"] == "ok", info["detail"]
print(f"{info['benchmark']}: {info['speedup']:.2f} times as fast as the root, with {info['schedule']}")
