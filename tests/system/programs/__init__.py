"""Seeded random programs in the manner of NNSmith, compiled as users do and judged by float64."""
