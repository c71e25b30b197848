"""Runs a model in higher precision than its own, or in precision as low as an engine's."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trt_patches.fx.families import multiplies_matrices
from trt_patches.upstream.pytorch import TorchDispatchMode, schema_of, tree_map, tree_map_only

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_CASTS = (Tensor.half, Tensor.bfloat16, Tensor.float)
_REINTERPRETS = (Tensor.view, torch.ops.aten.view.dtype)
_TF32_DROPS = 13  # bits of a float32


class Wider(TorchFunctionMode):
    """Replaces each tensor by a higher-precision copy, its "twin", leaving the model unchanged.

    A twin belongs to the storage and outlasts the call, so views and state work as they did.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self._narrow = [other for other in _FLOATS if other.itemsize < dtype.itemsize]
        self._twins: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CASTS:
            return self._widened(args[0]).to(self.dtype)
        if func in _REINTERPRETS and isinstance(kwargs.get("dtype", args[-1]), torch.dtype):
            raise TypeError("the model reads the bits of a tensor as another type")
        if func is torch.ops.aten._assert_tensor_metadata.default:
            return None
        twins, kwargs = tree_map(self._widened, (args, kwargs))
        result = func(*twins, **kwargs)
        return args[0] if args and result is twins[0] else result  # for `self.weight += step`

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return self.dtype if value in self._narrow else value
        if not isinstance(value, Tensor) or value.dtype not in self._narrow:
            return value
        storage = value.untyped_storage()
        if storage not in self._twins:
            whole = value.detach().as_strided([storage.nbytes() // value.itemsize], [1], 0)
            self._twins[storage] = whole.to(self.dtype)
        return self._twins[storage].as_strided(value.shape, value.stride(), value.storage_offset())


class Coarser(TorchDispatchMode):
    """Rounds where an engine may and PyTorch does not.

    Float32 matrices are multiplied in TF32, or in `half` if that was asked for. A batch norm of
    fp16 or bf16 is folded into one scale and one shift of that type.
    """

    supports_higher_order_operators = True

    def __init__(self, half: torch.dtype | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._half = half

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if folds_in_half(func, args):
            result, folded = func(*args, **(kwargs or {})), _folded(**_named(func, args))
            return (folded, *result[1:]) if isinstance(result, tuple) else folded
        if not multiplies_matrices(func) or _is_an_outer_product(func, args):
            return func(*args, **(kwargs or {}))
        result = func(*tree_map_only(Tensor, self._rounded, args), **(kwargs or {}))
        return tree_map_only(Tensor, self._rounded, result)

    def _rounded(self, x: Tensor) -> Tensor:
        """Reduces the precision but keeps the range, since an overflow counts as a fault."""
        if x.dtype != torch.float32:
            return x
        if self._half is None:  # some kernels round, and others just cut
            return (x.view(torch.int32) >> _TF32_DROPS << _TF32_DROPS).view(x.dtype)
        rounded = x.to(self._half).float()
        return rounded.where(rounded.isfinite(), x)


def folds_in_half(func: Any, args: Any) -> bool:
    if "batch_norm" not in func.__name__ or args[0].dtype.itemsize != 2:
        return False
    given = _named(func, args)
    return given.get("running_var") is not None and not given.get("training")


def _named(func: Any, args: Any) -> dict[str, Any]:
    names = (entry.name.replace("epsilon", "eps") for entry in schema_of(func).arguments)
    return dict(zip(names, args, strict=False))


def _folded(
    input: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, eps: float, **_: Any
) -> Tensor:
    scale = (running_var.float() + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - running_mean * scale
    scale, shift = (
        part.to(input.dtype).view(-1, *[1] * (input.dim() - 2)) for part in (scale, shift)
    )
    return (input.float() * scale + shift).to(input.dtype)  # type: ignore[no-any-return]


def _is_an_outer_product(func: Any, args: Any) -> bool:
    """Rotary angles are computed as an outer product, and rounding them counts as a fault."""
    return func.overloadpacket.__name__ in ("mm", "bmm", "matmul") and args[0].shape[-1] == 1
