"""What layer norm and group norm share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from trt_patches.fx.nodes import example_size, is_dynamic, value_of
from trt_patches.network import HALVES, Size, Tensor, as_tensor, full, highest, product, wrap
from trt_patches.network.normalization import normalize
from trt_patches.pipeline import Convert
from trt_patches.upstream import interpreter
from trt_patches.upstream.registry import converts_by_the_user

from .limits import too_large
from .register import current_net

# Beyond this, TensorRT-RTX picks a float16 kernel that overflows or crashes.
_WIDEST_HALF = 16384


def normalized(
    x: Tensor,
    dims: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[Size],
    eps: float,
) -> Tensor:
    """The normalization layer, with casts only where types demand them. `shape` is a weight's."""
    given = [part for part in (weight, bias) if part is not None]
    too_wide = (
        x.dtype == torch.float16 and highest(product(x.shape[d] for d in dims)) > _WIDEST_HALF
    )
    if too_wide or needs_casts(x, given):
        x = x.cast(torch.float32)
    shape = given[0].shape if given else shape
    scale, shift = (
        (full(x.net, shape, neutral, x.dtype) if part is None else part.cast(x.dtype))
        for part, neutral in ((weight, 1), (bias, 0))
    )
    return normalize(x, dims, scale.with_rank(x.rank), shift.with_rank(x.rank), eps)


def needs_casts(x: Tensor, parameters: Sequence[Tensor]) -> bool:
    return any(part.dtype != x.dtype for part in parameters)


def statistics(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor]:
    """The mean and the reciprocal of the standard deviation."""
    mean = x.mean(*dims)
    centred = x - mean
    return mean, ((centred * centred).mean(*dims) + eps).rsqrt()


def readers_of_a_norm(node: Node) -> list[Node]:
    """The nodes that read its result, if it is a layer norm that `over_rows` can convert.

    A refit must find each weight under the name that the operator's own converter gives it.
    """
    if node.target is not torch.ops.aten.native_layer_norm.default or node.kwargs:
        return []
    x, axes, *_ = value_of(node.args)
    is_computed = node.all_input_nodes[0].op != "get_attr"
    is_a_stack = x.dim() > 2 and len(axes) == 1 and not is_dynamic(x.shape[-1]) and example_size(x)
    is_plain = is_computed and x.dtype in HALVES and not too_large(node)
    is_plain = is_plain and not converts_by_the_user(node)
    is_alone = all(user.args[1:] == (0,) for user in node.users)
    is_frozen = interpreter.current().compilation_settings.immutable_weights
    readers = [reader for user in node.users for reader in user.users]
    return readers if is_a_stack and is_plain and is_alone and is_frozen else []


def over_rows(convert: Convert, node: Node, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """The results of a layer norm over the last axis, which it computes with all others merged."""
    given, _, weight, bias, eps = args
    x = wrap(net := current_net("rows"), given)
    scale, shift = (None if part is None else as_tensor(net, part) for part in (weight, bias))
    rows = normalized(x.flatten(0, x.rank - 1), [1], scale, shift, x.shape[-1:], eps)
    return rows.cast(x.dtype).reshape(x.shape).raw, None, None
