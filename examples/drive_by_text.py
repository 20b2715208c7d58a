"""Drive the environment with text, as a person or a language model would."""

import gymnasium as gym

import mlir_rl

mlir_rl.from_einsum("ik,kj->ij", {"i": 96, "k": 200, "j": 160}).save("product.mlir")

with gym.make("mlir_rl:MlirRL-v1", files=["product.mlir"], render_mode="ansi") as env:
    env.reset()
    print(env.render())
    for text in ("fuse(operation_0)", "vectorize(d1=16, d0=6)", "tile(d1=40)", "tile(d1=32)", "stop"):
        try:
            observation, reward, terminated, truncated, info = env.unwrapped.apply(text)
        except mlir_rl.MlirRLError as error:
            print(f"\n{text} is refused, and changes nothing: {error}")
        else:
            print(f"\nAfter {text}:\n{env.render()}")

assert terminated and info["status"] == "ok", info
print(f"\n{info['speedup']:.1f} times as fast as the root")
