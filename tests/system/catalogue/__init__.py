"""Every family of timm and every model of transformers' catalogues, compiled as the guide says."""

from .judge import judge, prepared
from .models import names

__all__ = ["judge", "names", "prepared"]
