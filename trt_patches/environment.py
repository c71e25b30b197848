"""The releases and the hardware of this process."""

from __future__ import annotations

import platform
import sys
from collections.abc import Mapping

from .version import __version__


def environment() -> dict[str, str | None]:
    """Describes the libraries that are imported so far. Asking for the GPU's name starts CUDA."""
    found: dict[str, str | None] = {"trt_patches": __version__, "python": platform.python_version()}
    for name in ("torch", "torch_tensorrt", "tensorrt"):
        found[name] = str(sys.modules[name].__version__) if name in sys.modules else None
    rtx = "tensorrt_rtx" in sys.modules
    found["backend"] = found["tensorrt"] and ("TensorRT-RTX" if rtx else "TensorRT")
    torch = sys.modules.get("torch")
    found["gpu"] = torch.cuda.get_device_name() if torch and torch.cuda.is_available() else None
    return found


def summary(found: Mapping[str, str | None]) -> str:
    releases = {
        "trt_patches": found["trt_patches"],
        "Torch-TensorRT": found["torch_tensorrt"],
        found["backend"]: found["tensorrt"],
        "torch": found["torch"],
        "Python": found["python"],
    }
    return ", ".join([*(f"{k} {v}" for k, v in releases.items() if v), found["gpu"] or "no GPU"])
