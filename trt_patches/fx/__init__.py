"""Helpers for FX graphs. They know ATen, not TensorRT."""
