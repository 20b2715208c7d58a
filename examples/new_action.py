"""Add an action of your own, which stands for built-in transformations."""

import gymnasium as gym

import mlir_rl


class BlockReductions(mlir_rl.Action):
    """Cut each long reduction into pieces of 64, in one step."""

    name = "block_reductions"

    def expand(self, loops):
        sizes = [f"d{number}=64" for number, loop in enumerate(loops) if loop.reduction and loop.extent > 64]
        return f"tile({', '.join(sizes)})" if sizes else None


mlir_rl.from_einsum("ik,kj->ij", {"i": 96, "k": 200, "j": 160}).save("product.mlir")

with gym.make("mlir_rl:MlirRL-v1", files=["product.mlir"], actions=["block_reductions", "vectorize"]) as env:
    env.reset()
    assert env.unwrapped.action_masks()[0]
    env.step(0)
    assert not env.unwrapped.action_masks()[0]  # no long reduction is left
    terminated = False
    while not terminated:
        *_, terminated, _, info = env.unwrapped.apply("stop")

assert info["status"] == "ok", info["detail"]
print(info["schedule"])
