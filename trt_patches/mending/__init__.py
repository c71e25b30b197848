"""Finds the nodes at which an engine goes wrong, and recompiles with those nodes in PyTorch."""
