"""Comparing a compiled model with eager PyTorch, and finding and avoiding what departs from it."""

from .bisection import locate
from .location import Location
from .repairing import Repair, repair
from .report import Report
from .verification import verify

__all__ = ["Location", "Repair", "Report", "locate", "repair", "verify"]
