"""A trained policy as a function of one observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from mlir_rl.agent.agent import load_agent
from mlir_rl.agent.checkpoint import SHIPPED
from mlir_rl.agent.policy import Policy
from mlir_rl.errors import MlirRLError
from mlir_rl.files import AnyPath


class PretrainedPolicy:
    """Both methods take an observation and its mask, or a batch of each."""

    def __init__(self, network: Policy) -> None:
        self._network = network

    def __call__(self, observation: Mapping[str, Any], mask: ArrayLike) -> Any:
        """The likeliest action."""
        likeliest = self.probabilities(observation, mask).argmax(-1)
        return likeliest if likeliest.ndim else int(likeliest)

    def probabilities(self, observation: Mapping[str, Any], mask: ArrayLike) -> NDArray[np.float64]:
        """Of each action. They are 0 where the mask is."""
        legal, network = np.asarray(mask, bool), self._network
        batch, arrays = (
            legal.shape[:-1],
            {key: np.asarray(observation.get(key, ()), np.float32) for key in network.shapes},
        )
        found = {"the mask": legal.shape} | {key: each.shape for key, each in arrays.items()}
        for key, shape in {"the mask": [network.actions], **network.shapes}.items():
            if found[key] != (*batch, *shape):
                raise MlirRLError(f"this policy needs the shape {(*batch, *shape)} for {key}, and not {found[key]}")
        rows = {key: torch.tensor(each.reshape(-1, *network.shapes[key])) for key, each in arrays.items()}
        with torch.inference_mode():
            logits, _ = network(rows, torch.tensor(legal.reshape(-1, network.actions)))
        return logits.double().softmax(-1).numpy().reshape(legal.shape)


def load_policy(path: AnyPath = SHIPPED) -> PretrainedPolicy:
    """The shipped policy, or that of a checkpoint or its run's folder."""
    return PretrainedPolicy(load_agent(path).policy)
