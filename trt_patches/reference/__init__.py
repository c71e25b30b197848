"""PyTorch's answer for a graph: data to run it on, and how far rounding can move it."""
