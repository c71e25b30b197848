"""Watches an eager run to find the lowest precision that it computes in."""

from __future__ import annotations

from typing import Any

import torch

from trt_patches.fx.families import multiplies_matrices
from trt_patches.upstream.pytorch import tree_leaves

from .arithmetic import folds_in_half
from .indices import Guard


class Probe(Guard):
    def __init__(self, trusted: bool = True) -> None:
        super().__init__(trusted)
        self.products, self.multiplies_float32 = 0, False
        self.folds_in_half = False
        self.floats: set[torch.dtype] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.folds_in_half |= folds_in_half(func, args)
        if multiplies_matrices(func):
            self.products += 1
            self.multiplies_float32 |= any(
                getattr(x, "dtype", None) == torch.float32 for x in tree_leaves(args[:2])
            )
        tensors = (t for t in tree_leaves(result) if isinstance(t, torch.Tensor))
        self.floats.update(tensor.dtype for tensor in tensors if tensor.is_floating_point())
        return result
