"""Decomposes operators that have no converter into operators that have one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_patches import upstream
from trt_patches.conversion.limits import largest_size, largest_volume
from trt_patches.fx.families import overloads
from trt_patches.fx.nodes import bounds, is_dynamic, known_equal
from trt_patches.network import MAX_RANK
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import change_decompositions, decompose_first
from trt_patches.upstream.pytorch import decomposition_of
from trt_patches.upstream.registry import has_stock_converter

PATCH = Patch(
    fault="`all`, `var_mean`, `isin`, `bucketize`, `searchsorted`, `erfc`, shifts, the `*_copy` "
    "views, `fmax`, `copysign` and others run in PyTorch, which splits the engine. `unfold` of a "
    "scalar crashes, and through 2.14 `unfold` of a view is wrong. The final states of an LSTM "
    "gain an axis. `var`, `std` and instance norm over a dynamic size divide by the example's "
    "size, or refuse other sizes, and with no degrees of freedom `var` and `std` crash. `addmm` "
    "with `beta=0` passes on a NaN from its bias. `index_select` with a scalar index drops an "
    "axis.",
    fix="Uses PyTorch's own decompositions, or short custom ones where those would not convert.",
)

aten = torch.ops.aten
_MOST_PAIRS = 2**26  # a search compares every value with every candidate
_MOST_CANDIDATES = 1024

# Of the Chebyshev fit in Numerical Recipes, highest power first.
_ERFC: tuple[float, ...] = 0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807
_ERFC += -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223

_PYTORCHS = overloads(
    "all all.dim all.dims addmv baddbmm squeeze alias_copy diagonal_copy expand_copy "
    "narrow_copy permute_copy squeeze_copy squeeze_copy.dim squeeze_copy.dims t_copy "
    "transpose_copy.int unsqueeze_copy view_copy unbind_copy.int unsafe_split.Tensor "
    "channel_shuffle block_diag"
)
# PyTorch's decompositions of these need float64, and round otherwise than it does itself.
_MISTAKEN = overloads(
    "linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor "
    "logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor"
)


def _as_float(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def _cast(x: Tensor, dtype: torch.dtype) -> Any:
    return aten._to_copy(x, dtype=dtype)


def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.float().reciprocal() < 0) if x.is_floating_point() else x.long() < 0


def _copysign(x: Tensor, sign: Any) -> Any:
    sign = sign if isinstance(sign, Tensor) else x.new_full((), sign, dtype=torch.float32)
    size = _as_float(x.to(torch.result_type(x, sign) if sign.dim() else x.dtype)).abs()
    return torch.where(_signbit(sign), -size, size) if x.dim() or sign.dim() else NotImplemented


def _ignoring_nan(pick: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.result_type(a, b)
    a, b = a.to(dtype), b.to(dtype)
    return torch.where(a.isnan(), b, torch.where(b.isnan(), a, pick(a, b)))


def _round(x: Tensor, *, decimals: int) -> Any:
    if not x.is_floating_point() or 10.0 ** abs(decimals) > torch.finfo(x.dtype).max:
        return NotImplemented
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    if not x.dim():
        return _var_mean(x.unsqueeze(0), correction=correction)
    dims, correction = list(dim or range(x.dim())), 1 if correction is None else correction
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(dims, keepdim=True)
    count = math.prod(x.shape[axis] for axis in dims) - correction
    if isinstance(count, (int, float)):
        count = max(count, 0)
    elif correction > 1:
        count = wide.new_full((), count).clamp(min=0)
    variance = (centred * centred).sum(dims, keepdim=keepdim) / count
    return variance.to(x.dtype), wide.mean(dims, keepdim=keepdim).to(x.dtype)


def _std_mean(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    both = _var_mean(x.to(torch.promote_types(x.dtype, torch.float32)), *args, **kwargs)
    return both if both is NotImplemented else (both[0].sqrt().to(x.dtype), both[1].to(x.dtype))


def _var(x: Tensor, dims: Any, correction: Any = 1, output_dtype: Any = None) -> Any:
    """The upstream decomposition fixes a dynamic count, and refuses one that is too small."""
    sizes = [x.shape[axis] for axis in dims or range(x.dim())]
    if not is_dynamic(sizes) and math.prod(sizes) > (1 if correction is None else correction):
        return NotImplemented
    both = _var_mean(x, dims, correction=correction)
    return both if both is NotImplemented else both[0]


def _instance_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    """The upstream decomposition is a group norm, whose group count makes the channels static."""
    running_mean, _, use_input_stats, _, eps, _ = rest
    if not is_dynamic(x.shape[1]) or running_mean is not None or not use_input_stats:
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = _var_mean(wide, range(2, x.dim()), correction=0, keepdim=True)
    y, channels = (wide - mean) * (variance + eps).rsqrt(), (..., *[None] * (x.dim() - 2))
    y = y if weight is None else y * weight[channels]
    return (y if bias is None else y + bias[channels]).to(x.dtype)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """With `beta=0` the bias is not read, so it may be uninitialized."""
    if not known_equal(beta, 0):
        return NotImplemented
    return a.mm(b) if known_equal(alpha, 1) else a.mm(b) * alpha


def _index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    if not x.dim():
        return x.clone()
    return NotImplemented if index.dim() else x.index_select(dim, index.unsqueeze(0))


def _is_short_search(values: Tensor, candidates: Any) -> bool:
    count = largest_size(candidates)
    fits = count * largest_volume(values.shape) <= _MOST_PAIRS and values.dim() < MAX_RANK
    return 0 < count <= _MOST_CANDIDATES and bounds(candidates)[1] < math.inf and fits


def _isin(x: Tensor, members: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Any:
    if not _is_short_search(x, members.numel()) or x.dtype != members.dtype:
        return NotImplemented
    found = (x.unsqueeze(-1) == members.flatten()).any(-1)
    return ~found if invert else found


def _searchsorted(
    ordered: Tensor,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Any:
    common = torch.result_type(ordered, x)
    x = x.to(common) if isinstance(x, Tensor) else ordered.new_full((), x, dtype=common)
    ordered, dtype = ordered.to(common), torch.int32 if out_int32 else torch.int64
    is_behind = torch.gt if right or side == "right" else torch.ge  # so a NaN comes last
    if _is_short_search(x, count := ordered.shape[-1]):  # counting needs no order, so no `sorter`
        ordered = ordered.unsqueeze(-2) if ordered.dim() > 1 else ordered
        return (~is_behind(ordered, x.unsqueeze(-1))).sum(-1, dtype=dtype)
    if not 0 < bounds(count)[1] < math.inf:
        return NotImplemented
    ordered = ordered if sorter is None else ordered.gather(-1, sorter)
    found = torch.zeros_like(x, dtype=torch.int64)
    for bit in reversed(range(int(bounds(count)[1]).bit_length())):  # a binary search
        last = (found + (2**bit - 1)).clamp(max=count - 1)
        candidate = ordered.gather(-1, last) if ordered.dim() > 1 else aten.index(ordered, [last])
        found = torch.where(is_behind(candidate, x), found, last + 1)
    return found.to(dtype)


def _glu(x: Tensor, dim: int = -1) -> Any:
    half, wide = x.shape[dim] // 2, x.to(torch.promote_types(x.dtype, torch.float32))
    if is_dynamic(half):
        places = torch.arange(half, device=x.device)  # a slice would add guards on its ends
        value, gate = (wide.index_select(dim, places + start) for start in (0, half))
    elif has_stock_converter(aten.glu.default):
        return NotImplemented
    else:
        value, gate = (wide.narrow(dim, start, half) for start in (0, half))
    return (value * gate.sigmoid()).to(x.dtype)


def _erfc(x: Tensor) -> Any:
    """`1 - erf(x)` loses all precision beyond 4. This has a relative error of 1.2e-7 everywhere."""
    if (x := _as_float(x)).dtype == torch.float64:
        return NotImplemented
    wide = x.float()
    t = (wide.abs() * 0.5 + 1).reciprocal()
    series = functools.reduce(lambda total, c: total * t + c, _ERFC[1:], t * 0 + _ERFC[0])
    tail = t * (series - wide * wide).exp()
    return torch.where(wide < 0, 2 - tail, tail).to(x.dtype)


def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Any:
    """Before 2.15 `unfold` becomes `as_strided`, which misreads a slice or overlapping windows."""
    if not x.dim():
        return x.unsqueeze(0)[:size]
    if upstream.does("unfold of a view"):
        return NotImplemented
    axis = dimension % x.dim()
    starts = torch.arange((x.shape[axis] - size) // step + 1, device=x.device) * step
    places = starts[:, None] + torch.arange(size, device=x.device)
    return aten.index(x, [*[None] * axis, places]).movedim(axis + 1, -1)


def _shifted(x: Tensor, count: Any, left: bool) -> Any:
    if not isinstance(count, int) or not 0 <= count < torch.iinfo(x.dtype).bits - 1:
        return NotImplemented
    return x * 2**count if left else x // 2**count


def _shifted_by(x: Tensor, count: Tensor, left: bool) -> Any:
    """A count beyond the width, or a negative one, shifts every bit out."""
    if (dtype := torch.result_type(x, count)) not in (torch.int32, torch.int64):
        return NotImplemented
    x, count, width = x.to(dtype), count.to(dtype), torch.iinfo(dtype).bits - (not left)
    powers = torch.pow(2, torch.arange(width, dtype=dtype, device=count.device))
    factor = aten.index(powers, [count.clamp(0, width - 1)])
    moved, emptied = (x * factor, x * 0) if left else (x // factor, x.clamp(-1, 0))
    return torch.where((count >= 0) & (count < width), moved, emptied)


def _with_states_as_given(stock: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """PyTorch's decomposition of an LSTM leaves an extra axis in the final states."""

    def lstm(x: Tensor, hx: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        assert stock is not None
        y, *states = stock(x, hx, *args, **kwargs)
        return y, *(new.reshape(old.shape) for new, old in zip(states, hx, strict=True))

    return stock and lstm


_OURS: dict[str, Callable[..., Any]] = {
    "exp2": lambda x: torch.pow(2.0, _as_float(x)),
    "signbit": _signbit,
    "copysign.Tensor copysign.Scalar": _copysign,
    "fmax": functools.partial(_ignoring_nan, torch.maximum),
    "fmin": functools.partial(_ignoring_nan, torch.minimum),
    "round.decimals": _round,
    "var_mean.correction": _var_mean,
    "instance_norm": _instance_norm,
    "std_mean.correction": _std_mean,
    "isin.Tensor_Tensor": _isin,
    "erfc": _erfc,
    "glu": _glu,
    "searchsorted.Tensor searchsorted.Scalar": _searchsorted,
    "bucketize.Tensor": lambda x, boundaries, **options: _searchsorted(boundaries, x, **options),
    "split_with_sizes_copy": lambda *args: [part.clone() for part in aten.split_with_sizes(*args)],
    "vdot": lambda a, b: NotImplemented if a.is_complex() else torch.dot(a, b),
    "bitwise_left_shift.Tensor_Scalar __lshift__.Scalar": functools.partial(_shifted, left=True),
    "bitwise_left_shift.Tensor __lshift__.Tensor": functools.partial(_shifted_by, left=True),
    "bitwise_right_shift.Tensor __rshift__.Tensor": functools.partial(_shifted_by, left=False),
    "bitwise_right_shift.Tensor_Scalar __rshift__.Scalar": functools.partial(_shifted, left=False),
    "take": lambda x, index: aten.index(x.flatten(), [index]),
    "unfold": _unfold,
    "index_select": _index_select,
    "addmm": _addmm,
}


def install(edits: Edits) -> None:
    lacking = (op for op in _PYTORCHS if not has_stock_converter(op))
    change_decompositions(
        edits, {op: functools.partial(_stock_or, decomposition_of(op)) for op in lacking}
    )
    ours = {op: function for names, function in _OURS.items() for op in overloads(names)}
    prims = torch.ops.prims
    decompose_first(
        edits, ours | {prims.var.default: _var, prims.convert_element_type.default: _cast}
    )
    change_decompositions(edits, {aten.lstm.input: _with_states_as_given})
    change_decompositions(edits, dict.fromkeys(_MISTAKEN, lambda stock: None))


def _stock_or(ours: Callable[..., Any], stock: Callable[..., Any] | None) -> Callable[..., Any]:
    return stock or ours


def _sampled(x: Tensor) -> tuple[Tensor, ...]:
    edges = torch.linspace(-1, 1, 5, device=x.device)
    return torch.bucketize(x, edges), (x > -1).all(1), x.fmax(x.exp2()).round(decimals=1)


def cases() -> list[Case]:
    return [Case("bucketize, all and fmax", _sampled, [(torch.arange(-4.0, 4).view(2, 4),)])]
