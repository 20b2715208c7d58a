"""The one episode loop: a policy plays a batch of episodes in a vector environment, in lockstep."""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mlir_rl.agent.policy import Policy
from mlir_rl.env.vector import MlirRLVectorEnv
from mlir_rl.schedule.schedule import Plan


class Rollout(NamedTuple):
    """Tensors have a row for each decision. Arrays have a row for each step, and a column for each episode."""

    observations: dict[str, Tensor]
    masks: Tensor
    actions: Tensor
    log_probabilities: Tensor
    decided: NDArray[np.bool_]
    """Where an episode made a decision. The tensors' rows are in this order."""
    values: NDArray[np.float32]
    rewards: NDArray[np.float64]
    """An episode that waits for the others is paid on a later step than that of its last decision."""
    endings: list[dict[str, Any]]
    """The `status` and `cached` of each episode's last `info`."""
    plans: list[Plan]

    @property
    def returns(self) -> NDArray[np.float64]:
        return self.rewards.sum(0)


Playing = Generator[None, None, Rollout]


def playing(
    policy: Policy,
    envs: MlirRLVectorEnv,
    benchmarks: Sequence[str],
    random: torch.Generator | None,
    seeds: Sequence[int] | None = None,
) -> Playing:
    """It samples with `random`, and without it takes the likeliest action. Yields before it waits for measurements."""
    observations, info = envs.reset(seed=seeds, options={"benchmark": benchmarks})
    decisions, steps, endings = [], [], dict[int, dict[str, Any]]()
    while len(endings) < envs.num_envs:
        decided = ~info["waiting"]
        seen = {key: torch.from_numpy(array[decided]) for key, array in observations.items()}
        masks = torch.from_numpy(info["action_mask"][decided].view(bool))
        with torch.inference_mode():
            logits, own_values = policy(seen, masks)
            logs = logits.log_softmax(-1)
            own = logs.argmax(-1, True) if random is None else torch.multinomial(logs.exp(), 1, generator=random)
        actions, values = np.zeros(envs.num_envs, np.int64), np.zeros(envs.num_envs, np.float32)
        actions[decided], values[decided] = own[:, 0].numpy(), own_values.numpy()
        envs.step_async(actions)
        if envs.measuring:
            yield
        observations, rewards, terminated, _, info = envs.step_wait()
        endings |= {n: {key: info[key][n] for key in ("status", "cached")} for n in np.flatnonzero(terminated).tolist()}
        decisions.append((seen, masks, own[:, 0], logs.gather(1, own)[:, 0]))
        steps.append((decided, values, rewards))
    all_seen, *others = zip(*decisions, strict=True)
    joined = {key: torch.cat([each[key] for each in all_seen]) for key in observations}
    arrays = map(np.stack, zip(*steps, strict=True))
    results = [endings[n] for n in sorted(endings)], [env.plan for env in envs.envs]
    return Rollout(joined, *map(torch.cat, others), *arrays, *results)  # type: ignore[call-arg, arg-type]


def finished(game: Playing) -> Rollout:
    try:
        while True:
            next(game)
    except StopIteration as end:
        return end.value


def by_program(plans: Sequence[Plan]) -> dict[str, list[Plan]]:
    """Under each program's hash."""
    groups: dict[str, list[Plan]] = {}
    for plan in plans:
        groups.setdefault(plan.state.program.hash, []).append(plan)
    return groups
