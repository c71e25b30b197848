"""Keeps bad operands from PyTorch's kernels. On a GPU they would end the process's use of CUDA."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trt_patches.fx.families import is_a_grouped_product
from trt_patches.upstream.pytorch import TorchDispatchMode, tree_leaves

_ALONG_AN_AXIS = """gather index_select index_copy index_add index_fill index_reduce scatter
    scatter_add scatter_reduce""".split()
_TABLES = ("embedding", "embedding_bag", "embedding_bag_forward_only")
_KNOWN = ("aten", "prims", "tensorrt", "quantized_decomposed")


class IndexUse(NamedTuple):
    indices: Tensor
    size: Any  # of what they point into
    from_the_end: bool = False  # whether negative ones are allowed


def name_of(op: Any) -> str:
    """The same for the overloads of an operator, and for its in-place and unchecked forms."""
    name: str = getattr(getattr(op, "overloadpacket", op), "__name__", "")
    return name.strip("_").removeprefix("unsafe_").removesuffix("_impl")


def index_uses(op: Any, args: Any) -> Iterator[IndexUse]:
    """It reads only shapes, so the arguments may be the values that a graph has recorded."""
    name = name_of(op)
    if name in _TABLES:
        yield IndexUse(args[1], args[0].shape[0])
    elif name in _ALONG_AN_AXIS:
        size = args[0].shape[args[1]] if args[0].dim() else 1
        yield IndexUse(args[2], size, name == "index_fill")
    elif name in ("take", "put"):
        yield IndexUse(args[1], args[0].numel(), True)
    elif name.startswith("max_unpool"):
        yield IndexUse(args[1], math.prod(args[2]))
    elif name in ("index", "index_put"):
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield IndexUse(index, args[0].shape[axis], True)
            axis += index.dim() if is_mask else 1


def check_operands(op: Any, args: Any) -> None:
    for indices, size, from_the_end in index_uses(op, args):
        if not _within(indices, -size if from_the_end else 0, size - 1):
            raise IndexError(f"{op} gets an index that is out of range for size {size}")
    if not _meets_assertions(name_of(op), args):
        raise ValueError(f"{op} does not take these values")


def _meets_assertions(name: str, args: Any) -> bool:
    if name == "assert_async":
        return bool(args[0])
    if name.startswith("embedding_bag"):
        offsets = args[2]
        in_order = not offsets[:1].any() and _within(offsets.diff(), 0, math.inf)
        return in_order and _within(offsets, 0, len(args[1]))
    if name.startswith("grouped_mm") and len(args) > 2 and args[2] is not None:
        ends, axis = args[2], 0 if args[1].dim() == 3 else -1
        most = args[0].shape[axis] if args[0].dim() == 2 else args[1].shape[-1]
        return _within(ends.diff(), 0, math.inf) and _within(ends, 0, most)
    if name.startswith("nll_loss") and len(args) > 4:
        classes = args[0].shape[min(args[0].dim() - 1, 1)]
        return _within(args[1][args[1] != args[4]], 0, classes - 1)
    if name == "masked_scatter":
        return bool(torch.broadcast_tensors(*args[:2])[1].sum() <= args[2].numel())
    if name == "repeat_interleave" and len(args) == 1:
        return _within(args[0], 0, math.inf)
    if name == "binary_cross_entropy" or (name == "bernoulli" and len(args) == 1):
        return all(_within(probabilities, 0, 1) for probabilities in args[:2])
    if name == "multinomial":
        return _within(args[0], 0, torch.finfo(args[0].dtype).max) and bool(args[0].any(-1).all())
    if name in ("floor_divide", "remainder", "fmod") and _is_integer(args[1]):
        return not _is_integer(args[0]) or bool(args[1].all())
    return True


def _within(values: Tensor, low: float, high: float) -> bool:
    return not values.numel() or (low <= values.min().item() and values.max().item() <= high)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)


class Guard(TorchDispatchMode):
    """Raises before a kernel would assert.

    Nothing says which integers are valid for a custom operator, so it gets only `trusted` ones:
    those that follow from the user's own examples.
    """

    supports_higher_order_operators = True

    def __init__(self, trusted: bool = True) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._trusted = trusted

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in _KNOWN or is_a_grouped_product(func):
            check_operands(func, args)
            repeats = args[0] if func is torch.ops.aten.repeat_interleave.Tensor else None
            if repeats is not None and kwargs.get("output_size") not in (None, int(repeats.sum())):
                raise ValueError(f"{func} does not take these values")
        elif not self._trusted and any(map(_is_integer, tree_leaves((args, kwargs)))):
            raise ValueError(f"it is not known which integers are valid for {func}")
        return func(*args, **kwargs)
