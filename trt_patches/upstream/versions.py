"""Which Torch-TensorRT and which TensorRT are loaded."""

from __future__ import annotations

import importlib
from typing import Any

from packaging.version import InvalidVersion, Version

# The TensorRT on which each TensorRT-RTX is based.
_RTX_BASES = {"1.7": "11.4", "1.6": "11.2", "1.5": "11.0", "1.4": "10.16", "0": "10.12"}


def release_of(module: Any) -> str:
    """The major and minor version, such as "2.14"."""
    text = str(getattr(module, "__version__", "unknown"))
    try:
        return "{0.major}.{0.minor}".format(Version(text))
    except InvalidVersion:
        return text


def release() -> str:
    return release_of(importlib.import_module("torch_tensorrt"))


def is_rtx() -> bool:
    return bool(importlib.import_module("torch_tensorrt").ENABLED_FEATURES.tensorrt_rtx)


def tensorrt_version() -> str:
    return f"{'RTX ' * is_rtx()}{importlib.import_module('tensorrt').__version__}"


def tensorrt_at_least(version: str) -> bool:
    """In standard TensorRT's numbering, for TensorRT-RTX too."""
    return base_version(importlib.import_module("tensorrt").__version__) >= Version(version)


def base_version(text: str) -> Version:
    found = Version(text)
    if found.major >= 8:
        return found
    return next(Version(base) for rtx, base in _RTX_BASES.items() if found >= Version(rtx))


def builds_for_this_gpu() -> bool:
    """Through 2.14, a TensorRT-RTX engine holds precompiled kernels only for the GPUs it lists."""
    if not is_rtx() or at_least("2.15"):
        return True
    major, minor = importlib.import_module("torch").cuda.get_device_capability()
    return hasattr(importlib.import_module("tensorrt").ComputeCapability, f"SM{major}{minor}")


def always_takes_tf32() -> bool:
    """TensorRT-RTX's kernels for Hopper do not heed the builder's flag."""
    return is_rtx_on_hopper()


def is_rtx_on_hopper() -> bool:
    """Whether this is the only setup on which this library's rewrites for speed have been timed."""
    return is_rtx() and importlib.import_module("torch").cuda.get_device_capability()[0] == 9


def at_least(version: str) -> bool:
    """A version that cannot be read counts as new."""
    try:
        return Version(release()) >= Version(version)
    except InvalidVersion:
        return True


def is_prerelease() -> bool:
    """Whether it is a pre-release, such as the 2.14.0a0 builds in NVIDIA's containers."""
    try:
        return Version(str(importlib.import_module("torch_tensorrt").__version__)).is_prerelease
    except InvalidVersion:
        return False


def is_sure_to_have(version: str) -> bool:
    """Whether all that came with that release is in this build. 2.14.0a0 can predate 2.13."""
    major, minor = Version(version).release[:2]
    return at_least(f"{major}.{minor + 2 * is_prerelease()}")


def refits_static_scans() -> bool:
    """Torch-TensorRT reports this fault of TensorRT-RTX alone."""
    return not is_rtx() or tensorrt_at_least("11.4")


def runs_in_cpp(settings: Any) -> bool:
    """From 2.13 the C++ runtime is used wherever it is installed."""
    has_cpp = importlib.import_module("torch_tensorrt").ENABLED_FEATURES.torch_tensorrt_runtime
    return has_cpp and (at_least("2.13") or not getattr(settings, "use_python_runtime", False))


def binds_uint8(settings: Any) -> bool:
    """Before 2.15 the C++ runtime does not know the type."""
    return at_least("2.15") or not runs_in_cpp(settings)


def guessed_maximum(least: float) -> int:
    """Where an upstream profile ends for a size that has no upper bound."""
    return max(int(least), 1) * (2**12 if at_least("2.12") else 2**16)


def ignores_casts_around_products() -> bool:
    """Whether an fp16 product adds up in fp16 even where `use_fp32_acc` has put casts around it."""
    return not tensorrt_at_least("11.2") and is_rtx_on_hopper()
