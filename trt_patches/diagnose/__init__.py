"""Comparing a compiled model with eager PyTorch, and finding the operator that departs from it."""

from .bisection import Location, locate
from .report import Report
from .verification import verify

__all__ = ["Location", "Report", "locate", "verify"]
