"""PyTorch modules and `torch.export` files, through torch-mlir."""
