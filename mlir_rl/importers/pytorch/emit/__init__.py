"""Writing a graph of primitive ATen ops as linalg text. Nothing here loads MLIR."""
