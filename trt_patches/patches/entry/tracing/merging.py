"""Lets one part serve another's sizes too, where it only adds steps that do nothing there.

Many models pad to a multiple of some size, and cut the padding off again only if there is any.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from trt_patches.fx.expressions import evaluated
from trt_patches.fx.nodes import bounds, value_of
from trt_patches.upstream.pytorch import user_inputs

from .agreement import agrees
from .exporter import Exporter
from .part import Part
from .paths import are_alike
from .regions import Grid


def merged(parts: list[Part], grid: Grid, exporter: Exporter) -> list[Part]:
    """Merges the last part with those before it. The result takes the earliest of their places."""
    *others, last = parts
    place = len(others)
    for number, other in reversed([*enumerate(others)]):
        tries = (_serving_too(*pair, grid, exporter) for pair in ((other, last), (last, other)))
        if both := next(filter(None, tries), None):
            del others[number]
            last, place = both, number
    return [*others[:place], last, *others[place:]]


def _serving_too(wide: Part, narrow: Part, grid: Grid, exporter: Exporter) -> Part | None:
    axes, inputs = wide.region.axes, value_of(user_inputs(wide.program))
    if axes != narrow.region.axes:
        return None
    box = {at: (min(*a, *narrow.box[at]), max(*a, *narrow.box[at])) for at, a in wide.box.items()}
    for (place, axis), (low, high) in box.items():
        least, most = bounds(inputs[place].shape[axis])
        if least > max(low, 2) or most < high:  # its guards have narrowed the range of a symbol
            return None
    inside = narrow.region.holds(grid.sizes)
    symbols = {size: grid.sizes[at] for at, size in axes.items() if size.is_Symbol}

    @functools.cache
    def values_there(size: Any) -> Any:
        """Two expressions get the same result if they agree at all the narrow part's sizes."""
        if not size.free_symbols <= symbols.keys():
            return size
        values, marks = np.broadcast_arrays(evaluated(size, symbols), inside, *symbols.values())[:2]
        found = values[marks]
        if np.all(found == found[0]):
            return found[0].item()
        return f"#{hash(found.astype(float).tobytes())}"

    if not np.any(inside) or not are_alike(wide, narrow, values_there):
        return None
    if not agrees(exporter, wide.program, grid.point(inside, 0)):
        return None
    return replace(wide, region=wide.region.beside(narrow.region), box=box)
