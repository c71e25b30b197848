"""Tells TensorRT the sizes that PyTorch knows to be static.

After a reshape with -1 beside dynamic sizes, TensorRT no longer knows. This is not done for every
node, since export can record a constant that does not hold for sizes of 0 or 1.
"""

from __future__ import annotations

from typing import Any

import tensorrt as trt

from trt_patches.fx.nodes import is_dynamic, value_of
from trt_patches.network import wrap

from .register import current_net


def with_static_sizes(role: str, raw: Any, argument: Any) -> Any:
    """Restores static sizes.

    `raw` is the interpreter's value for that argument of the current node.
    """
    recorded = value_of(argument)
    if not isinstance(raw, trt.ITensor) or recorded is None or recorded.dim() != len(raw.shape):
        return raw
    x = wrap(current_net(role), raw)
    sizes = zip(x.shape, recorded.shape, strict=True)
    return x.reshape(
        [n if isinstance(n, int) or is_dynamic(known) else int(known) for n, known in sizes]
    ).raw
