"""Helpers for FX graphs. They know ATen, but not Torch-TensorRT."""
