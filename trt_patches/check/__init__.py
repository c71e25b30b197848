"""`python -m trt_patches check`: a small model for each fault, stock and patched."""
