"""Refuses an option's value before the compile starts, rather than in the middle of a build."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from trt_patches.upstream import entries

_RANGES = {"optimization_level": range(6), "workspace_size": range(2**63)}


def check_values(options: Mapping[str, Any]) -> None:
    """None is left for Torch-TensorRT to judge, since it often stands for a default."""
    for name, kind in entries.plain_options().items():
        value = options.get(name)
        if value is None:
            continue
        if kind is bool and isinstance(value, str):
            raise TypeError(f"{name} must be True or False, not the string {value!r}")
        if kind is int and not isinstance(value, numbers.Integral):
            is_whole = isinstance(value, float) and value.is_integer()
            hint = f": pass {name}={int(value)}" if is_whole else ""
            raise TypeError(f"{name} must be an int, not {value!r}{hint}")
        if name in _RANGES and int(value) not in (allowed := _RANGES[name]):
            raise ValueError(f"{name} must be from {allowed[0]} to {allowed[-1]}, not {value}")
