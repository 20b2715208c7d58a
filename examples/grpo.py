"""Fine-tune a language model to schedule programs, with TRL's GRPO trainer. It needs: pip install trl"""

import argparse

import gymnasium as gym
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


class Scheduling:
    """TRL makes one for each rollout, and offers the model its other public methods as tools."""

    def __init__(self):
        # Leave `measure` out for real rewards.
        self._env = gym.make("mlir_rl:MlirRL-Text-v1", measure="simulated")

    def reset(self, seed, **_):
        """TRL passes the columns of a row, so the rollouts of a group get the same program."""
        self._return, self._ended = 0.0, False
        return self._env.reset(seed=seed)[0]

    def get_reward(self):
        """An episode that was left unfinished earns nothing but its penalties."""
        return self._return

    def transform(self, move: str) -> str:
        """Apply one transformation to the program, or a whole schedule.

        Args:
            move: One of the legal moves, such as `stop`, or a schedule that starts with `v1;`.

        Returns:
            The program as it then stands.
        """
        if self._ended:
            return "The episode is over."
        observation, reward, self._ended, _, _ = self._env.step(move)
        self._return += reward
        return observation


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-0.6B", help="one whose chat template has tools")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--tokens", type=int, default=8192, help="of one rollout, with the observations")
    options = parser.parse_args()
    prompt = [{"role": "user", "content": "Call `transform` until the episode is over.\n\n"}]
    rows = Dataset.from_list([{"prompt": prompt, "seed": seed} for seed in range(options.steps)])
    has_gpu = torch.cuda.is_available()
    settings = GRPOConfig(
        "grpo", max_steps=options.steps, max_completion_length=options.tokens, use_cpu=not has_gpu, bf16=has_gpu
    )
    trainer = GRPOTrainer(options.model, args=settings, train_dataset=rows, environment_factory=Scheduling)
    trainer.train()
