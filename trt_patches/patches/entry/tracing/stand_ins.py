"""Stand-ins for functions that read a size as a number, and so would fix it for good.

Each takes the arguments of its function, and gives None where that function is to be called.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trt_patches.fx.nodes import is_dynamic, known_equal
from trt_patches.upstream.pytorch import tree_leaves


def _linspace(
    start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None, **rest: Any
) -> Tensor | None:
    """As in PyTorch, each half is counted from its own end, so that both ends are exact."""
    dtype = dtype or torch.get_default_dtype()
    are_real = not any(isinstance(x, (Tensor, complex)) for x in (start, end))
    if rest or not (is_dynamic(steps) and are_real and dtype.is_floating_point):
        return None
    wide = torch.promote_types(dtype, torch.float32)
    places = torch.arange(steps, dtype=wide, device=device)
    if isinstance(end - start, torch.SymInt) and known_equal(end - start, steps - 1):
        # No division can make these whole numbers inexact.
        return torch.add(places, start).to(dtype)
    last = places[-1:]
    step = torch.full_like(last, end - start) / last.clamp(min=1)
    back = last - places
    return torch.where(places < back.clamp(min=1), places * step + start, end - back * step).to(
        dtype
    )


def _over_whole_axes(
    reduce: Callable[..., Tensor],
    count: int,
    input: Tensor,
    kernel_size: Any,
    *more: Any,
    **named: Any,
) -> Tensor | None:
    """For a pooling whose window is as large as its input, or 1, along each axis."""
    window = [*kernel_size] if isinstance(kernel_size, (tuple, list)) else [kernel_size]
    window *= count // len(window)
    axes = [axis for axis in range(-count, 0) if known_equal(window[axis], input.shape[axis])]
    if not is_dynamic(window) or not all(
        n in axes or known_equal(window[n], 1) for n in range(-count, 0)
    ):
        return None
    options = dict(zip(("stride", "padding"), more, strict=False)) | named
    stride = options.pop("stride", None)
    is_plain = len(more) <= 2 and all(value == _USUAL.get(name) for name, value in options.items())
    skips_nothing = stride is None or len(axes) == count
    return reduce(input, axes, keepdim=True) if is_plain and skips_nothing else None


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    options = (1, kernel_size), (1, stride or kernel_size), (0, padding), (1, dilation)
    window = [tree_leaves(option) for option in options]
    pooled: Tensor = torch.ops.aten.max_pool2d(input.unsqueeze(-2), *window, ceil_mode)
    return pooled.squeeze(-2)


def _as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor | None:
    """For a flat list of sizes, such as a shape."""
    is_flat = isinstance(data, (tuple, list)) and all(type(n) in (int, torch.SymInt) for n in data)
    if not is_flat or not is_dynamic(data):
        return None
    return torch.cat([torch.full((1,), n, dtype=dtype or torch.int64, device=device) for n in data])


def _new_tensor(self: Tensor, data: Any, dtype: Any = None, device: Any = None, **rest: Any) -> Any:
    return None if rest else _as_tensor(data, dtype or self.dtype, device or self.device)


_USUAL = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
_BY_NAME: dict[str, list[Callable[..., Tensor | None]]] = {
    "linspace": [_linspace],
    "as_tensor": [_as_tensor],
    "new_tensor": [_new_tensor],
    **{
        f"{kind}_pool{count}d": [functools.partial(_over_whole_axes, reduce, count)]
        for kind, reduce in (("avg", torch.mean), ("max", torch.amax))
        for count in (1, 2, 3)
    },
}
_BY_NAME["max_pool1d"].append(_max_pool1d)


def call(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    for stand_in in _BY_NAME.get(name, ()):
        if (result := stand_in(*args, **kwargs)) is not None:
            return result
    return function(*args, **kwargs)


def sqrt(stock: Callable[[Any], float], x: Any) -> Any:
    return x**0.5 if isinstance(x, (torch.SymInt, torch.SymFloat)) else stock(x)
