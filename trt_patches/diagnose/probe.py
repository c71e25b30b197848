"""Watching an eager run: how coarse its arithmetic is, and whether its indices are in range."""

from __future__ import annotations

from typing import Any

import torch

from trt_patches.fx.families import multiplies_matrices
from trt_patches.upstream.pytorch import TorchDispatchMode, tree_leaves

from .arithmetic import folds_in_half

aten = torch.ops.aten
_ALONG_AN_AXIS = (
    "gather index_select index_copy index_add index_fill scatter scatter_add scatter_reduce"
)


class Probe(TorchDispatchMode):
    """On a GPU an index out of range ends the process's use of CUDA, so this raises first."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.products, self.multiplies_float32 = 0, False
        self.folds_in_half = False
        self.floats: set[torch.dtype] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        packet = getattr(func, "overloadpacket", func)
        for index, size in _indices(packet.__name__.removesuffix("_"), args):
            if index.numel() and not -size <= int(index.min()) <= int(index.max()) < size:
                raise IndexError(f"{packet} gets an index that is out of range for size {size}")
        result = func(*args, **(kwargs or {}))
        self.folds_in_half |= folds_in_half(func, args)
        if multiplies_matrices(func):
            self.products += 1
            self.multiplies_float32 |= any(
                getattr(x, "dtype", None) == torch.float32 for x in tree_leaves(args[:2])
            )
        tensors = (t for t in tree_leaves(result) if isinstance(t, torch.Tensor))
        self.floats.update(tensor.dtype for tensor in tensors if tensor.is_floating_point())
        return result


def _indices(name: str, args: Any) -> list[tuple[torch.Tensor, int]]:
    if name == "embedding":
        return [(args[1], args[0].shape[0])]
    if name in _ALONG_AN_AXIS.split() and args[0].dim():
        return [(args[2], args[0].shape[args[1]])]
    if name in ("index", "index_put"):
        pairs = [pair for pair in zip(args[1], args[0].shape, strict=False) if pair[0] is not None]
        return [] if any(index.element_size() == 1 for index, _ in pairs) else pairs  # not masks
    return []
