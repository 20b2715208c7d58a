"""Programs from PyTorch, StableHLO and einsum."""
