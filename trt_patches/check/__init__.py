"""`python -m trt_patches check`: compiles a small model for each fault, unpatched and patched."""
