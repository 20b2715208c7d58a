"""PyTorch modules and `torch.export` files."""
