"""aten.squeeze"""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Node

from trt_patches.conversion.register import Call, register
from trt_patches.fx.families import overloads
from trt_patches.fx.nodes import is_dynamic, known_equal, value_of
from trt_patches.network import Tensor
from trt_patches.patching.case import Case, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.pytorch import hint_of

PATCH = Patch(
    fault="`squeeze` crashes on a scalar, and on a dynamic axis, which includes calling "
    "`squeeze()` with no argument.",
    fix="Drops those of the named axes that PyTorch dropped when it traced the model.",
    symptoms=("We don't support squeeze dynamic dim",),
    reports=("https://github.com/pytorch/TensorRT/pull/2994",),
)


def squeeze(call: Call, x: Tensor, dim: int | Sequence[int]) -> Tensor:
    named = {axis % max(x.rank, 1) for axis in ([dim] if isinstance(dim, int) else dim)}
    recorded = value_of(call.node.args[0]).shape
    ones = {i for i, n in enumerate(recorded) if i in named and known_equal(n, 1)}
    if x.rank - len(ones) > value_of(call.node).dim():  # a guard holds a dynamic size at 1
        ones |= {i for i in named if is_dynamic(recorded[i]) and hint_of(recorded[i]) == 1}
    return x.reshape([n for i, n in enumerate(x.shape) if i not in ones])


def _beyond_stock(node: Node) -> bool:
    shape = value_of(node.args[0]).shape
    return not shape or is_dynamic(shape)


def install(edits: Edits) -> None:
    for op in overloads("squeeze.dim squeeze.dims"):
        register(edits, op, squeeze, takes=_beyond_stock, any_volume=True)


def cases() -> list[Case]:
    return [
        Case(
            "squeeze of a dynamic axis", lambda x: x[:, None].squeeze((0, 1)) * 2, rows(), length()
        )
    ]
