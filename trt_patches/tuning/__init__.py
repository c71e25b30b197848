"""Finding the options with which a model is fastest on the GPU at hand."""

from .report import Tuning, TuningReport
from .search import tune

__all__ = ["Tuning", "TuningReport", "tune"]
