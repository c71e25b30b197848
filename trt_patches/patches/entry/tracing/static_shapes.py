"""The option `static_shapes`: calls within the ranges that get static engines of their own.

TensorRT picks better kernels for static sizes than it does for a range.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from trt_patches.patching.values import several
from trt_patches.upstream.calls import inputs_of, uses_old_frontend
from trt_patches.upstream.pytorch import tree_leaves

from .exporter import Axis


class Listed(NamedTuple):
    sizes: dict[Axis, int]  # by input and axis
    options: dict[str, Any]  # which replace the compile's own for these sizes


def requested(call: Mapping[str, Any], given: Any) -> list[Listed]:
    if not given:
        return []
    leaves = enumerate(tree_leaves(inputs_of(call)))
    ends = {place: _ends(x.shape) for place, x in leaves if hasattr(x, "shape")}
    is_traced = isinstance(call["module"], torch.nn.Module) and not uses_old_frontend(call)
    if not is_traced or call.get("strict") or all(low == high for low, high in ends.values()):
        raise ValueError("static_shapes needs a module, `Input` ranges and a non-strict export")
    found: list[Listed] = []
    for entry in given if _is_a_list(given) else [given]:
        if (listed := _listed(entry, ends)) not in found:
            if any(listed.sizes == other.sizes for other in found):
                raise ValueError(
                    f"static_shapes has {entry!r}, and those shapes with other options"
                )
            found.append(listed)
        if any(listed.options.values()) and call.get("require_full_compilation"):
            raise ValueError(f"static_shapes has {entry!r}, which require_full_compilation forbids")
    return found


def _listed(entry: Any, ends: Mapping[int, Any]) -> Listed:
    if not isinstance(entry, Mapping):
        return Listed(_sizes(entry, ends), {})
    if entry.keys() - {"torch_executed_ops"} != {"shapes"}:
        raise ValueError(
            "a dict in static_shapes must have 'shapes', and may have 'torch_executed_ops', but "
            f"one has {list(entry)}"
        )
    options = {name: set(several(value)) for name, value in entry.items() if name != "shapes"}
    return Listed(_sizes(entry["shapes"], ends), options)


def _is_a_list(value: Any) -> bool:
    return isinstance(value, (list, tuple))


def _ends(shape: Any) -> tuple[Sequence[int], Sequence[int]]:
    return (shape["min_shape"], shape["max_shape"]) if isinstance(shape, dict) else (shape, shape)


def _sizes(shapes: Any, ends: Mapping[int, Any]) -> dict[Axis, int]:
    """A model with one input needs no list around its shape."""
    listed = shapes if _is_a_list(shapes) and all(map(_is_a_list, shapes)) else [shapes]
    if len(listed) != len(ends) or not all(map(_is_a_list, listed)):
        raise ValueError(
            f"static_shapes must list calls, each with a shape for every one of the {len(ends)} "
            f"tensor inputs, but it has {shapes!r}"
        )
    sizes: dict[Axis, int] = {}
    for shape, (place, (low, high)) in zip(listed, ends.items(), strict=True):
        spans = zip(shape, low, high, strict=False)
        if len(shape) != len(low) or not all(
            type(n) is int and max(least, 1) <= n <= most for n, least, most in spans
        ):
            raise ValueError(
                f"static_shapes has {list(shape)} for an input that is declared from {list(low)} "
                f"to {list(high)}"
            )
        sizes |= {(place, axis): n for axis, n in enumerate(shape) if low[axis] != high[axis]}
    return sizes
