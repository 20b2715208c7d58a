"""Optimize a PyTorch module."""

import torch
from torch import nn

import mlir_rl

model = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()).eval()
image = torch.randn(1, 16, 28, 28)
result = mlir_rl.optimize(mlir_rl.from_torch(model, (image,)), budget=2)

torch.testing.assert_close(result.kernel(image), model(image), rtol=1e-4, atol=1e-4)
print(f"{result.speedup:.1f} times as fast as the root, with {result.schedule}")
