"""`python -m benchmarks`: patched engines against a copy, eager, Inductor and stock engines."""
