"""The `options` of `torch.compile`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel, Field, ValidationError

from mlir_rl.errors import MlirRLError
from mlir_rl.search.methods import GUIDED
from mlir_rl.tuning.optimize import guide_for


class Options(BaseModel, extra="forbid", frozen=True):
    budget: float = Field(0, ge=0, allow_inf_nan=False)
    threads: int = Field(default_factory=torch.get_num_threads, ge=1)
    policy: Path | None = None
    winograd: bool = True

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """A bad option raises here, since later it would only make PyTorch run the graph."""
        try:
            parsed = cls.model_validate(options)
        except ValidationError as error:
            first, known = error.errors()[0], ", ".join(cls.model_fields)
            cause = f"it is none of {known}" if first["type"] == "extra_forbidden" else first["msg"].lower()
            raise MlirRLError(f"the option {first['loc'][0]}={first['input']!r} is refused: {cause}") from None
        if parsed.policy:
            guide_for(GUIDED, parsed.policy)
        return parsed
