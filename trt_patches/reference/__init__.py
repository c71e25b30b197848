"""PyTorch's reference result for a graph: data to run it on, and tolerances for rounding."""
