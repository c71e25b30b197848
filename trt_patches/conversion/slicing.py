"""Python's rules for slices, over sizes."""

from __future__ import annotations

from trt_patches.network import Size, ceil_div, highest, lowest, maximum, minimum

_END = 2**62  # PyTorch spells "to the end" as a huge bound


def extent(size: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size]:
    """The first position and the length of `[start:end:step]`, by Python's rules."""
    first = 0 if start is None else _clamp(start, size)
    stop = size if end is None else _clamp(end, size)
    length = ceil_div(maximum(stop - first, 0), minimum(step, _END))
    return first if highest(length) > 0 else 0, length


def _clamp(bound: Size, size: Size) -> Size:
    if lowest(bound) >= _END:
        return size
    if highest(bound) <= -_END:
        return 0
    negative = minimum(maximum(-bound, 0), 1)
    return minimum(maximum(bound + negative * size, 0), size)
